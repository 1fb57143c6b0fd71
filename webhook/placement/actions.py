"""What one rule does to a draft."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from webhook.placement import pins
from webhook.placement.conflicts import ConflictError, Origin
from webhook.placement.draft import Draft, Subject
from webhook.placement.requiring import with_clause
from webhook.placement.routing import cannot_run, check_route, label_findings
from webhook.placement.tolerating import with_toleration
from webhook.placement.variables import filled_term, filled_toleration
from webhook.policy.compiled import Clause, Route, Rule
from webhook.scheduling.names import Json
from webhook.scheduling.terms import Term
from webhook.scheduling.text import quoted

__all__ = ["Effect", "apply_rule", "cannot_run", "label_findings"]


class Effect(NamedTuple):
    draft: Draft
    caveats: Sequence[str]  # what of the rule does not hold for this pod, and why
    is_idle: bool = False  # None of it holds.


def apply_rule(rule: Rule, pod: Subject, draft: Draft, earlier: Sequence[Rule]) -> Effect:
    """Raises ConflictError. `earlier` are the rules that made `draft`."""
    before = draft
    caveats: list[str] = []
    for toleration in rule.tolerations:
        draft = with_toleration(pod, draft, filled_toleration(toleration, pod), caveats)
    if pod.is_daemon:
        return _on_daemon_pod(rule, before, draft, caveats)
    clauses = rule.clauses
    if rule.route and draft.route is None:
        draft = _routed(rule.route, pod, draft, caveats)
        clauses = clauses if rule.route.is_overflow else (_clause_of(rule.route), *clauses)
    elif rule.route and draft.route and _is_overruled(rule.route, draft.route):
        winner = next(each.name for each in earlier if each.route is draft.route)
        caveats.append(f'its route has no effect, as that of rule "{winner}" comes first')
        if not (rule.tolerations or clauses or rule.preferred):
            return Effect(before, caveats, is_idle=True)
    for position, clause in enumerate(clauses):
        draft = with_clause(pod, draft, clause, _origins(earlier, before.route, clauses[:position]))
    if pod.node_name:
        caveats += _on_bound_pod(rule, clauses, pod)
    elif rule.preferred and not pod.is_stranded:
        draft = _with_preferred(draft, rule.preferred, pod)
    route = draft.route
    if route and not route.is_overflow and (lacking := label_findings(route.node, pod, draft.terms, "Deny")):
        raise ConflictError(cannot_run(route.node, lacking))
    return Effect(draft, caveats)


def _routed(route: Route, pod: Subject, draft: Draft, caveats: list[str]) -> Draft:
    if not route.is_overflow:
        check_route(route.node, pod)
        for toleration in route.node.tolerations:
            draft = with_toleration(pod, draft, toleration, caveats)
    return draft._replace(route=route)


def _clause_of(route: Route) -> Clause:
    return Clause("route", (route.node.here,))


def _is_overruled(route: Route, winner: Route) -> bool:
    """False if the winner already sends the pod where `route` would."""
    return route.node is not winner.node or (winner.is_overflow and not route.is_overflow)


def _on_daemon_pod(rule: Rule, before: Draft, after: Draft, caveats: list[str]) -> Effect:
    """Its controller has chosen the node, and would make a pod that fits no more again for ever."""
    if len(after.tolerations) > len(before.tolerations):
        caveats.append(
            "its tolerations bring the DaemonSet to no further node; for that the template must have them"
        )
    unused = ["route"] if rule.route else []
    unused += [clause.action for clause in rule.clauses]
    unused += ["nodeAffinity"] if rule.preferred else []
    if unused:
        actions = " and ".join(dict.fromkeys(unused))
        caveats.append(f"a DaemonSet chooses its nodes by its template, so its pods get no {actions}")
    return Effect(after, caveats, is_idle=bool(unused) and not rule.tolerations)


def _on_bound_pod(rule: Rule, clauses: Sequence[Clause], pod: Subject) -> Iterator[str]:
    """A pod with `nodeName` gets no affinity, so nothing but admission holds it to the rule."""
    on_labels = [clause for clause in clauses if not clause.exclude_nodes and clause.action != "excludeHosts"]
    if rule.route and pod.node_name in rule.route.node.node_names:
        on_labels = [clause for clause in on_labels if clause.action != "route"]
    if not on_labels:
        return
    node, name = pod.look_up(pod.node_name), quoted(pod.node_name)
    if node is None:
        yield f"its {on_labels[0].action} is not checked, as the pod's nodeName, {name}, is not a known node"
        return
    for clause in on_labels:
        if inits := pins.awaited_inits(node, clause.alternatives[0]):
            yield f"a pod with nodeName waits for no init, and {', '.join(inits)} is not done on {name}"


def _origins(earlier: Sequence[Rule], route: Route | None, own: Sequence[Clause]) -> Iterator[Origin]:
    for rule in earlier:
        if route and rule.route is route and not route.is_overflow:
            yield Origin(f'rule "{rule.name}"', _clause_of(route))
        yield from (Origin(f'rule "{rule.name}"', clause) for clause in rule.clauses)
    yield from (Origin(f"its own {clause.action}", clause) for clause in own)


def _with_preferred(draft: Draft, wanted: Sequence[Json], pod: Subject) -> Draft:
    """Weights add up, so an entry that came twice would count twice."""

    def parsed(entry: Json) -> tuple[Any, Term]:
        raw = entry.get("preference") or {}
        pod.budget.spend(
            sum(50 + 15 * len(each.get("values") or ()) for each in raw.get("matchExpressions") or ())
        )
        term = Term.parse(raw, pod.budget)
        return entry.get("weight"), filled_term(term, pod)

    if draft.preferences is None:
        seen: set[object] = {
            (weight, frozenset(term.requirements)) for weight, term in map(parsed, draft.preferred)
        }
    else:
        pod.budget.spend(len(draft.preferences) // 4)
        seen = set(draft.preferences)
    added = []
    for weight, term in map(parsed, wanted):
        if (identity := (weight, frozenset(term.requirements))) not in seen:
            seen.add(identity)
            added.append({"weight": weight, "preference": term.raw})
    preferred = [*draft.preferred, *added] if added else draft.preferred
    return draft._replace(preferred=preferred, preferences=frozenset(seen))
