{{- if .Values.teamPolicies.enabled }}
{{- /* A template, because Helm never updates what is in crds/. Deleting it would delete the teams' objects. */}}
{{- $crd := .Files.Get "files/placementpolicy-crd.yaml" | required "files/placementpolicy-crd.yaml is missing" | fromYaml }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{ omit $crd "metadata" | toYaml }}
{{ include "usher.metadata" (dict "root" . "name" $crd.metadata.name "clusterWide" true "annotations" $keep) }}
{{- if .Values.rbac.create }}
{{- $to := "rbac.authorization.k8s.io/aggregate-to-" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "usher.metadata" (dict "root" . "suffix" "view" "clusterWide" true "labels" (dict (print $to "view") "true")) }}
rules:
  - {apiGroups: [pod-usher.io], resources: [placementpolicies], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "usher.metadata" (dict "root" . "suffix" "edit" "clusterWide" true "labels" (dict (print $to "edit") "true" (print $to "admin") "true")) }}
rules:
  - apiGroups: [pod-usher.io]
    resources: [placementpolicies]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
{{- end }}
