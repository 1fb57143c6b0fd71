{{/* Takes a dict: root, component, and optionally labels and annotations. */}}
{{- define "usher.podMetadata" -}}
{{- $values := .root.Values -}}
{{- $labels := include "usher.selector" (list .root .component) | fromYaml -}}
metadata:
  labels: {{- merge $labels (.labels | default dict) ($values.podLabels | default dict) ($values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with merge (dict) ($values.podAnnotations | default dict) (.annotations | default dict) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes a dict: root, affinity, tolerations and nodeSelector. What every pod of the chart has. */}}
{{- define "usher.podSpec" -}}
{{- /* Variables such as USHER_PORT would be read as flags. */ -}}
enableServiceLinks: false
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .root.Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
affinity: {{- include "usher.onRealNodes" (.affinity | default dict) | nindent 2 }}
{{- /* Only these pods can get a startup taint removed, so none may keep them out, whatever its effect. */}}
{{- $tolerations := .tolerations | default list }}
{{- range .root.Values.nodeInit }}
{{- with .startupTaint }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
{{- end }}
{{- end }}
{{- with $tolerations }}
tolerations: {{- uniq . | toYaml | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes an affinity, and narrows each of its terms to Linux nodes that are not virtual. */}}
{{- define "usher.onRealNodes" -}}
{{- $real := list
  (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet"))
  (dict "key" "node.kubernetes.io/instance-type" "operator" "NotIn" "values" (list "eklet")) -}}
{{- $affinity := deepCopy . -}}
{{- $node := $affinity.nodeAffinity | default dict -}}
{{- $terms := ($node.requiredDuringSchedulingIgnoredDuringExecution | default dict).nodeSelectorTerms | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $real) -}}
{{- end -}}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- set $affinity "nodeAffinity" $node | toYaml -}}
{{- end }}

{{- define "usher.podSecurityContext" -}}
{{- $context := .Values.podSecurityContext | default dict -}}
{{- toYaml (include "usher.since" (list . "1.19") | empty | ternary (omit $context "seccompProfile") $context) -}}
{{- end }}

{{/* Takes a dict: root, component, command, args, and optionally secret. The pod of both Deployments. */}}
{{- define "usher.podTemplate" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .component -}}
{{- $selector := include "usher.selector" (list .root .component) | fromYaml -}}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $selector) -}}
{{- $spread := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $apart)) -}}
{{- $affinity := merge (deepCopy ($values.affinity | default dict)) (dict "podAntiAffinity" $spread) -}}
{{- $mounts := list -}}
{{- $volumes := list -}}
{{- with .secret -}}
{{- $mounts = list (dict "name" "tls" "mountPath" "/tls" "readOnly" true) -}}
{{- $volumes = list (dict "name" "tls" "secret" (dict "secretName" .)) -}}
{{- end -}}
{{- $scrape := dict -}}
{{- if $values.monitoring.scrapeAnnotations -}}
{{- $scrape = dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $own.metricsPort) -}}
{{- end -}}
{{ include "usher.podMetadata" (dict "root" .root "component" .component "annotations" $scrape) }}
spec:
  {{- include "usher.podSpec" (dict "root" .root "affinity" $affinity "tolerations" $values.tolerations "nodeSelector" $values.nodeSelector) | nindent 2 }}
  serviceAccountName: {{ include "usher.serviceAccountName" (list .root .component) | quote }}
  securityContext: {{- include "usher.podSecurityContext" .root | nindent 4 }}
  terminationGracePeriodSeconds: {{ add 30 ($own.shutdownDelay | default 0) }}
  {{- if $own.hostNetwork }}
  hostNetwork: true
  {{- end }}
  {{- with $own.topologySpreadConstraints }}
  topologySpreadConstraints: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ include "usher.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - {{ .command }}
        {{- /* Empty means every address, IPv4 and IPv6. */}}
        - --host=
        - --metrics-port={{ $own.metricsPort }}
        - --namespace={{ .root.Release.Namespace }}
        - --policy-configmap={{ include "usher.policyName" .root }}
        - --log-level={{ $values.logLevel }}
        {{- if $values.teamPolicies.enabled }}
        - --team-policies
        {{- end }}
        {{- concat .args ($own.extraArgs | default list) | toYaml | nindent 8 }}
      {{- with $values.extraEnv }}
      env: {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        {{- with $own.port }}
        - {name: https, containerPort: {{ . }}, protocol: TCP}
        {{- end }}
        - {name: metrics, containerPort: {{ $own.metricsPort }}, protocol: TCP}
      {{- range $probe, $path := dict "readinessProbe" "/readyz" "livenessProbe" "/healthz" }}
      {{ $probe }}: {{- merge (dict "httpGet" (dict "path" $path "port" "metrics")) (get $values $probe | default dict) | toYaml | nindent 8 }}
      {{- end }}
      resources: {{- $own.resources | default dict | toYaml | nindent 8 }}
      securityContext: {{- $values.securityContext | default dict | toYaml | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- with concat $mounts ($values.extraVolumeMounts | default list) }}
      volumeMounts: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with concat $volumes ($values.extraVolumes | default list) }}
  volumes: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
