"""A valid policy, in the form that the engine reads. Nothing here changes once it is made."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from webhook.policy import models
from webhook.policy.index import Index
from webhook.policy.rules import Rule, RuleCompiler
from webhook.policy.virtual_nodes import VirtualNode, compile_virtual_node
from webhook.scheduling.nodes import Node


class NodeInit(NamedTuple):
    name: str
    namespace: str
    daemon_set: str
    track: str
    startup_taint: str | None


class UnstableNodes(NamedTuple):
    flaps: int
    within: float  # seconds
    clear_after: float
    max_percent: float


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    text: str
    hash: str  # of the text, whatever an annotation makes of the mode
    mode: str
    virtual_nodes: Mapping[str, VirtualNode]
    guarded_nodes: Sequence[VirtualNode]  # those with checks
    node_inits: Mapping[str, NodeInit]
    unstable_nodes: UnstableNodes  # the defaults, unless the policy sets them
    marks_unstable_nodes: bool  # it sets them, or a rule avoids such nodes
    rules: Sequence[Rule]
    index: Index  # of the rules that are not disabled
    needs_namespace_labels: bool

    @property
    def needs_controller(self) -> bool:
        # Startup taints are removed in every mode.
        is_enforced = self.mode == "Enforce"
        return bool(self.node_inits) or (is_enforced and any(rule.needs_controller for rule in self.rules))

    def is_node_of(self, virtual: VirtualNode, node: Node) -> bool:
        """Whether `node` is one of the virtual node's, by its name or its label."""
        if node.name in virtual.node_names:
            return True
        if not virtual.here.admits(node.name, node.labels):
            return False
        # Where providers share a label, a node that the policy knows by another is not this one's.
        others = (each for each in self.virtual_nodes.values() if each.label != virtual.label)
        return not virtual.provider.has_common_label or not any(
            each.here.admits(node.name, node.labels) for each in others
        )

    def is_virtual(self, node: Node) -> bool:
        return any(
            node.name in each.node_names or each.here.admits(node.name, node.labels)
            for each in self.virtual_nodes.values()
        )


def compile_policy(model: models.Policy, text: str, rule_lines: Sequence[int]) -> Policy:
    nodes = {name: compile_virtual_node(name, node) for name, node in model.virtual_nodes.items()}
    compiler = RuleCompiler()
    rules = [compiler.cluster_rule(*each, nodes) for each in zip(model.rules, rule_lines, strict=True)]
    enabled = {position: rule for position, rule in enumerate(rules) if rule.mode != "Disabled"}
    matcher_lists = {id(each): each for rule in enabled.values() for each in (rule.match, rule.except_)}
    unstable = model.unstable_nodes or models.UnstableNodes.model_validate({})
    return Policy(
        text=text,
        hash=hashlib.sha256(text.encode()).hexdigest()[:12],
        mode=model.mode,
        virtual_nodes=nodes,
        guarded_nodes=[node for node in nodes.values() if node.checks],
        node_inits={
            name: NodeInit(
                name, init.daemon_set.namespace, init.daemon_set.name, init.track, init.startup_taint
            )
            for name, init in model.node_init.items()
        },
        unstable_nodes=UnstableNodes(
            unstable.flaps, unstable.within, unstable.clear_after, unstable.max_share
        ),
        marks_unstable_nodes=model.unstable_nodes is not None
        or any(rule.avoids_unstable_nodes for rule in enabled.values()),
        rules=rules,
        index=Index((position, rule.match) for position, rule in enabled.items()),
        needs_namespace_labels=any(
            matcher.needs_namespace_labels for matchers in matcher_lists.values() for matcher in matchers
        ),
    )
