# Usher's default rule for OPA: tolerate the Zun node's taint, require its label, say so in an annotation.
package system

import data.zun

pod := input.request.object

toleration := {"key": "virtual-kubelet.io/provider", "operator": "Equal", "value": "openstack", "effect": "NoSchedule"}

on_zun := {"key": "type", "operator": "In", "values": ["virtual-kubelet"]}

required := "requiredDuringSchedulingIgnoredDuringExecution"

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": response,
}

response := {"uid": input.request.uid, "allowed": true} if {
	not pod.metadata.labels["pod-usher.io/target"] == "zun"
} else := {"uid": input.request.uid, "allowed": false, "status": {"message": concat(". ", zun.deny)}} if {
	count(zun.deny) > 0
} else := {
	"uid": input.request.uid,
	"allowed": true,
	"patchType": "JSONPatch",
	"patch": base64.encode(json.marshal(patch)),
	"warnings": zun.warn,
}

patch contains add("/spec/tolerations/-", toleration) if not toleration in pod.spec.tolerations

patch contains add("/metadata/annotations/pod-usher.io~1rules", "to-zun") if pod.metadata.annotations

patch contains add("/metadata/annotations", {"pod-usher.io/rules": "to-zun"}) if not pod.metadata.annotations

patch contains add("/spec/affinity", {"nodeAffinity": {required: selector}}) if not pod.spec.affinity

patch contains add("/spec/affinity/nodeAffinity", object.union(own, {required: selector})) if {
	own := object.get(pod.spec.affinity, "nodeAffinity", {})
}

# Terms are ORed, so the requirement goes into each.
selector := {"nodeSelectorTerms": [narrowed(term) | some term in terms]} if {
	terms := pod.spec.affinity.nodeAffinity[required].nodeSelectorTerms
} else := {"nodeSelectorTerms": [{"matchExpressions": [on_zun]}]}

narrowed(term) := term if {
	on_zun in term.matchExpressions
} else := object.union(term, {"matchExpressions": array.concat(object.get(term, "matchExpressions", []), [on_zun])})

add(path, value) := {"op": "add", "path": path, "value": value}
