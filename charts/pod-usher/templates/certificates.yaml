{{- $name := include "usher.fullname" . }}
{{- if eq .Values.certificates.mode "selfManaged" }}
# Usher fills it, so that every render is the same and no key is kept in the release.
apiVersion: v1
kind: Secret
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "tls") }}
type: Opaque
{{- else if eq .Values.certificates.mode "certManager" }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "usher.metadata" (dict "root" . "component" "webhook") }}
spec:
  secretName: {{ include "usher.secretName" . | quote }}
  dnsNames: ["{{ $name }}.{{ .Release.Namespace }}.svc"]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {{- .Values.certificates.issuerRef | default (dict "name" (print $name "-ca")) | toYaml | nindent 4 }}
{{- if not .Values.certificates.issuerRef }}
---
# A CA of its own: a self-signed serving certificate would change the CA bundle at each renewal,
# a minute or two before the pods see the new file.
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "ca") }}
spec:
  secretName: "{{ $name }}-ca"
  isCA: true
  commonName: "{{ $name }}-ca"
  duration: 87600h0m0s
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: "{{ $name }}-self-signed"}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "self-signed") }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "ca") }}
spec:
  ca: {secretName: "{{ $name }}-ca"}
{{- end }}
{{- end }}
