"""Fills in `$(namespace)` for one pod."""

from collections.abc import Sequence

from webhook.common.budget import BUILD_REQUIREMENT, LOOK_UP
from webhook.common.json import Json
from webhook.policy.rules import Clause
from webhook.policy.values import NAMESPACE_VARIABLE
from webhook.scheduling.subject import Subject
from webhook.scheduling.terms import Term


def alternatives_of(clause: Clause, pod: Subject) -> Sequence[Term]:
    if not clause.uses_namespace:
        return clause.alternatives
    return [filled_term(term, pod) for term in clause.alternatives]


def filled_term(term: Term, pod: Subject) -> Term:
    pod.budget.spend(sum(BUILD_REQUIREMENT + LOOK_UP * len(each.values) for each in term.requirements))
    return Term.of(
        each._replace(values=each.values - {NAMESPACE_VARIABLE} | {pod.namespace})
        if NAMESPACE_VARIABLE in each.values
        else each
        for each in term.requirements
    )


def filled_toleration(toleration: Json, pod: Subject) -> Json:
    if toleration.get("value") == NAMESPACE_VARIABLE:
        return toleration | {"value": pod.namespace}
    return toleration
