"""What Usher reads from an init's DaemonSet, from its pods, and from the pods that wait for it."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.common.json import EMPTY, Json
from webhook.common.names import INIT_LABEL_PREFIX
from webhook.scheduling import fit
from webhook.scheduling.nodes import Node, ready_since
from webhook.scheduling.pods import controller_of, required_terms, selector_term
from webhook.scheduling.selectors import selector_parameter, selector_requirements
from webhook.scheduling.subject import Subject
from webhook.scheduling.tolerations import is_from_kubernetes

_STARTING = (None, "ContainerCreating", "PodInitializing")


class InitPod(NamedTuple):
    name: str
    node: str
    ready: str | None  # `<uid>@<time>` of its turning Ready, or None while it is not Ready
    failure: str | None


class DaemonSet(NamedTuple):
    name: str
    uid: str
    selector: str  # of its pods, as a labelSelector parameter
    placement: Json  # the part of its template that chooses nodes

    @classmethod
    def parse(cls, raw: Json) -> "DaemonSet":
        spec = raw["spec"]["template"]["spec"]
        placement = {key: spec.get(key) for key in ("nodeSelector", "affinity", "tolerations")}
        selector = selector_parameter(selector_requirements(raw["spec"]["selector"]))
        return cls(raw["metadata"]["name"], raw["metadata"]["uid"], selector, placement)

    def selects(self, node: Node) -> bool:
        """Returns whether the node should get a pod. Kubernetes' own taints pass, so they do not count."""
        lasting = [taint for taint in node.taints if not is_from_kubernetes(taint)]
        pod = Subject({"spec": self.placement})
        return not fit.obstacles(pod, node._replace(taints=lasting, is_cordoned=False))

    def own_pod(self, raw: Json) -> InitPod | None:
        """Returns the pod if this DaemonSet made it, it is on a node, and it is not being deleted."""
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
    """Returns the inits whose label the pod's affinity or nodeSelector asks for."""
    terms = list(required_terms(pod["spec"]) or ())
    if selector := selector_term(pod["spec"]):
        terms.append(selector)
    return frozenset(
        requirement.key.removeprefix(INIT_LABEL_PREFIX)
        for term in terms
        for requirement in term.requirements
        if requirement.key.startswith(INIT_LABEL_PREFIX) and not requirement.admits(None)
    )


def _failure(status: Json) -> str | None:
    """Returns why the pod is failing, or None if it is only starting."""
    for container in (*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())):
        if container.get("ready"):
            continue
        state = container.get("state") or EMPTY
        ended = state.get("terminated") or (container.get("lastState") or EMPTY).get("terminated") or EMPTY
        if ended.get("exitCode") and ended.get("reason") != "Unknown":  # Unknown is what a reboot leaves.
            return f"exit status {ended['exitCode']}"
        if (reason := (state.get("waiting") or EMPTY).get("reason")) not in _STARTING:
            return str(reason)
    if status.get("phase") == "Failed":
        return status.get("reason") or "Failed"
    return None
