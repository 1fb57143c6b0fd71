"""A valid policy, in the form that the engine reads. Nothing here changes once it is made."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from webhook.policy import models
from webhook.policy.index import Index
from webhook.policy.pool_models import VirtualNode
from webhook.policy.pools import Pool, compile_pool
from webhook.policy.rules import Rule, RuleCompiler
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
    pools: Mapping[str, Pool]  # the virtual nodes too
    virtual_nodes: Mapping[str, Pool]
    guarded_pools: Sequence[Pool]  # those that are reserved, or have checks
    node_inits: Mapping[str, NodeInit]
    unstable_nodes: UnstableNodes  # the defaults, unless the policy sets them
    marks_unstable_nodes: bool  # it sets them, or a rule avoids such nodes
    rules: Sequence[Rule]
    index: Index  # of the rules that are not disabled
    needs_namespace_labels: bool
    has_removals: bool

    @property
    def needs_controller(self) -> bool:
        # Startup taints are removed in every mode.
        is_enforced = self.mode == "Enforce"
        return bool(self.node_inits) or (is_enforced and any(rule.needs_controller for rule in self.rules))

    def is_node_of(self, pool: Pool, node: Node) -> bool:
        """Whether the pool selects the node, and no other virtual node has a better claim to it."""
        if not pool.selects(node):
            return False
        if node.name in pool.node_names or not pool.provider.has_common_label:
            return True
        # Where providers share a label, a node that the policy knows by another label is not this one's.
        others = (other for other in self.virtual_nodes.values() if other.label != pool.label)
        return not any(other.here.admits(node.name, node.labels) for other in others)

    def is_virtual(self, node: Node) -> bool:
        return any(pool.selects(node) for pool in self.virtual_nodes.values())


def compile_policy(model: models.Policy, text: str, rule_lines: Sequence[int]) -> Policy:
    compiler = RuleCompiler()
    virtual = {name: node or VirtualNode.model_validate({}) for name, node in model.virtual_nodes.items()}
    pools = {}
    for name, pool in (*virtual.items(), *model.pools.items()):
        reserved_for = None if pool.reserved_for is None else compiler.matchers(pool.reserved_for)
        pools[name] = compile_pool(name, pool, reserved_for)
    rules = [compiler.cluster_rule(*each, pools) for each in zip(model.rules, rule_lines, strict=True)]
    enabled = {position: rule for position, rule in enumerate(rules) if rule.mode != "Disabled"}
    matcher_lists = {id(each): each for rule in enabled.values() for each in (rule.match, rule.except_)}
    matcher_lists |= {id(pool): pool.reserved_for for pool in pools.values() if pool.reserved_for}
    unstable = model.unstable_nodes or models.UnstableNodes.model_validate({})
    return Policy(
        text=text,
        hash=hashlib.sha256(text.encode()).hexdigest()[:12],
        mode=model.mode,
        pools=pools,
        virtual_nodes={name: pools[name] for name in virtual},
        guarded_pools=[pool for pool in pools.values() if pool.checks or pool.reserved_for is not None],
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
        )
        or any(rule.reads_namespace_labels for rule in enabled.values()),
        has_removals=any(rule.removal for rule in enabled.values()),
    )
