{{- if .Values.controller.enabled }}
apiVersion: apps/v1
kind: Deployment
{{ include "usher.metadata" (dict "root" . "component" "controller" "suffix" "controller") }}
spec:
  replicas: {{ .Values.controller.replicaCount }}
  selector:
    matchLabels: {{- include "usher.selector" (list . "controller") | nindent 6 }}
  template: {{- include "usher.podTemplate" (dict "root" . "component" "controller" "command" "control" "args" (list "--lease=usher")) | nindent 4 }}
{{- end }}
