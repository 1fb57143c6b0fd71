{{- /* Takes a dict: root, name, path, and optionally failurePolicy, selectors and condition. */}}
{{- define "usher.entry" -}}
- name: {{ .name }}.pod-usher.io
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: {{ .failurePolicy | default "Ignore" }}
  timeoutSeconds: {{ .root.Values.webhook.timeoutSeconds }}
  clientConfig:
    service:
      namespace: {{ .root.Release.Namespace | quote }}
      name: {{ include "usher.fullname" .root | quote }}
      path: {{ .path }}
      port: 443
    {{- with .root.Values.certificates.caBundle }}
    caBundle: {{ trimPrefix "\ufeff" . | b64enc }}
    {{- end }}
  {{- with .selectors }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if and .condition (include "usher.since" (list .root "1.28")) }}
  matchConditions:
    - name: {{ .name }}
      expression: {{ quote .condition }}
  {{- end }}
{{- end }}

{{- /* Takes (list selector expression). */}}
{{- define "usher.narrowed" -}}
{{- $selector := first . | default dict | deepCopy -}}
{{- set $selector "matchExpressions" (prepend ($selector.matchExpressions | default list) (last .)) | toYaml -}}
{{- end }}

{{- $webhook := .Values.webhook }}
{{- $annotations := deepCopy ($webhook.annotations | default dict) }}
{{- if eq .Values.certificates.mode "certManager" }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (print .Release.Namespace "/" (include "usher.fullname" .)) }}
{{- end }}
{{- $metadata := include "usher.metadata" (dict "root" . "component" "webhook" "clusterWide" true "annotations" $annotations) }}

{{- $excluded := append ($webhook.excludeNamespaces | default list) .Release.Namespace | uniq }}
{{- $notExcluded := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $excluded }}
{{- $namespaces := dict "namespaceSelector" (include "usher.narrowed" (list $webhook.namespaceSelector $notExcluded) | fromYaml) }}
{{- $pods := deepCopy $namespaces }}
{{- if not (include "usher.since" (list . "1.22")) }}
{{- /* Namespaces may lack the label with their name, and Usher must never wait for itself. */}}
{{- $notUsher := dict "key" "app.kubernetes.io/name" "operator" "NotIn" "values" (list "pod-usher") }}
{{- $_ := set $pods "objectSelector" (include "usher.narrowed" (list $webhook.objectSelector $notUsher) | fromYaml) }}
{{- else if $webhook.objectSelector }}
{{- $_ := set $pods "objectSelector" $webhook.objectSelector }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ $metadata }}
webhooks:
{{ include "usher.entry" (dict "root" . "name" "pods" "path" "/mutate" "failurePolicy" $webhook.failurePolicy "selectors" $pods) }}
  reinvocationPolicy: {{ $webhook.reinvocationPolicy }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
{{ include "usher.entry" (dict "root" . "name" "daemonsets" "path" "/mutate") }}
  reinvocationPolicy: {{ $webhook.reinvocationPolicy }}
  rules:
    - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [CREATE, UPDATE], scope: Namespaced}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ $metadata }}
webhooks:
{{- /* Only by its name, or by a toleration beyond the API server's two, can a pod reach a tainted node. */}}
{{- $mayReach := print
  "has(object.spec.nodeName) || has(object.spec.tolerations) && object.spec.tolerations.exists(t, "
  "!has(t.key) || !(t.key in ['node.kubernetes.io/not-ready', 'node.kubernetes.io/unreachable']))" }}
{{ include "usher.entry" (dict "root" . "name" "final-pods" "path" "/validate" "failurePolicy" $webhook.failurePolicy "selectors" $pods "condition" $mayReach) }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
{{- /* Without the condition, failing closed would hold up every label and finalizer during an outage. */}}
{{- $onUpdate := include "usher.since" (list . "1.28") | empty | ternary "Ignore" $webhook.failurePolicy }}
{{- $tolerates := "has(object.spec.tolerations) && (!has(oldObject.spec.tolerations) || object.spec.tolerations != oldObject.spec.tolerations)" }}
{{- $resized := "has(request.subResource) && request.subResource == 'resize'" }}
{{ include "usher.entry" (dict "root" . "name" "pod-updates" "path" "/validate" "failurePolicy" $onUpdate "selectors" $pods "condition" (printf "%s || %s" $tolerates $resized)) }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/resize], operations: [UPDATE], scope: Namespaced}
{{ include "usher.entry" (dict "root" . "name" "workloads" "path" "/validate" "selectors" $namespaces) }}
  rules:
    - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [CREATE, UPDATE], scope: Namespaced}
    - {apiGroups: [batch], apiVersions: [v1, v1beta1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE], scope: Namespaced}
{{- $labelled := dict "matchExpressions" (list (dict "key" "pod-usher.io/policy" "operator" "Exists")) }}
{{ include "usher.entry" (dict "root" . "name" "policy" "path" "/validate" "selectors" (dict "objectSelector" $labelled)) }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE], scope: Namespaced}
{{- with .Values.existingConfigMap }}
{{- /* Your own ConfigMap is checked without the label too. */}}
{{- $unlabelled := dict "matchExpressions" (list (dict "key" "pod-usher.io/policy" "operator" "DoesNotExist")) }}
{{- $here := dict "matchLabels" (dict "kubernetes.io/metadata.name" $.Release.Namespace) }}
{{ include "usher.entry" (dict "root" $ "name" "existing-policy" "path" "/validate" "selectors" (dict "objectSelector" $unlabelled "namespaceSelector" $here) "condition" (printf "object.metadata.name == '%s'" .)) }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE], scope: Namespaced}
{{- end }}
{{- if .Values.teamPolicies.enabled }}
{{ include "usher.entry" (dict "root" . "name" "placementpolicies" "path" "/validate") }}
  rules:
    - {apiGroups: [pod-usher.io], apiVersions: [v1alpha1], resources: [placementpolicies], operations: [CREATE, UPDATE], scope: Namespaced}
{{- end }}
