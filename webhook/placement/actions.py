"""What one rule does to a draft."""

from collections.abc import Iterator, Sequence
from typing import Any

from webhook.placement.draft import Draft, Subject
from webhook.policy.compiled import NAMESPACE_VARIABLE, Clause, Rule, VirtualNode
from webhook.providers import zun
from webhook.providers.checks import Finding, Level
from webhook.scheduling.names import HOSTNAME, Json
from webhook.scheduling.requirements import Requirement
from webhook.scheduling.terms import Term
from webhook.scheduling.text import quoted
from webhook.scheduling.tolerations import with_toleration


class ConflictError(Exception):
    """The rule would leave the pod no node. The message names the clash."""


def apply_rule(rule: Rule, pod: Subject, draft: Draft, earlier: Sequence[Rule]) -> Draft:
    """`earlier` serves only to name the rule that a conflict goes back to."""
    tolerations, terms, preferred, route = draft
    for toleration in rule.tolerations:
        if toleration.get("value") == NAMESPACE_VARIABLE:
            toleration = toleration | {"value": pod.namespace}
        pod.budget.spend(10 + 4 * len(tolerations))
        tolerations = with_toleration(tolerations, toleration)
    # The DaemonSet controller has chosen the node, and would make the pod again for ever.
    if pod.is_daemon:
        return Draft(tolerations, terms, preferred, route)
    clauses = rule.clauses
    if rule.route and route is None:
        route = rule.route
        if not route.is_overflow:
            _check_route(route.node, pod)
            for toleration in route.node.tolerations:
                tolerations = with_toleration(tolerations, toleration)
            clauses = (Clause("route", (route.node.here,)), *clauses)
    if pod.node_name:
        _check_bound_pod(rule, clauses, pod)
    elif not pod.is_stranded:
        for position, clause in enumerate(clauses):
            narrowed = pod.narrowed(terms, _alternatives(clause, pod))
            if narrowed is None:
                raise ConflictError(_clash(clause, pod, terms, _origins(earlier, clauses[:position], draft)))
            terms = narrowed
        if rule.preferred:
            preferred = _with_preferred(preferred, rule.preferred, pod)
    if route and not route.is_overflow and (lacking := label_findings(route.node, pod, terms, "Deny")):
        raise ConflictError(cannot_run(route.node, lacking))
    return Draft(tolerations, terms, preferred, route)


def cannot_run(node: VirtualNode, findings: Sequence[Finding]) -> str:
    return f'the virtual node "{node.name}" cannot run this pod: {". ".join(map(str, findings))}'


def label_findings(
    node: VirtualNode, pod: Subject, terms: Sequence[Term] | None, level: Level
) -> list[Finding]:
    """The check `node-labels`, if the node has it at this level."""
    if node.checks.get("node-labels") != level:
        return []
    if not pod.selector and terms == [node.here]:  # the usual routed pod
        return []

    def lacking(term: Term) -> Requirement | None:
        pod.budget.spend(5 * len(term.requirements))
        return next((each for each in term.requirements if zun.lacks_label(each, node.label)), None)

    found = lacking(pod.selector) if pod.selector else None
    if found is None and terms:
        of_each_term = [lacking(term) for term in pod.open_terms(terms)]
        found = of_each_term[0] if of_each_term and all(of_each_term) else None
    return [zun.label_finding(found)] if found else []


def _check_route(node: VirtualNode, pod: Subject) -> None:
    if pod.node_name and node.node_names and pod.node_name not in node.node_names:
        raise ConflictError(
            f'route sends the pod to "{node.name}", but its nodeName is {quoted(pod.node_name)}'
        )
    if failed := pod.findings(node, "Deny"):
        raise ConflictError(cannot_run(node, failed))


