"""Keeps pods that a virtual node cannot run away from it, whatever brings them there."""

from collections.abc import Sequence

from webhook.common.budget import Budget, TooComplexError
from webhook.common.json import Json
from webhook.placement import pins
from webhook.placement.decision import Decision, Namespace
from webhook.placement.draft import Draft
from webhook.placement.fields import NODE_AFFINITY, TOLERATIONS
from webhook.placement.routing import cannot_run
from webhook.policy.compiled import Policy
from webhook.policy.virtual_nodes import VirtualNode
from webhook.providers.provider import FailedCheck
from webhook.scheduling.nodes import NO_NODES, Node, Nodes
from webhook.scheduling.subject import Subject
from webhook.scheduling.terms import Term
from webhook.scheduling.tolerations import tolerates, untolerated
from webhook.scheduling.users import is_mirror_pod


def failed_checks(node: VirtualNode, pod: Json, namespace: Namespace) -> list[FailedCheck]:
    """The Deny checks of the virtual node that a pod fails, whoever made it."""
    return node.failed_checks(Subject(pod, namespace.name, service_links=namespace.service_links), "Deny")


def may_reach(node: VirtualNode, node_name: str, tolerations: Sequence[Json]) -> bool:
    """The half of `reaches` that needs no parsing, and that most pods fail."""
    return bool(node_name) or not untolerated(tolerations, node.taints)


def reaches(policy: Policy, node: VirtualNode, draft: Draft) -> bool:
    pod = draft.pod
    if not may_reach(node, pod.node_name, draft.value(TOLERATIONS).entries):
        return False
    if pod.node_name:
        return pod.node_name in node.node_names or _is_pinned_to(node, draft)
    return _admits(draft, node.here) and not _is_bound_for_another(policy, node, draft)


def _is_bound_for_another(policy: Policy, node: VirtualNode, draft: Draft) -> bool:
    """Most virtual nodes share one label, so keeping the pod off this one could keep it off its own."""
    return any(
        node.provider.lacks_label(other.label, node.label) and not _admits(draft, other.not_here)
        for other in policy.virtual_nodes.values()
    )


def _is_pinned_to(node: VirtualNode, draft: Draft) -> bool:
    """Whether the pod names one of the virtual node's nodes that `nodeNames` does not list.

    Only a pod that could do harm there is worth the look-up.
    """
    pod = draft.pod
    pin = pins.pin_of(pod, draft.value(NODE_AFFINITY).terms) if node.failed_checks(pod, "Deny") else None
    found = pins.pinned_node(pod, pin) if pin else None
    return found is not None and _has_label_and_taints(node, found)


def _has_label_and_taints(virtual: VirtualNode, node: Node) -> bool:
    """Other providers' nodes have the same label, but taints of their own."""
    return virtual.here.admits(node.name, node.labels) and all(
        any(tolerates(toleration, taint) for taint in node.taints) for toleration in virtual.tolerations
    )


def has_nowhere_else(node: VirtualNode, draft: Draft) -> bool:
    if draft.pod.node_name or not _admits(draft, node.elsewhere):
        return True
    return _is_pinned_to(node, draft)


def kept_off(node: VirtualNode, draft: Draft) -> Draft:
    affinity = draft.value(NODE_AFFINITY)
    terms = draft.pod.narrowed(affinity.terms, (node.not_here,)) or affinity.terms
    return draft.with_value(
        NODE_AFFINITY, affinity._replace(required=affinity.required._replace(terms=terms))
    )


def _admits(draft: Draft, wanted: Term) -> bool:
    return draft.pod.admits(draft.value(NODE_AFFINITY).terms, wanted)


def check_final_pod(
    policy: Policy,
    pod: Json,
    namespace: str,
    old: Json | None = None,
    service_links: int = 0,
    nodes: Nodes = NO_NODES,
    user: Json | None = None,
) -> Decision:
    """After every webhook has had its turn, or on an update: now a pod can only be refused."""
    subject = Subject(pod, namespace, None, service_links, nodes, user)
    decision = Decision(unknown_nodes=subject.unknown_nodes)
    tolerations = subject.spec.get("tolerations") or ()
    guarded = [node for node in policy.guarded_nodes if may_reach(node, subject.node_name, tolerations)]
    if not guarded or policy.mode == "Disabled" or subject.is_daemon or is_mirror_pod(subject.metadata, user):
        return decision
    before = Subject(old, namespace, None, service_links) if old else None
    try:
        problem = _final_problem(policy, guarded, subject, before)
    except TooComplexError as error:
        problem = str(error)
    if problem and policy.mode == "Audit":
        decision.warn("audit", f"audit: the guard would deny the pod: {problem}")
    elif problem:
        decision.deny(problem)
    return decision


def _final_problem(
    policy: Policy, nodes: Sequence[VirtualNode], pod: Subject, old: Subject | None
) -> str | None:
    if old and old.spec == pod.spec:  # Before 1.28 the API server sends every change of a label too.
        return None
    pod.budget = Budget()
    draft = Draft(pod)
    for node in nodes:
        failed = node.failed_checks(pod, "Deny")
        # What was wrong before is not this update's doing, and the pod may be on its way out.
        if failed and old and may_reach(node, pod.node_name, old.spec.get("tolerations") or ()):
            before = {each.check for each in node.failed_checks(old, "Deny")}
            failed = [each for each in failed if each.check not in before]
        if failed and reaches(policy, node, draft):
            return cannot_run(node, failed)
    return None
