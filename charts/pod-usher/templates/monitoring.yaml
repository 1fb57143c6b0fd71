{{- with .Values.monitoring }}
{{- if .serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "usher.metadata" (dict "root" $ "labels" .serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "usher.selector" (list $ "") | nindent 6 }}
  endpoints:
    - port: metrics
      {{- with .serviceMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- if $.Values.controller.enabled }}
---
apiVersion: v1
kind: Service
{{ include "usher.metadata" (dict "root" $ "component" "controller" "suffix" "controller") }}
spec:
  clusterIP: None
  selector: {{- include "usher.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $.Values.controller.metricsPort }}, targetPort: metrics, protocol: TCP}
{{- end }}
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "usher.metadata" (dict "root" $ "labels" .prometheusRule.labels) }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "usher.metadata" (dict "root" $ "suffix" "dashboard" "labels" .dashboard.labels) }}
data:
  pod-usher.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
