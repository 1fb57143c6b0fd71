{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "usher.metadata" (dict "root" $) }}
spec:
  podSelector:
    matchLabels: {{- include "usher.selector" (list $ "") | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [node-init]}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- range $port, $peers := dict "https" .webhookFrom "metrics" .metricsFrom }}
    - ports: [{port: {{ $port }}, protocol: TCP}]
      {{- with $peers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
  egress: {{- .egress | default list | toYaml | nindent 4 }}
{{- end }}
{{- end }}