def _check_bound_pod(rule: Rule, clauses: Sequence[Clause], pod: Subject) -> None:
    """It gets no affinity: the kubelet would reject a mismatch, and its controller would try for ever."""
    name = pod.node_name
    if rule.exclude_nodes and rule.exclude_nodes.match_any([name], pod.budget):
        raise ConflictError(f"excludeNodes names the pod's nodeName, {quoted(name)}")
    for clause in clauses:
        alternatives = [each for each in _alternatives(clause, pod) if not _excludes(each, name)]
        if not alternatives:
            raise ConflictError(f"{clause.action} excludes the pod's nodeName, {quoted(name)}")
        terms = pod.original.terms
        if not pod.is_stranded and not any(pod.admits(terms, each) for each in alternatives):
            raise ConflictError(_clash(clause, pod, terms, iter(())))


def _excludes(term: Term, name: str) -> bool:
    # A host name may differ from its node's name, so `In` proves nothing about it.
    return any(
        not each.admits(name) and (each.is_field or (each.key == HOSTNAME and each.operator == "NotIn"))
        for each in term.requirements
    )


def _alternatives(clause: Clause, pod: Subject) -> Sequence[Term]:
    if not clause.uses_namespace:
        return clause.alternatives
    return [_in_namespace(term, pod) for term in clause.alternatives]


def _in_namespace(term: Term, pod: Subject) -> Term:
    pod.budget.spend(sum(50 + 3 * len(each.values) for each in term.requirements))
    return Term.of(
        each._replace(values=each.values - {NAMESPACE_VARIABLE} | {pod.namespace})
        if NAMESPACE_VARIABLE in each.values
        else each
        for each in term.requirements
    )


def _with_preferred(present: Sequence[Json], wanted: Sequence[Json], pod: Subject) -> Sequence[Json]:
    """Weights add up, so an entry that came twice would count twice."""

    def parsed(entry: Json) -> tuple[Any, Term]:
        raw = entry.get("preference") or {}
        pod.budget.spend(
            sum(50 + 15 * len(each.get("values") or ()) for each in raw.get("matchExpressions") or ())
        )
        term = Term.parse(raw, pod.budget)
        return entry.get("weight"), _in_namespace(term, pod)

    seen = {(weight, frozenset(term.requirements)) for weight, term in map(parsed, present)}
    added = []
    for weight, term in map(parsed, wanted):
        if (identity := (weight, frozenset(term.requirements))) not in seen:
            seen.add(identity)
            added.append({"weight": weight, "preference": term.raw})
    return [*present, *added] if added else present


def _origins(earlier: Sequence[Rule], own: Sequence[Clause], draft: Draft) -> Iterator[tuple[str, Clause]]:
    for rule in earlier:
        if draft.route and rule.route is draft.route:
            yield f'rule "{rule.name}"', Clause("route", (draft.route.node.here,))
        yield from ((f'rule "{rule.name}"', clause) for clause in rule.clauses)
    yield from ((f"its own {clause.action}", clause) for clause in own)


def _clash(
    clause: Clause, pod: Subject, terms: Sequence[Term] | None, origins: Iterator[tuple[str, Clause]]
) -> str:
    """Every alternative clashes with every term, so the first pair will do to name a field."""
    wanted = next((each for each in _alternatives(clause, pod) if each.possible), None)
    if wanted is None:
        return f"no node can meet its {clause.action}"
    # Every rule that is skipped words its conflict anew.
    pod.budget.spend(4 * wanted.weight)
    if pod.selector and (pair := wanted.clash(pod.selector)):
        return f"{clause.action} requires {pair[0]}, but the pod's nodeSelector requires {pair[1]}"
    first = pod.open_terms(terms or ())[0]
    pod.budget.spend(4 * first.weight)
    pair = wanted.clash(first)
    assert pair is not None
    source = "the pod's nodeAffinity"
    if not any(pair[1] in term.requirements for term in pod.original.terms or ()):
        culprits = (
            name
            for name, other in origins
            if any(pair[1] in term.requirements for term in _alternatives(other, pod))
        )
        source = next(culprits, source)
    return f"{clause.action} requires {pair[0]}, but {source} requires {pair[1]}"
