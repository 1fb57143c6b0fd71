"""Whether an unschedulable pod may overflow to a virtual node, and who gets the places under a cap."""

import heapq
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from webhook.placement.actions import cannot_run, label_findings
from webhook.placement.decision import Namespace
from webhook.placement.draft import Subject
from webhook.placement.engine import place_pod
from webhook.placement.guard import check_final_pod
from webhook.policy.compiled import Policy, Route, VirtualNode
from webhook.scheduling.budget import TooComplexError
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, labels_of
from webhook.scheduling.requirements import Labels
from webhook.scheduling.text import printable, shortened
from webhook.scheduling.tolerations import describe, untolerated, with_toleration

OVERFLOW_LABEL = "pod-usher.io/overflow"  # its value is the virtual node's name in the policy
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_DISCOUNT = 1000
_LOWEST_COST = -(2**31)


class LiveNode(NamedTuple):
    name: str
    labels: Labels
    taints: Sequence[Json]
    takes_pods: bool  # Ready, and not cordoned


class Verdict(NamedTuple):
    route: Route
    due: float  # when its wait ends, in seconds since the epoch
    obstacle: str | None  # why it cannot overflow even then
    is_audit: bool


class Plan(NamedTuple):
    """Keys of pods. Each release must have succeeded before the first grant."""

    release: list[str]
    grant: list[str]
    claim: list[str]


def overflow_nodes(policy: Policy) -> dict[str, VirtualNode]:
    """Those that a rule overflows to, or would if it were enforced."""
    rules = () if policy.mode == "Disabled" else policy.rules
    routes = (rule.route for rule in rules if rule.mode != "Disabled")
    return {route.node.name: route.node for route in routes if route and route.is_overflow}


def live_node(node: Json) -> LiveNode:
    metadata, spec = node["metadata"], node.get("spec") or EMPTY
    takes_pods = _condition(node, "Ready").get("status") == "True" and not spec.get("unschedulable")
    return LiveNode(metadata["name"], metadata.get("labels") or EMPTY, spec.get("taints") or (), takes_pods)


def is_node_of(virtual: VirtualNode, node: LiveNode) -> bool:
    return virtual.here.admits(node.name, node.labels)


def label_of(pod: Json) -> str | None:
    return labels_of(pod).get(OVERFLOW_LABEL)


def has_overflowed(policy: Policy, pod: Json) -> bool:
    """With the label alone, a pod has only claimed a place."""
    node = policy.virtual_nodes.get(label_of(pod) or "")
    return node is not None and not untolerated(pod["spec"].get("tolerations") or (), node.taints)


def unschedulable_since(pod: Json) -> float | None:
    """None unless the scheduler has tried, found no node, and is not making room by preemption."""
    metadata, scheduled = pod["metadata"], _condition(pod, "PodScheduled")
    status = pod.get("status") or EMPTY
    if pod["spec"].get("nodeName") or metadata.get("deletionTimestamp") or status.get("nominatedNodeName"):
        return None
    if status.get("phase") != "Pending" or scheduled.get("reason") != "Unschedulable":
        return None
    since = scheduled.get("lastTransitionTime") or metadata["creationTimestamp"]
    return datetime.fromisoformat(since).timestamp() + 1  # The API server cuts off the second's fraction.


def judge(policy: Policy, pod: Json, namespace: Namespace, nodes: Iterable[LiveNode]) -> Verdict | None:
    """None for a pod that overflow has nothing to do with. Raises what `place_pod` does."""
    since = unschedulable_since(pod)
    if since is None or has_overflowed(policy, pod):
        return None
    decision = place_pod(policy, pod, namespace)
    audited = (rule.route for rule, outcome in decision.outcomes if outcome == "audited" and rule.route)
    route = decision.route or next(audited, None)
    subject = Subject(pod, namespace.name)
    if route is None or not route.is_overflow or subject.is_daemon:
        return None
    try:
        obstacle = _obstacle(policy, route.node, subject, pod, nodes)
    except TooComplexError as error:
        obstacle = str(error)
    if obstacle:  # Replicas share one text.
        obstacle = sys.intern(printable(shortened(obstacle, 1000)))
    elif not untolerated(pod["spec"].get("tolerations") or (), route.node.taints):
        return None
    return Verdict(route, since + route.after, obstacle, decision.route is None)


