{{- $name := include "usher.fullname" . }}
{{- $webhook := .Values.webhook }}
{{- $selector := include "usher.selector" (list . "webhook") }}
{{- $pod := dict "root" . "component" "webhook" "command" "serve" }}
{{- $args := list (print "--port=" $webhook.port) (print "--shutdown-delay=" $webhook.shutdownDelay) }}
{{- if eq .Values.certificates.mode "selfManaged" }}
{{- $args = concat $args (list (print "--cert-secret=" (include "usher.secretName" .)) (print "--webhook-config=" (include "usher.registrationName" .)) (print "--service=" $name)) }}
{{- else }}
{{- $args = append $args "--cert-dir=/tls" }}
{{- $_ := set $pod "secret" (include "usher.secretName" .) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "webhook") }}
spec:
  replicas: {{ $webhook.replicaCount }}
  strategy:
    {{- if $webhook.strategy }}
    {{- toYaml $webhook.strategy | nindent 4 }}
    {{- else if $webhook.hostNetwork }}
    # A new pod may find its port free on no node until an old one has gone.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template: {{- include "usher.podTemplate" (set $pod "args" $args) | nindent 4 }}
---
apiVersion: v1
kind: Service
{{ include "usher.metadata" (dict "root" . "component" "webhook") }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https, protocol: TCP}
    - {name: metrics, port: 8080, targetPort: metrics, protocol: TCP}
{{- if $webhook.podDisruptionBudget.enabled }}
---
apiVersion: policy/{{ if include "usher.since" (list . "1.21") }}v1{{ else }}v1beta1{{ end }}
kind: PodDisruptionBudget
{{ include "usher.metadata" (dict "root" . "component" "webhook" "suffix" "webhook") }}
spec:
  maxUnavailable: {{ $webhook.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
