{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $annotations := merge $hook (.Values.podAnnotations | default dict) }}
apiVersion: v1
kind: Pod
{{ include "usher.metadata" (dict "root" . "component" "test" "suffix" "test" "labels" .Values.podLabels "annotations" $annotations) }}
spec:
  {{- include "usher.podSpec" (dict "root" . "affinity" (pick (.Values.affinity | default dict) "nodeAffinity") "tolerations" .Values.tolerations "nodeSelector" .Values.nodeSelector) | nindent 2 }}
  restartPolicy: Never
  serviceAccountName: {{ include "usher.serviceAccountName" (list . "webhook") | quote }}
  securityContext: {{- include "usher.podSecurityContext" . | nindent 4 }}
  containers:
    - name: test
      image: {{ include "usher.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python
        - -c
        - {{ include "usher.text" (.Files.Get "files/helm-test.py") | indent 8 | trim }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 64Mi}
      securityContext: {{- .Values.securityContext | default dict | toYaml | nindent 8 }}
