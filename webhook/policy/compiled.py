"""A valid policy, in the form that the engine reads. Nothing here changes once it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from webhook.policy.index import Index
from webhook.policy.matchers import Matcher
from webhook.providers.checks import Level
from webhook.scheduling.globs import Globs
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.requirements import Requirement
from webhook.scheduling.terms import Term

NAMESPACE_VARIABLE = "$(namespace)"


@dataclass(frozen=True, slots=True, eq=False)
class VirtualNode:
    name: str
    provider: str
    label: Requirement
    node_names: frozenset[str]
    taints: Sequence[Json]
    tolerations: Sequence[Json]
    checks: Mapping[str, Level]  # every check of its provider
    daemon_sets: str
    allow_daemon_sets: Globs
    max_overflow_pods: int | None
    here: Term  # has its label
    not_here: Term  # lacks its label
    elsewhere: Term  # lacks its label and has none of its names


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


class Route(NamedTuple):
    node: VirtualNode
    is_overflow: bool
    after: float  # seconds


class Clause(NamedTuple):
    """What one action requires of the node: one of `alternatives`."""

    action: str  # its key in the policy
    alternatives: Sequence[Term]
    uses_namespace: bool = False
    names_os: bool = False
    exclude_nodes: Globs | None = None  # the names that its label stands for


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    name: str  # `object/rule` for a team's
    line: int | None
    mode: str
    skips_on_conflict: bool
    match: Sequence[Matcher]
    except_: Sequence[Matcher]
    tolerations: Sequence[Json]
    clauses: Sequence[Clause]  # all but the route's
    preferred: Sequence[Json]
    node_inits: Sequence[str]
    avoids_unstable_nodes: bool
    route: Route | None = None
    exclude_nodes: Globs | None = None
    is_team_rule: bool = False

    @property
    def needs_controller(self) -> bool:
        is_overflow = self.route is not None and self.route.is_overflow
        uses_labels = bool(self.exclude_nodes or self.node_inits or self.avoids_unstable_nodes)
        return self.mode == "Enforce" and (is_overflow or uses_labels)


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
        # Other providers' nodes have Zun's label too, so a node that the policy knows otherwise is not Zun's.
        others = (each for each in self.virtual_nodes.values() if each.label != virtual.label)
        return virtual.provider != "Zun" or not any(
            each.here.admits(node.name, node.labels) for each in others
        )

    def is_virtual(self, node: Node) -> bool:
        return any(
            node.name in each.node_names or each.here.admits(node.name, node.labels)
            for each in self.virtual_nodes.values()
        )
