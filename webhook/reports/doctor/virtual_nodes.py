"""The policy's virtual nodes against the real ones, and the LimitRanges in their way."""

from collections.abc import Iterator, Mapping, Sequence

from webhook.cluster.client import Client
from webhook.policy.compiled import Policy, Rule, VirtualNode
from webhook.policy.matchers import Matcher
from webhook.reports.commands import Commands
from webhook.reports.doctor.findings import Finding, some
from webhook.reports.drift import NODE_CONDITION_TAINTS
from webhook.reports.drift_daemonsets import nodes_of
from webhook.reports.installation import list_all
from webhook.scheduling.coverage import Coverage
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import namespace_labels
from webhook.scheduling.requirements import first_unmet
from webhook.scheduling.text import counted
from webhook.scheduling.tolerations import describe, tolerates, toleration_for, untolerated


def check_nodes(policy: Policy, nodes: Sequence[Node], commands: Commands) -> Iterator[Finding]:
    for virtual in policy.virtual_nodes.values():
        key, label = f"virtualNodes.{virtual.name}", _label(virtual)
        for node in _unlabelled(policy, virtual, nodes):
            yield Finding(
                "virtual-node-label",
                f"the node {node.name} lacks the label {label}, which pods routed to {virtual.name} require",
                f"Correct {key}.nodeLabel, or label the node.",
                commands.kubectl(None, "label", f"node/{node.name}", label, "--overwrite"),
                [node.name],
            )
        for node in nodes_of(policy, virtual, nodes):
            yield from _check_taints(policy, virtual, node, commands)
            if virtual.checks and node.name not in virtual.node_names:
                message = f"the guard misses pods that set nodeName to {node.name}, as the policy lacks it"
                yield Finding(
                    "virtual-node-name", message, f"Add it to {key}.nodeNames.", objects=[node.name]
                )


def _check_taints(policy: Policy, virtual: VirtualNode, node: Node, commands: Commands) -> Iterator[Finding]:
    key = f"virtualNodes.{virtual.name}.taints"
    lasting = [each for each in node.taints if not each["key"].startswith(NODE_CONDITION_TAINTS)]
    of_routes = (each for rule in _routes(policy, virtual) for each in rule.tolerations)
    tolerations = [*virtual.tolerations, *of_routes]
    if extra := [*map(describe, untolerated(tolerations, lasting))]:
        message = f"the node {node.name} has the taint {some(extra)}, which routed pods do not tolerate"
        yield Finding(
            "virtual-node-taint", message, f"Make {key} list the node's taints.", objects=[node.name]
        )
    elif absent := [each for each in virtual.taints if not _is_among(each, node.taints)]:
        taints = [*map(describe, absent)]
        yield Finding(
            "virtual-node-taint",
            f"the node {node.name} lacks the taint {some(taints)}, so unrouted pods can land there",
            f"Correct {key}, or taint the node.",
            commands.kubectl(None, "taint", "node", node.name, *taints, "--overwrite"),
            [node.name],
        )


def _is_among(taint: Json, taints: Sequence[Json]) -> bool:
    """A taint of the policy that has no value stands for every value."""
    return any(tolerates(toleration_for(taint), each) for each in taints)


def _unlabelled(policy: Policy, virtual: VirtualNode, nodes: Sequence[Node]) -> list[Node]:
    """Nodes that have its name or, unless the policy knows them otherwise, its taints."""

    def has_its_taints(node: Node) -> bool:
        return bool(virtual.taints) and all(_is_among(each, node.taints) for each in virtual.taints)

    return [
        node
        for node in nodes
        if not virtual.here.admits(node.name, node.labels)
        and (node.name in virtual.node_names or (has_its_taints(node) and not policy.is_virtual(node)))
    ]


def check_absent(policy: Policy, nodes: Sequence[Node], unscheduled: Mapping[str, int]) -> Iterator[Finding]:
    """Only where pods wait for it: the default policy names a virtual node that most clusters lack."""
    for virtual in policy.virtual_nodes.values():
        waiting = sum(unscheduled.get(rule.name, 0) for rule in _routes(policy, virtual))
        if waiting and not nodes_of(policy, virtual, nodes) and not _unlabelled(policy, virtual, nodes):
            message = f"no node has the label {_label(virtual)}; waiting for one: {counted(waiting, 'pod')}"
            remedy = f"Start its virtual kubelet, or correct virtualNodes.{virtual.name}.nodeLabel."
            yield Finding("virtual-node-missing", message, remedy)


async def check_limit_ranges(
    client: Client, policy: Policy, nodes: Sequence[Node], coverage: Coverage
) -> list[Finding]:
    found = []
    for virtual in policy.virtual_nodes.values():
        rules, level = _routes(policy, virtual), virtual.checks.get("limits")
        if not (level and rules and nodes_of(policy, virtual, nodes)):
            continue
        reached = {
            each["metadata"]["name"]
            for each in await list_all(client, "/api/v1/namespaces")
            if coverage.has_namespace(each) and any(_may_match(rule, each) for rule in rules)
        }
        names = [
            f"{each['metadata']['namespace']}/{each['metadata']['name']}"
            for each in await list_all(client, "/api/v1/limitranges")
            if each["metadata"]["namespace"] in reached and _forces_limits(each)
        ]
        if names:
            effect = f"none can go to {virtual.name}" if level == "Deny" else "one that is routed crashes Zun"
            message = f"the LimitRange {some(names)} makes every pod have limits, so {effect}"
            remedy = "Remove its `default` and `max`, or leave the namespace out of the rules that route."
            found.append(Finding("limit-range", message, remedy, objects=names))
    return found


def _forces_limits(limit_range: Json) -> bool:
    limits = limit_range["spec"].get("limits") or ()
    return any(
        each["type"] in ("Container", "Pod") and (each.get("default") or each.get("max")) for each in limits
    )


def _may_match(rule: Rule, namespace: Json) -> bool:
    """Whether the rule is for some pod of the namespace."""

    def admits(matcher: Matcher) -> bool:
        globs = dict(matcher.globs).get("namespaces")
        is_named = globs is None or globs.match(namespace["metadata"]["name"])
        return is_named and first_unmet(matcher.namespace_selector, namespace_labels(namespace)) is None

    whole = (each for each in rule.except_ if not each.pod_selector and {*dict(each.globs)} <= {"namespaces"})
    return any(map(admits, rule.match)) and not any(map(admits, whole))


def _routes(policy: Policy, virtual: VirtualNode) -> list[Rule]:
    return [
        rule for rule in policy.rules if rule.route and rule.route.node is virtual and rule.mode != "Disabled"
    ]


def _label(virtual: VirtualNode) -> str:
    return f"{virtual.label.key}={min(virtual.label.values)}"