def _obstacle(
    policy: Policy, virtual: VirtualNode, subject: Subject, pod: Json, nodes: Iterable[LiveNode]
) -> str | None:
    terms = subject.begin().terms
    if failed := subject.findings(virtual, "Deny") + label_findings(virtual, subject, terms, "Deny"):
        return cannot_run(virtual, failed)
    tolerations = _tolerations(virtual, pod)
    misfits = [_misfit(subject, tolerations, node) for node in nodes if is_node_of(virtual, node)]
    if not misfits:
        return f'no node has the label of the virtual node "{virtual.name}": {virtual.label}'
    if None not in misfits:
        return min(filter(None, misfits))
    # The same tolerations may open another virtual node, whose checks the pod fails.
    after = {"metadata": pod["metadata"], "spec": pod["spec"] | {"tolerations": tolerations}}
    return check_final_pod(policy, after, subject.namespace, pod).denial


def _misfit(pod: Subject, tolerations: Sequence[Json], node: LiveNode) -> str | None:
    name, labels, terms = node.name, node.labels, pod.original.terms
    if pod.selector and (unmet := pod.selector.unmet(name, labels)):
        return f'the node "{name}" does not meet the pod\'s nodeSelector: {unmet[0]}'
    if terms is not None and not any(term.admits(name, labels) for term in terms):
        first = next((each for term in terms for each in term.unmet(name, labels)), "it admits no node")
        return f'the node "{name}" does not meet the pod\'s nodeAffinity: {first}'
    if not node.takes_pods:
        return f'the node "{name}" is cordoned or not Ready'
    if left := untolerated(tolerations, node.taints):
        return f'the node "{name}" has the taint {describe(left[0])}, which the policy does not list'
    return None


def _tolerations(virtual: VirtualNode, pod: Json) -> Sequence[Json]:
    tolerations: Sequence[Json] = pod["spec"].get("tolerations") or ()
    for toleration in virtual.tolerations:
        tolerations = with_toleration(tolerations, toleration)
    return tolerations


def _condition(obj: Json, kind: str) -> Json:
    conditions = (obj.get("status") or EMPTY).get("conditions") or ()
    return next((each for each in conditions if each.get("type") == kind), EMPTY)


def plan(room: int, ages: Mapping[str, str], claims: Collection[str]) -> Plan:
    """The oldest win. `ages` has the creation time of each pod that may go; `claims` have the label.

    Under a cap a pod first gets the label, and its tolerations only once a later list has shown that the
    labelled pods fit. So a write that lands late, from whichever leader, either only labels a pod, or
    concerns one that is counted already, or fails on the resourceVersion that a release has changed.
    """
    winners = heapq.nsmallest(room, ages, key=lambda key: (ages[key], key))
    return Plan(
        release=sorted(set(claims) - set(winners)),
        grant=[key for key in winners if key in claims],
        claim=[key for key in winners if key not in claims],
    )


def label_patch(pod: Json, value: str | None) -> Json:
    """A merge patch that holds only for the pod as it was judged."""
    version = pod["metadata"]["resourceVersion"]
    return {"metadata": {"resourceVersion": version, "labels": {OVERFLOW_LABEL: value}}}


def grant_patch(pod: Json, virtual: VirtualNode) -> Json:
    # Relative to the pod's own cost, which the replicas on real nodes have too.
    written = (pod["metadata"].get("annotations") or EMPTY).get(DELETION_COST) or ""
    own = int(written) if re.fullmatch(r"-?[0-9]{1,10}", written) else 0  # Old API servers take any text.
    annotations = {DELETION_COST: str(max(own - _DISCOUNT, _LOWEST_COST))}
    return {
        "metadata": label_patch(pod, virtual.name)["metadata"] | {"annotations": annotations},
        "spec": {"tolerations": list(_tolerations(virtual, pod))},
    }
