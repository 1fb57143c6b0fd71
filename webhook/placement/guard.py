"""Keeps pods that a virtual node cannot run away from it, whatever brings them there."""

from collections.abc import Sequence

from webhook.placement import pins
from webhook.placement.decision import Decision, Namespace
from webhook.placement.draft import Draft, Subject
from webhook.placement.routing import cannot_run
from webhook.policy.compiled import Policy, VirtualNode
from webhook.providers import zun
from webhook.providers.checks import Finding
from webhook.scheduling.budget import TooComplexError
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import NO_NODES, Node, Nodes
from webhook.scheduling.tolerations import tolerates, untolerated
from webhook.scheduling.users import is_mirror_pod


def provider_findings(node: VirtualNode, pod: Json, namespace: Namespace) -> list[Finding]:
    """The Deny checks of the virtual node that a pod fails, whoever made it."""
    return Subject(pod, namespace.name, service_links=namespace.service_links).findings(node, "Deny")


def may_reach(node: VirtualNode, node_name: str, tolerations: Sequence[Json]) -> bool:
    """The half of `reaches` that needs no parsing, and that most pods fail."""
    return bool(node_name) or not untolerated(tolerations, node.taints)


def reaches(policy: Policy, node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    if not may_reach(node, pod.node_name, draft.tolerations):
        return False
    if pod.node_name:
        return pod.node_name in node.node_names or _is_pinned_to(node, pod, draft)
    return pod.admits(draft.terms, node.here) and not _is_bound_for_another(policy, node, pod, draft)


def _is_bound_for_another(policy: Policy, node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    """Most virtual nodes also have Zun's label, so keeping the pod off Zun would keep it off its own."""
    return any(
        zun.lacks_label(other.label, node.label) and not pod.admits(draft.terms, other.not_here)
        for other in policy.virtual_nodes.values()
    )


def _is_pinned_to(node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    """Whether the pod names one of the virtual node's nodes that `nodeNames` does not list.

    Only a pod that could do harm there is worth the look-up.
    """
    pin = pins.pin_of(pod, draft.terms) if pod.findings(node, "Deny") else None
    found = pins.pinned_node(pod, pin) if pin else None
    return found is not None and _has_label_and_taints(node, found)


def _has_label_and_taints(virtual: VirtualNode, node: Node) -> bool:
    """Other providers' nodes have the same label, but taints of their own."""
    return virtual.here.admits(node.name, node.labels) and all(
        any(tolerates(toleration, taint) for taint in node.taints) for toleration in virtual.tolerations
    )


def has_nowhere_else(node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    if pod.node_name or not pod.admits(draft.terms, node.elsewhere):
        return True
    return _is_pinned_to(node, pod, draft)


def kept_off(node: VirtualNode, pod: Subject, draft: Draft) -> Draft:
    return draft._replace(terms=pod.narrowed(draft.terms, (node.not_here,)) or draft.terms)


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
    draft = pod.begin()
    for node in nodes:
        failed = pod.findings(node, "Deny")
        # What was wrong before is not this update's doing, and the pod may be on its way out.
        if failed and old and may_reach(node, pod.node_name, old.spec.get("tolerations") or ()):
            before = {each.check for each in old.findings(node, "Deny")}
            failed = [each for each in failed if each.check not in before]
        if failed and reaches(policy, node, pod, draft):
            return cannot_run(node, failed)
    return None
