"""Keys that people bring from Kubernetes into a policy. The nearest key would be bad advice for them."""

from collections.abc import Collection

from webhook.scheduling.names import PREFERRED, REQUIRED

_POD_FIELDS = (
    "podAffinity",
    "podAntiAffinity",
    "priority",
    "preemptionPolicy",
    "runtimeClassName",
    "schedulingGates",
    "resources",
    "os",
)
_SET_BY_RULES = ("topologySpreadConstraints", "priorityClassName", "schedulerName")
_NOT_SET_BY_RULES = "a rule cannot set this field of a pod, so write it in the pod's template"
_LEAVE_OUT = "to leave out namespaces, write except: {namespaces: [...]} in the rule"

# For each place, known by one key that it has: the advice on keys that it lacks.
_ADVICE = {
    "onConflict": {
        **dict.fromkeys(_POD_FIELDS, _NOT_SET_BY_RULES),
        **dict.fromkeys(
            ("priority", "preemptionPolicy"), "a PriorityClass sets this; name one in priorityClassName"
        ),
        "affinity": "a rule has only nodeAffinity, with no affinity around it",
        "nodeAntiAffinity": "to keep pods off nodes, use nodeAffinity with NotIn or DoesNotExist",
        "nodeName": "a rule cannot bind a pod; to require one node, use nodeAffinity with matchFields",
        "nodeLabels": "to require labels of the node, write nodeSelector",
        "taints": "a rule does not taint nodes; tolerations let its pods onto tainted ones",
        "excludeNamespaces": _LEAVE_OUT,
    },
    "ownerKinds": {
        **dict.fromkeys(
            (
                *_POD_FIELDS,
                *_SET_BY_RULES,
                "nodeSelector",
                "nodeName",
                "nodeAffinity",
                "tolerations",
                "annotations",
            ),
            "a rule cannot choose pods by this field; its actions go beside match, not under it",
        ),
        "resources": "requests chooses pods by the resources that they ask for",
        "labels": "to choose pods by their labels, write podSelector: {matchLabels: ...}",
        "excludeNamespaces": _LEAVE_OUT,
        "excludedNamespaces": _LEAVE_OUT,
    },
    "nodeLabels": dict.fromkeys(
        ("nodeSelector", "nodeAffinity", "affinity"),
        "to drop labels from the pod's nodeSelector and node affinity, list their keys under nodeLabels",
    ),
    "preferred": {
        REQUIRED: "write required, with the list of terms directly under it",
        PREFERRED: "write preferred",
        "nodeSelectorTerms": "write the list of terms under required",
    },
}


def advice_on_kubernetes_key(key: str, known_keys: Collection[str]) -> str | None:
    """Returns what to write instead of `key` in a map that takes `known_keys`, if Usher knows."""
    for landmark, advice in _ADVICE.items():
        if landmark in known_keys and key in advice:
            return advice[key]
    return None
