"""What one rule does to a draft."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.placement.conflicts import ConflictError
from webhook.placement.draft import Draft, Turn
from webhook.placement.fields import FIELDS, NODE_AFFINITY
from webhook.placement.routing import cannot_run, check_route, failed_label_check
from webhook.policy.rules import Route, Rule


class Effect(NamedTuple):
    draft: Draft
    caveats: Sequence[str]  # what of the rule does not hold for this pod, and why
    is_idle: bool = False  # None of it holds.


def apply_rule(rule: Rule, draft: Draft, earlier: Sequence[Rule]) -> Effect:
    """Raises ConflictError. `earlier` are the rules that made `draft`."""
    if draft.pod.is_daemon:
        return _on_daemon_pod(rule, draft, earlier)
    pod, before = draft.pod, draft
    caveats: list[str] = []
    sends_now = None
    if rule.route and draft.route is None:
        draft = Draft(pod, draft.merged, rule.route)
        if not rule.route.is_overflow:
            check_route(rule.route.node, pod)
            sends_now = rule.route
    elif rule.route and draft.route and _is_overruled(rule.route, draft.route):
        winner = next(other.name for other in earlier if other.route is draft.route)
        caveats.append(f'its route has no effect, as that of rule "{winner}" comes first')
        if not any(field.actions(rule) for field in FIELDS):
            return Effect(draft, caveats, is_idle=True)
    turn = Turn(rule, before, earlier, sends_now, caveats)
    for field in FIELDS:
        if sends_now or field.actions(rule):
            draft = draft.with_value(field, field.merge(draft.value(field), turn))
    route = draft.route
    if route and not route.is_overflow:  # Any rule can add a label that the virtual node lacks.
        failed = failed_label_check(route.node, pod, draft.value(NODE_AFFINITY).terms, "Deny")
        if failed:
            raise ConflictError(cannot_run(route.node, failed))
    return Effect(draft, caveats)


def _is_overruled(route: Route, winner: Route) -> bool:
    """False if the winner already sends the pod where `route` would."""
    return route.node is not winner.node or (winner.is_overflow and not route.is_overflow)


def _on_daemon_pod(rule: Rule, draft: Draft, earlier: Sequence[Rule]) -> Effect:
    """Its controller has chosen the node, and would make a pod that fits no more again for ever."""
    turn = Turn(rule, draft, earlier, None, [])
    unused = ["route"] if rule.route else []
    has_effect = False
    for field in FIELDS:
        if field.is_for_daemon_pods and field.actions(rule):
            draft = draft.with_value(field, field.merge(draft.value(field), turn))
            has_effect = True
        else:
            unused += field.actions(rule)
    if unused:
        actions = " and ".join(dict.fromkeys(unused))
        turn.caveats.append(f"a DaemonSet chooses its nodes by its template, so its pods get no {actions}")
    return Effect(draft, turn.caveats, is_idle=bool(unused) and not has_effect)
