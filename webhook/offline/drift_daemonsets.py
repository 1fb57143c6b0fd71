"""Stored DaemonSets that lack a patch, or that put a pod on a virtual node. No I/O."""

from typing import NamedTuple

from webhook.common.budget import Budget, TooComplexError
from webhook.common.json import Json
from webhook.common.patches import patched
from webhook.nodes.daemons import DaemonSet
from webhook.placement import guard
from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Namespace
from webhook.placement.draft import Draft
from webhook.placement.fields import gains, spec_patch
from webhook.policy.compiled import Policy
from webhook.policy.pools import Pool
from webhook.scheduling.nodes import Node, Nodes
from webhook.scheduling.subject import Subject
from webhook.scheduling.workloads import template_of, template_pointer


class DaemonSetDrift(NamedTuple):
    id: str  # of the finding
    message: str
    patch: list[Json]  # empty where no patch would mend it


def daemon_set_drift(policy: Policy, daemon_set: Json, nodes: Nodes) -> list[DaemonSetDrift]:
    """Returns what is wrong with the DaemonSet's template."""
    namespace = daemon_set["metadata"]["namespace"]
    template = template_of("DaemonSet", daemon_set)
    decision = place_daemon_set(policy, daemon_set, Namespace(namespace), nodes=nodes)
    found = [DaemonSetDrift("denied", f"would be denied: {decision.denial}", [])] if decision.denial else []
    if reached := _virtual_node_reached(policy, daemon_set, nodes):
        virtual, node = reached
        patch = decision.patch or _keeping_off(virtual, Subject(template, namespace))
        way_out = "" if patch or decision.denial else "; if that is meant, list it in allowDaemonSets"
        message = f'it puts a pod on the virtual node "{node.name}"{way_out}'
        found.append(DaemonSetDrift("on-virtual-node", message, patch))
    elif decision.patch:
        wanted = template_of("DaemonSet", patched(daemon_set, decision.patch))
        message = f"its template would {', '.join(gains(template['spec'], wanted['spec']))}"
        found.append(DaemonSetDrift("unpatched", message, decision.patch))
    return found


def _virtual_node_reached(policy: Policy, daemon_set: Json, nodes: Nodes) -> tuple[Pool, Node] | None:
    """Goes by the real nodes, as the engine also warns of a virtual node that this cluster does not have."""
    metadata = daemon_set["metadata"]
    pinned_to = template_of("DaemonSet", daemon_set)["spec"].get("nodeName")
    for virtual in policy.virtual_nodes.values():
        is_allowed = virtual.allow_daemon_sets.match(f"{metadata['namespace']}/{metadata['name']}")
        if virtual.daemon_sets == "Ignore" or is_allowed:
            continue
        for node in nodes.values():
            is_candidate = policy.is_node_of(virtual, node) and pinned_to in (None, node.name)
            if is_candidate and DaemonSet.parse(daemon_set).selects(node):
                return virtual, node
    return None


def _keeping_off(virtual: Pool, pod: Subject) -> list[Json]:
    pod.budget, draft = Budget(), Draft(pod)
    try:
        if guard.has_nowhere_else(virtual, draft, None):
            return []
        return spec_patch(guard.kept_off(virtual, draft), template_pointer("DaemonSet"))
    except TooComplexError:
        return []
