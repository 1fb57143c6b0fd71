"""DaemonSets choose their nodes from the template, so pod admission is too late for them."""

from webhook.common.budget import Budget, TooComplexError
from webhook.common.json import EMPTY, Json
from webhook.placement import guard
from webhook.placement.decision import Decision
from webhook.placement.draft import Draft
from webhook.placement.fields import NODE_AFFINITY, TOLERATIONS, changes, spec_patch
from webhook.placement.fields.tolerations import Tolerations
from webhook.policy.compiled import Policy
from webhook.policy.virtual_nodes import VirtualNode
from webhook.providers.provider import FailedCheck
from webhook.scheduling.nodes import NO_NODES, Nodes
from webhook.scheduling.subject import Subject
from webhook.scheduling.tolerations import with_toleration
from webhook.scheduling.workloads import template_of, template_pointer


def place_daemon_set(
    policy: Policy, daemon_set: Json, namespace: str, old: Json | None = None, nodes: Nodes = NO_NODES
) -> Decision:
    """A denial only if its pods would crash a provider. `old` is the stored object, on an update."""
    template = template_of("DaemonSet", daemon_set)
    if policy.mode == "Disabled" or not template.get("spec"):
        return Decision()
    name = (daemon_set.get("metadata") or EMPTY).get("name") or ""
    pod = Subject(template, namespace, nodes=nodes)
    decision = Decision(unknown_nodes=pod.unknown_nodes)
    is_unchanged = old is not None and template_of("DaemonSet", old) == template
    if problem := _crash_problem(policy, pod, name):
        if policy.mode == "Audit":
            decision.warn("audit", f"audit: the guard would deny the DaemonSet: {problem}")
        elif is_unchanged:  # This update does no harm, and may be part of deleting it.
            decision.warn("daemonset", problem)
        else:
            decision.deny(problem)
        return decision
    try:
        draft = _wanted(policy, pod, name, decision)
    except TooComplexError as error:
        decision.warn("daemonset", f"the DaemonSet is left as it is: {error}")
        return decision
    if not (would := ", ".join(changes(Draft(pod), draft))):
        return decision
    if policy.mode == "Audit":
        decision.warn("audit", f"audit: the DaemonSet's template would {would}")
    elif is_unchanged:  # A patch would roll every pod.
        decision.warn("daemonset", f"its template should {would}; `kubectl rollout restart` adds that")
    else:
        decision.patch = spec_patch(draft, template_pointer("DaemonSet"))
    return decision


def _crash_problem(policy: Policy, pod: Subject, name: str) -> str | None:
    """Says why, if the DaemonSet cannot be kept off a virtual node that its pod would take down."""
    for node in policy.guarded_nodes:
        if not guard.may_reach(node, pod.node_name, pod.spec.get("tolerations") or ()):
            continue
        if not (crash := _crash(node, pod)) or _is_allowed(node, pod, name):
            continue
        why = f'it selects the virtual node "{node.name}"'
        pod.budget, draft = Budget(), Draft(pod)
        try:
            if not guard.reaches(policy, node, draft):
                continue
            if not guard.has_nowhere_else(node, draft):
                guard.kept_off(node, draft)
                continue
        except TooComplexError as error:
            why = f'it cannot be kept off the virtual node "{node.name}" ({error})'
        return f"{why}, which cannot run it: {crash}"
    return None


def _crash(node: VirtualNode, pod: Subject) -> FailedCheck | None:
    return next(
        (each for each in node.failed_checks(pod, "Deny") if each.check == node.provider.fatal_check), None
    )


def _is_allowed(node: VirtualNode, pod: Subject, name: str) -> bool:
    return node.allow_daemon_sets.match(f"{pod.namespace}/{name}")


def _wanted(policy: Policy, pod: Subject, name: str, decision: Decision) -> Draft:
    pod.budget = Budget()
    draft = Draft(pod)
    is_init = any(
        (each.namespace, each.daemon_set) == (pod.namespace, name) for each in policy.node_inits.values()
    )
    for node in policy.virtual_nodes.values():
        if is_init:
            draft = _init_kept_off(node, pod, draft, decision)
        elif node.daemon_sets != "Ignore" and guard.reaches(policy, node, draft):
            draft = _handled(node, pod, name, draft, decision)
    if is_init:  # Every one, or two inits would each wait for the other's taint to go.
        for key in filter(None, (each.startup_taint for each in policy.node_inits.values())):
            toleration = {"key": key, "operator": "Exists"}  # A node can come with the taint in any effect.
            draft = draft.with_value(
                TOLERATIONS, Tolerations(with_toleration(draft.value(TOLERATIONS).entries, toleration))
            )
    return draft


def _init_kept_off(node: VirtualNode, pod: Subject, draft: Draft, decision: Decision) -> Draft:
    if pod.node_name or not pod.admits(draft.value(NODE_AFFINITY).terms, node.here):
        return draft
    if guard.has_nowhere_else(node, draft):
        decision.warn("daemonset", f'it selects the virtual node "{node.name}", where no init is needed')
        return draft
    return guard.kept_off(node, draft)


def _handled(node: VirtualNode, pod: Subject, name: str, draft: Draft, decision: Decision) -> Draft:
    crash = _crash(node, pod)
    where, but = f'the virtual node "{node.name}"', f": {crash}" if crash else ""
    if _is_allowed(node, pod, name):
        if crash:
            decision.warn("daemonset", f"it is allowed on {where}, which cannot run it{but}")
    elif guard.has_nowhere_else(node, draft):
        decision.warn("daemonset", f"it selects {where} and is left as it is")
    elif node.daemon_sets == "Patch" or crash:
        if node.daemon_sets != "Patch":
            decision.warn("daemonset", f"it must stay off {where}{but}")
        return guard.kept_off(node, draft)
    else:
        decision.warn("daemonset", f"it can get a pod on {where}; require {node.not_here} in its template")
    return draft
