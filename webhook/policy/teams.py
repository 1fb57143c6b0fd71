"""PlacementPolicies: the rules that a team writes for its own namespace."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson
from pydantic import Field

from webhook.policy import models
from webhook.policy.compiled import Policy, Rule
from webhook.policy.compiler import RuleCompiler
from webhook.policy.documents import Document, Map
from webhook.policy.mistakes import InvalidError, Mistake
from webhook.policy.validation import Model, Scope, validate
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY

GROUP, VERSION, KIND, PLURAL = "pod-usher.io", "v1alpha1", "PlacementPolicy", "placementpolicies"
PATH = f"/apis/{GROUP}/{VERSION}/{PLURAL}"
MAX_RULES = 100
MAX_BYTES = 256 * 1024
NOT_STORED = "~"  # as a time of creation, sorts after every other

_CLUSTER_ONLY = {"route", "excludeNodes", "namespaces", "namespaceSelector"}
_ENVELOPE = {"apiVersion", "kind", "metadata", "status"}


class TeamRule(models.BaseRule):
    match: models.TeamMatcher = Field(description="The pods that the rule is for; {} is every pod.")
    except_: list[models.TeamMatcher] = Field([], alias="except", description="Pods to leave out.")


class Spec(Model):
    rules: list[TeamRule] = Field([], description="Every rule that matches applies, in this order.")


class PlacementPolicy(Model):
    """Rules for where the new pods of this namespace may run. They apply before the cluster's own."""

    spec: Spec = Field(description="The rules go under spec.rules.")


class TeamPolicy(NamedTuple):
    """One object, judged by itself."""

    name: str
    created: str
    rules: Sequence[Rule]
    size: int
    error: InvalidError | None


class Problem(NamedTuple):
    reason: str  # for the Ready condition
    message: str


class TeamRules(NamedTuple):
    """What the objects of one namespace come to."""

    rules: Sequence[Rule]
    problems: Mapping[str, Problem]  # of the objects that are left out, by name


def content(obj: Json) -> Json:
    """`spec`, and whatever stands beside it by mistake."""
    return {key: value for key, value in obj.items() if key not in _ENVELOPE}


def compile_team_policy(obj: Json, policy: Policy, source: str = "") -> TeamPolicy:
    metadata = obj.get("metadata") or EMPTY
    name = metadata.get("name") or metadata.get("generateName") or ""
    created = metadata.get("creationTimestamp") or NOT_STORED
    size = len(orjson.dumps(content(obj)))
    try:
        model = _validate(obj, size, policy, source)
    except InvalidError as error:
        return TeamPolicy(name, created, (), size, error.with_traceback(None))
    compiler = RuleCompiler()
    matches = [[rule.match] for rule in model.spec.rules]
    rules = [
        replace(compiler.rule(rule, match, rule.except_), name=f"{name}/{rule.name}", is_team_rule=True)
        for rule, match in zip(model.spec.rules, matches, strict=True)
    ]
    return TeamPolicy(name, created, rules, size, None)


def _validate(obj: Json, size: int, policy: Policy, source: str) -> PlacementPolicy:
    if size > MAX_BYTES:
        raise InvalidError(source, [Mistake(None, "spec", _too_much(None, size))])
    written = Map(content(obj))
    written.lines = obj.lines if isinstance(obj, Map) else dict.fromkeys(obj, 0)
    try:
        model = validate(
            PlacementPolicy, Document(written, 0, []), source, Scope(node_inits=policy.node_inits)
        )
    except InvalidError as error:
        mistakes = [_reworded(mistake) for mistake in error.mistakes]
    else:
        if len(model.spec.rules) <= MAX_RULES:
            return model
        mistakes = [Mistake(None, "spec.rules", _too_much(len(model.spec.rules), size))]
    raise InvalidError(source, mistakes)


def _reworded(mistake: Mistake) -> Mistake:
    if mistake.message.startswith("unknown key") and mistake.key.rpartition(".")[2] in _CLUSTER_ONLY:
        return mistake._replace(message="only the cluster's policy may use this key")
    return mistake


def combine(policies: Iterable[TeamPolicy]) -> TeamRules:
    """The oldest objects count first against the limits, so that a new one never displaces another."""
    admitted, problems = [], {}
    count = size = 0
    for each in sorted(policies, key=lambda each: (each.created, each.name)):
        if each.error:
            problems[each.name] = Problem("Invalid", str(each.error))
        elif count + len(each.rules) > MAX_RULES or size + each.size > MAX_BYTES:
            problems[each.name] = Problem("OverLimit", _too_much(count + len(each.rules), size + each.size))
        else:
            count, size = count + len(each.rules), size + each.size
            admitted.append(each)
    admitted.sort(key=lambda each: each.name)
    return TeamRules([rule for each in admitted for rule in each.rules], problems)


def _too_much(count: int | None, size: int) -> str:
    if count is not None and count > MAX_RULES:
        return f"the namespace would have {count} team rules, and may have {MAX_RULES}"
    return (
        f"the namespace would have {-(-size // 1024)} KiB of team rules, and may have {MAX_BYTES // 1024} KiB"
    )
