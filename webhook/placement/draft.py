"""A pod under judgement, and what the rules have made of its scheduling fields so far."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.policy.compiled import Route, VirtualNode
from webhook.policy.matchers import Candidate
from webhook.providers import zun
from webhook.providers.checks import Finding, Level
from webhook.scheduling import pods
from webhook.scheduling.names import PREFERRED, Json
from webhook.scheduling.nodes import NO_NODES, Node, Nodes
from webhook.scheduling.requirements import Labels
from webhook.scheduling.terms import MAX_TERMS, Term, is_open, narrow
from webhook.scheduling.text import shortened
from webhook.scheduling.tolerations import describe
from webhook.scheduling.users import is_daemon_pod


class Draft(NamedTuple):
    """Never changed in place, so leaving a rule out is just keeping the draft from before it."""

    tolerations: Sequence[Json]
    terms: Sequence[Term] | None  # None: the pod requires nothing
    preferred: Sequence[Json]
    route: Route | None = None
    overridden: frozenset[int] = frozenset()  # positions of the API server's tolerations that a rule has set
    preferences: frozenset[object] | None = None  # `preferred` by meaning, once a rule has needed that
    ruled_out: frozenset[str] = frozenset()  # nodes that the pod is pinned to, and that a rule excludes


class Subject(Candidate):
    """Most pods match no rule, so nothing is parsed before `begin`."""

    __slots__ = (
        "_findings",
        "_nodes",
        "_service_links",
        "_term_limit",
        "is_daemon",
        "is_stranded",
        "node_name",
        "original",
        "selector",
        "toleration_positions",
        "unknown_nodes",
    )

    def __init__(
        self,
        pod: Json,
        namespace: str,
        namespace_labels: Labels | None = None,
        service_links: int = 0,
        nodes: Nodes = NO_NODES,
        user: Json | None = None,
    ) -> None:
        super().__init__(pod.get("metadata") or pods.EMPTY, pod["spec"], namespace, namespace_labels)
        self.node_name: str = self.spec.get("nodeName") or ""
        self.is_daemon = is_daemon_pod(self.metadata, user)
        self.unknown_nodes: set[str] = set()
        self.toleration_positions: dict[tuple[str, str | None], list[int]] = {}  # by key and value
        self._service_links, self._nodes = service_links, nodes
        self._findings: list[Finding] | None = None

    def begin(self) -> Draft:
        spec = self.spec
        self.selector = pods.selector_term(spec)
        terms = pods.required_terms(spec, self.budget)
        self._term_limit = max(MAX_TERMS, len(terms or ()))
        self.is_stranded = terms is not None and not self.open_terms(terms)
        preferred = pods.node_affinity(spec).get(PREFERRED) or ()
        self.original = Draft(spec.get("tolerations") or (), terms, preferred)
        return self.original

    def look_up(self, name: str) -> Node | None:
        """The node, if it is known. If not, the decision will name it, so that the caller can fetch it."""
        node = self._nodes.get(name)
        if node is None:
            self.unknown_nodes.add(name)
        return node

    def open_terms(self, terms: Sequence[Term]) -> list[Term]:
        return [term for term in terms if is_open(term, self.selector, self.budget)]

    def narrowed(self, terms: Sequence[Term] | None, alternatives: Sequence[Term]) -> Sequence[Term] | None:
        """None if no node is left."""
        return narrow(terms, alternatives, self.selector, self._term_limit, self.budget)

    def admits(self, terms: Sequence[Term] | None, wanted: Term) -> bool:
        """Whether a node could meet `wanted` beside the pod's `nodeSelector` and these terms."""
        if not is_open(wanted, self.selector, self.budget):
            return False
        return terms is None or any(is_open(term, wanted, self.budget) for term in self.open_terms(terms))

    def findings(self, node: VirtualNode, level: Level) -> list[Finding]:
        """The first finding of each check that the node has at this level."""
        if not node.checks:
            return []
        if self._findings is None:
            found = zun.findings(self.metadata, self.spec, self.namespace, self._service_links)
            self._findings = _one_for_each_check(found)
        return [each.at_level(level) for each in self._findings if node.checks[each.check] == level]


def _one_for_each_check(findings: list[Finding]) -> list[Finding]:
    if len({each.check for each in findings}) == len(findings):
        return findings
    by_check: dict[str, list[Finding]] = {}
    for finding in findings:
        by_check.setdefault(finding.check, []).append(finding)
    return [
        first._replace(field=f"{shortened(first.field, 200)} (and {len(more)} more)") if more else first
        for first, *more in by_check.values()
    ]


def changes(before: Draft, after: Draft) -> list[str]:
    """In words that can follow "would"."""
    kept = set(map(id, before.tolerations))  # spares comparing each with each
    new = (each for each in after.tolerations if id(each) not in kept and each not in before.tolerations)
    told = [f"tolerate {describe(each)}" for each in new]
    if after.terms is not before.terms:
        told.append("require " + _added_terms(before.terms or (), after.terms or ()))
    for each in after.preferred[len(before.preferred) :]:
        told.append(f"prefer {Term.parse(each['preference'])} (weight {each['weight']})")
    return told


def _added_terms(before: Sequence[Term], after: Sequence[Term]) -> str:
    live = [set(term.requirements) for term in before if term.possible]
    had = set.intersection(*live) if live else set()
    texts = dict.fromkeys(
        " and ".join(str(each) for each in term.requirements if each not in had)
        for term in after
        if term.possible
    )
    shown = [*texts][:4]
    if len(texts) == 1:
        return shown[0]
    return " or ".join(f"({each})" for each in shown) + (" or ..." if len(texts) > len(shown) else "")
