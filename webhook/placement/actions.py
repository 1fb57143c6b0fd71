"""What one rule does to a draft."""

from collections.abc import Sequence

from webhook.common.budget import Budget
from webhook.placement.draft import Draft, Turn, Unmet
from webhook.placement.errors import ConflictError
from webhook.placement.fields import ADAPTING_ROUTE_FIELDS, FIELDS, NODE_AFFINITY, ROUTE_FIELDS, TOLERATIONS
from webhook.placement.routing import cannot_run, check_route, failed_label_check
from webhook.policy.compiled import Policy
from webhook.policy.rules import Route, Rule
from webhook.providers.provider import NODE_LABELS_CHECK
from webhook.scheduling.tolerations import may_tolerate

_SETTLED_LAST = frozenset(field for field in FIELDS if field.is_settled_last)
# The draft after a rule; what of the rule does not hold for this pod, and why; and whether none of it holds.
Effect = tuple[Draft, Sequence[str], bool]


def apply_rule(rule: Rule, draft: Draft, earlier: Sequence[Rule]) -> Effect:
    """Raises ConflictError. `earlier` are the rules that made `draft`."""
    pod, route = draft.pod, draft.route
    if pod.is_daemon:
        return _on_daemon_pod(rule, draft, earlier)
    turn = Turn(rule, draft, earlier, None, [])
    route_fields: Sequence[object] = ()
    if rule.route and route is None:
        route = rule.route
        if not route.is_overflow:
            check_route(route.pool, pod)
            turn.route = route
            route_fields = ADAPTING_ROUTE_FIELDS if route.pool.adapt else ROUTE_FIELDS
    elif rule.route and route and _is_overruled(rule.route, route):
        winner = next(other.name for other in earlier if other.route is draft.route)
        turn.caveats.append(f'its route has no effect, as that of rule "{winner}" comes first')
        if not rule.removal and not any(field.actions(rule) for field in FIELDS):
            return draft, turn.caveats, True
    merged = {**draft.merged}
    for field in FIELDS:
        if field in route_fields or field.actions(rule):
            merged[field] = field.merge(merged[field] if field in merged else field.read(pod), turn)
    after = Draft(pod, merged, route)
    # Any rule can add a label that the virtual node lacks.
    if route and not route.is_overflow and route.pool.checks.get(NODE_LABELS_CHECK) == "Deny":
        failed = failed_label_check(route.pool, pod, after.value(NODE_AFFINITY).terms, "Deny")
        if failed:
            raise ConflictError(cannot_run(route.pool, failed))
    return after, turn.caveats, False


def _is_overruled(route: Route, winner: Route) -> bool:
    """False if the winner already sends the pod where `route` would."""
    return route.pool is not winner.pool or (winner.is_overflow and not route.is_overflow)


def _on_daemon_pod(rule: Rule, draft: Draft, earlier: Sequence[Rule]) -> Effect:
    """Its controller has chosen the node, and would make a pod that fits no more again for ever."""
    turn = Turn(rule, draft, earlier, None, [])
    unused = [key for key, action in (("route", rule.route), ("remove", rule.removal)) if action]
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
    return draft, turn.caveats, bool(unused) and not has_effect


def settled(policy: Policy, draft: Draft) -> Draft:
    """The draft after the last rule and the guard. Returns `draft` itself if no field needs that."""
    if _SETTLED_LAST.isdisjoint(draft.merged):
        return draft
    draft = Draft(draft.pod, draft.merged, draft.route, _is_bound_for_virtual_node(policy, draft))
    merged = {field: field.settle(value, draft) for field, value in draft.merged.items()}
    return Draft(draft.pod, merged, draft.route, draft.is_bound_for_virtual_node)


def _is_bound_for_virtual_node(policy: Policy, draft: Draft) -> bool:
    if draft.route and not draft.route.is_overflow:
        return draft.route.pool.is_virtual
    pod, tolerations = draft.pod, draft.value(TOLERATIONS).entries
    reached = [pool for pool in policy.virtual_nodes.values() if may_tolerate(tolerations, pool.taints)]
    pod.budget = Budget.unlimited()  # The rules are done, and this is one pass over their result.
    terms = draft.value(NODE_AFFINITY).terms
    return any(pod.admits(terms, pool.here) and not pod.admits(terms, pool.elsewhere[0]) for pool in reached)


def unmet_by(rule: Rule, draft: Draft) -> Unmet:
    """What of an applied rule the settled draft lacks."""
    fields = [field for field in FIELDS if field.actions(rule)]
    by_field = [field.unmet(rule, draft) for field in fields if field in draft.merged]
    reasons = [reason for unmet in by_field for reason in unmet.reasons]
    has_other_effect = bool(rule.removal) or (rule.route is not None and rule.route is draft.route)
    return Unmet(reasons, bool(reasons) and not has_other_effect and all(unmet.is_all for unmet in by_field))


def surviving(rule: Rule, before: Draft, after: Draft, final: Draft) -> Draft:
    """The draft after a rule's turn, without the fields in which none of its work is left in the end."""
    lost = (field for field in after.merged if field.actions(rule) and field.unmet(rule, final).is_all)
    for field in lost:
        after = after.with_value(field, before.value(field))
    return after
