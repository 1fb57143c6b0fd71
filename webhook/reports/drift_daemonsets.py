"""Stored DaemonSets that lack a patch, or that put a pod on a virtual node. No I/O."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from webhook.nodes.daemons import DaemonSet
from webhook.placement import guard
from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.draft import Subject
from webhook.placement.patch import spec_patch
from webhook.policy.compiled import Policy, VirtualNode
from webhook.reports.drift import gains
from webhook.reports.preview import patched
from webhook.scheduling.budget import TooComplexError
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.workloads import template_of, template_pointer


class DaemonSetDrift(NamedTuple):
    is_on_virtual_node: bool
    message: str
    patch: list[Json]  # empty where no patch would mend it


def daemon_set_drift(policy: Policy, daemon_set: Json, nodes: Sequence[Node]) -> DaemonSetDrift | None:
    namespace, name = daemon_set["metadata"]["namespace"], daemon_set["metadata"]["name"]
    template = template_of("DaemonSet", daemon_set)
    patch = place_daemon_set(policy, daemon_set, namespace).patch
    for virtual in policy.virtual_nodes.values():
        if virtual.daemon_sets == "Ignore" or virtual.allow_daemon_sets.match(f"{namespace}/{name}"):
            continue
        # By the real nodes: the engine also warns of a virtual node that this cluster does not have.
        for node in nodes_of(policy, virtual, nodes):
            is_pinned_elsewhere = template["spec"].get("nodeName", node.name) != node.name
            if not is_pinned_elsewhere and DaemonSet.parse(daemon_set).selects(node):
                patch = patch or _keeping_off(virtual, Subject(template, namespace))
                way_out = "" if patch else "; if that is meant, list it in allowDaemonSets"
                return DaemonSetDrift(
                    True, f'it puts a pod on the virtual node "{node.name}"{way_out}', patch
                )
    if not patch:
        return None
    wanted = template_of("DaemonSet", patched(daemon_set, patch))
    return DaemonSetDrift(
        False, f"its template would {', '.join(gains(template['spec'], wanted['spec']))}", patch
    )


def _keeping_off(virtual: VirtualNode, pod: Subject) -> list[Json]:
    try:
        draft = pod.begin()
        if guard.has_nowhere_else(virtual, pod, draft):
            return []
        return spec_patch(pod, guard.kept_off(virtual, pod, draft), template_pointer("DaemonSet"))
    except TooComplexError:
        return []


def nodes_of(policy: Policy, virtual: VirtualNode, nodes: Iterable[Node]) -> list[Node]:
    """Other providers' nodes have Zun's label too, so a node that the policy knows otherwise is not Zun's."""
    others = [each for each in policy.virtual_nodes.values() if each.label != virtual.label]
    return [
        node
        for node in nodes
        if virtual.here.admits(node.name, node.labels)
        and (
            virtual.provider != "Zun"
            or node.name in virtual.node_names
            or not any(other.here.admits(node.name, node.labels) for other in others)
        )
    ]
