"""Keeps pods that a virtual node cannot run away from it, whatever brings them there."""

from collections.abc import Sequence

from webhook.placement.actions import cannot_run
from webhook.placement.decision import Decision
from webhook.placement.draft import Draft, Subject
from webhook.policy.compiled import Policy, VirtualNode
from webhook.providers import zun
from webhook.scheduling.budget import TooComplexError
from webhook.scheduling.names import Json
from webhook.scheduling.pods import is_mirror
from webhook.scheduling.tolerations import untolerated


def may_reach(node: VirtualNode, node_name: str, tolerations: Sequence[Json]) -> bool:
    """The half of `reaches` that needs no parsing, and that most pods fail."""
    return node_name in node.node_names if node_name else not untolerated(tolerations, node.taints)


def reaches(policy: Policy, node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    if not may_reach(node, pod.node_name, draft.tolerations):
        return False
    if pod.node_name:
        return True
    return pod.admits(draft.terms, node.here) and not _is_bound_for_another(policy, node, pod, draft)


def _is_bound_for_another(policy: Policy, node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    """Most virtual nodes also have Zun's label, so keeping the pod off Zun would keep it off its own."""
    return any(
        zun.lacks_label(other.label, node.label) and not pod.admits(draft.terms, other.not_here)
        for other in policy.virtual_nodes.values()
    )


def has_nowhere_else(node: VirtualNode, pod: Subject, draft: Draft) -> bool:
    return bool(pod.node_name) or not pod.admits(draft.terms, node.elsewhere)


def kept_off(node: VirtualNode, pod: Subject, draft: Draft) -> Draft:
    return draft._replace(terms=pod.narrowed(draft.terms, (node.not_here,)) or draft.terms)


def check_final_pod(policy: Policy, pod: Json, namespace: str, old: Json | None = None) -> Decision:
    """After every webhook has had its turn, or on an update: now a pod can only be refused."""
    decision = Decision()
    subject = Subject(pod, namespace)
    tolerations = subject.spec.get("tolerations") or ()
    nodes = [node for node in policy.guarded_nodes if may_reach(node, subject.node_name, tolerations)]
    if not nodes or policy.mode == "Disabled" or subject.is_daemon or is_mirror(subject.metadata):
        return decision
    try:
        problem = _final_problem(policy, nodes, subject, Subject(old, namespace) if old else None)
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
    draft = pod.begin()
    for node in nodes:
        failed = pod.findings(node, "Deny") if reaches(policy, node, pod, draft) else []
        # What was wrong before is not this update's doing, and the pod may be on its way out.
        if failed and old and may_reach(node, pod.node_name, old.spec.get("tolerations") or ()):
            before = {each.check for each in old.findings(node, "Deny")}
            failed = [each for each in failed if each.check not in before]
        if failed:
            return cannot_run(node, failed)
    return None
