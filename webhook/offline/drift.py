"""How a stored pod differs from what admission would make of it now. No I/O.

A stored pod is not the one that was submitted: the scheduler has set its `nodeName`, and Usher may have
narrowed its affinity by rules that have since changed. Fed back as it is, it would clash with its own past.
"""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.common.json import EMPTY, Json
from webhook.common.names import RULES_ANNOTATION
from webhook.common.patches import patched
from webhook.placement.decision import Decision, Namespace
from webhook.placement.engine import place_pod
from webhook.placement.fields import PATCHED_KEYS, gains, losses
from webhook.policy.compiled import Policy
from webhook.scheduling import pods
from webhook.scheduling.nodes import NO_NODES, Nodes
from webhook.scheduling.tolerations import is_from_kubernetes

SUBMITTED_FIELDS = ("nodeName", *PATCHED_KEYS)


class Drift(NamedTuple):
    denial: str | None
    changes: Sequence[str] = ()  # in words that can follow "would"


def rules_of(pod: Json) -> list[str]:
    """Returns the names of the rules that placed the pod."""
    written = (pod["metadata"].get("annotations") or EMPTY).get(RULES_ANNOTATION)
    return written.split(",") if written else []


def is_as_admitted(policy: Policy, pod: Json, namespace: Namespace, nodes: Nodes = NO_NODES) -> bool:
    """Whether admission would leave the pod as it is. It needs no template, and holds for most pods."""
    unbound = _with_spec(pod, nodeName=submitted_field(pod, "nodeName"))
    decision = place_pod(policy, unbound, namespace, nodes=nodes)
    return not decision.denial and not _spec_patch(decision) and {*rules_of(pod)} <= {*decision.applied}


def needs_template(pod: Json) -> bool:
    """Whether the pod alone leaves in doubt what was submitted."""
    return bool(rules_of(pod)) or not _has_managers(pod)


def drift_of(
    policy: Policy, pod: Json, namespace: Namespace, template: Json | None, nodes: Nodes = NO_NODES
) -> Drift | None:
    """Returns how admission would treat the pod differently today, or None if it would not."""
    submitted = as_submitted(policy, pod, namespace, template, nodes)
    decision = place_pod(policy, submitted, namespace, nodes=nodes)
    if decision.denial:
        return Drift(decision.denial)
    told = differences(pod, placed_spec(submitted, decision), decision)
    return Drift(None, told) if told else None


def placed_spec(pod: Json, decision: Decision) -> Json:
    """Returns the pod's spec after the decision's patch. Only the patched fields are copied, for speed."""
    patch = _spec_patch(decision)
    fields = {operation["path"].split("/")[2] for operation in patch}
    spec: Json = pod["spec"]
    touched = {field: spec[field] for field in fields if field in spec}
    result: Json = spec | patched({"spec": touched}, patch)["spec"]
    return result


def differences(pod: Json, placed: Json, decision: Decision) -> list[str]:
    """Returns how the spec `placed` differs from the stored pod, in words that can follow "would"."""
    told = gains(pod["spec"], placed)
    # Other webhooks add things too, so a loss counts only beside a sign that the policy has changed.
    if told or {*rules_of(pod)} - {*decision.applied}:
        route = decision.route
        kept = [
            *(placed.get("tolerations") or ()),
            *(route.pool.tolerations if route else ()),
        ]  # overflow adds them later
        told += losses(pod["spec"], placed | {"tolerations": kept})
    return told


def as_submitted(
    policy: Policy, pod: Json, namespace: Namespace, template: Json | None, nodes: Nodes = NO_NODES
) -> Json:
    """Returns the pod as it came to admission. `template` is its controller's pod spec, if known."""
    if template is None:
        template = {field: submitted_field(pod, field) for field in SUBMITTED_FIELDS}
        if not _has_managers(pod) and not pods.node_affinity(pod["spec"]):
            as_bound = place_pod(policy, pod, namespace, nodes=nodes)
            if not as_bound.denial and not as_bound.patch:  # It looks just like a pod that named its node.
                return pod
    submitted = _with_spec(pod, nodeName=template.get("nodeName"))
    if not rules_of(pod):
        return submitted
    defaults = [entry for entry in pod["spec"].get("tolerations") or () if is_from_kubernetes(entry)]
    own = [entry for entry in template.get("tolerations") or () if entry not in defaults]
    submitted = _with_spec(submitted, tolerations=own + defaults)
    if (pods.controller_of(pod["metadata"]) or EMPTY).get("kind") == "DaemonSet":
        return submitted  # Its controller wrote the affinity.
    return _with_spec(submitted, affinity=template.get("affinity"))


def submitted_field(pod: Json, field: str) -> object:
    """Returns the field if a client wrote it. `managedFields` holds no binding and no webhook's patch."""
    if not _has_managers(pod):
        return None if field == "nodeName" else pod["spec"].get(field)
    for entry in pod["metadata"]["managedFields"]:
        owned = (entry.get("fieldsV1") or EMPTY).get("f:spec") or EMPTY
        if field == "affinity" and "f:nodeAffinity" not in owned.get("f:affinity", ()):
            continue
        if f"f:{field}" in owned:
            return pod["spec"].get(field)
    return None


def _has_managers(pod: Json) -> bool:
    """Whether the pod has `managedFields`, which Kubernetes records from 1.18."""
    return bool(pod["metadata"].get("managedFields"))


def _with_spec(pod: Json, **fields: object) -> Json:
    return {"metadata": pod["metadata"], "spec": pod["spec"] | fields}


def _spec_patch(decision: Decision) -> list[Json]:
    return [each for each in decision.patch if each["path"].startswith("/spec/")]
