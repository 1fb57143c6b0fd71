"""What Usher reads from an init's DaemonSet, from its pods, and from the pods that wait for it."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.scheduling.names import INIT_LABEL_PREFIX, Json
from webhook.scheduling.nodes import Node, ready_since
from webhook.scheduling.pods import EMPTY, controller_of, required_terms, selector_term
from webhook.scheduling.tolerations import untolerated

_STARTING = (None, "ContainerCreating", "PodInitializing")
_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


class InitPod(NamedTuple):
    name: str
    node: str
    ready: str | None  # tells this Ready transition from every other
    failure: str | None


class DaemonSet(NamedTuple):
    name: str
    uid: str
    selector: str  # of its pods, as a labelSelector parameter
    placement: Json  # the part of its template that chooses nodes

    @classmethod
    def parse(cls, raw: Json) -> "DaemonSet":
        selector, spec = raw["spec"]["selector"], raw["spec"]["template"]["spec"]
        parts = [f"{key}={value}" for key, value in (selector.get("matchLabels") or EMPTY).items()]
        parts += [
            _OPERATORS[each["operator"]].format(key=each["key"], values=",".join(each.get("values") or ()))
            for each in selector.get("matchExpressions") or ()
        ]
        placement = {key: spec.get(key) for key in ("nodeSelector", "affinity", "tolerations")}
        return cls(raw["metadata"]["name"], raw["metadata"]["uid"], ",".join(parts), placement)

    def selects(self, node: Node) -> bool:
        """Whether the node should get a pod. Kubernetes' own taints come and go, so they do not count."""
        fixed, terms = selector_term(self.placement), required_terms(self.placement)
        taints = (each for each in node.taints if not each["key"].startswith("node.kubernetes.io/"))
        return (
            (fixed is None or fixed.admits(node.name, node.labels))
            and (terms is None or any(term.admits(node.name, node.labels) for term in terms))
            and not untolerated(self.placement["tolerations"] or (), taints)
        )

    def own_pod(self, raw: Json) -> InitPod | None:
        metadata, node = raw["metadata"], raw["spec"].get("nodeName")
        # A DaemonSet adopts any pod that has its labels, so the owner alone does not show who made it.
        is_own = (controller_of(metadata) or EMPTY).get("uid") == self.uid
        is_made = (metadata.get("generateName") or "").removesuffix("-") == self.name
        if not (node and is_own and is_made) or metadata.get("deletionTimestamp"):
            return None
        if (since := ready_since(raw)) is not None:
            return InitPod(metadata["name"], node, f"{metadata['uid']}@{since}", None)
        return InitPod(metadata["name"], node, None, _failure(raw.get("status") or EMPTY))


class Daemons(NamedTuple):
    """What one init has on one node."""

    daemon_set: DaemonSet | None  # None if it does not exist
    pods: Sequence[InitPod] = ()


def required_inits(pod: Json) -> frozenset[str]:
    """The inits whose label the pod's affinity or nodeSelector asks for."""
    terms = [*(required_terms(pod["spec"]) or ()), *filter(None, [selector_term(pod["spec"])])]
    return frozenset(
        each.key.removeprefix(INIT_LABEL_PREFIX)
        for term in terms
        for each in term.requirements
        if each.key.startswith(INIT_LABEL_PREFIX) and not each.admits(None)
    )


def _failure(status: Json) -> str | None:
    for container in (*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())):
        if container.get("ready"):
            continue
        state = container.get("state") or EMPTY
        ended = state.get("terminated") or (container.get("lastState") or EMPTY).get("terminated") or EMPTY
        if ended.get("exitCode") and ended.get("reason") != "Unknown":  # Unknown is what a reboot leaves.
            return f"exit status {ended['exitCode']}"
        if (reason := (state.get("waiting") or EMPTY).get("reason")) not in _STARTING:
            return str(reason)
    return (status.get("reason") or "Failed") if status.get("phase") == "Failed" else None
