"""Valid rules that cannot do what their author meant. Only what is certain is reported."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from webhook.policy.compiled import NAMESPACE_VARIABLE, Rule
from webhook.policy.index import Index
from webhook.policy.matchers import Candidate, Matcher
from webhook.scheduling.globs import Globs, literal_prefix
from webhook.scheduling.names import NAMESPACE_NAME
from webhook.scheduling.requirements import Requirement, can_hold_together
from webhook.scheduling.terms import Term
from webhook.scheduling.text import quoted

_OPPOSITES = {"In": "NotIn", "NotIn": "In", "Exists": "DoesNotExist", "DoesNotExist": "Exists"}
_NEVER_SO = {
    "namespaces": (re.compile(r"[^\[]*\..*"), "these are globs, and no namespace has a dot"),
    "serviceAccounts": (re.compile(r"[^\[]*[/:].*"), "an account's name is without its namespace"),
    "ownerKinds": (re.compile("(deployment|(stateful|daemon|replica)set|job)s"), "a kind is singular"),
}
# These keep the work linear in the size of a policy. Past them, a warning may be missed.
_MOST_COMPARED = 30
_MOST_ALTERNATIVES = 16


def pitfalls(rules: Sequence[Rule], namespace: str | None = None) -> Iterator[tuple[Rule, str]]:
    """`rules` are in the order in which they apply. With `namespace`, only its team's are judged."""
    judged = {
        position: rule
        for position, rule in enumerate(rules)
        if rule.mode != "Disabled" and (namespace is None or rule.is_team_rule)
    }
    for position, rule in list(judged.items()):
        if problem := _never_matches(rule) or _of_its_actions(rule):
            yield rule, f'rule "{rule.name}" {problem}'
            del judged[position]
    index = Index((position, rule.match) for position, rule in enumerate(rules) if rule.mode == "Enforce")
    here = (("namespaces", Globs([namespace])),) if namespace else ()
    clashing: set[frozenset[Rule]] = set()
    for position, rule in judged.items():
        match = [replace(each, globs=(*each.globs, *here)) for each in rule.match if not _impossible(each)]
        others = islice(
            (each for each in index.positions(_Sample(match[0])) if each != position), _MOST_COMPARED
        )
        wider = [each for each in others if _covers(rules[each], match, rule.except_)]
        earlier = (rules[each] for each in wider if each < position)
        if rule.route and (winner := next(filter(_always_routes, earlier), None)):
            yield rule, f'rule "{rule.name}" never routes: rule "{winner.name}" routes all of its pods first'
        for other in wider:
            pair = frozenset((rule, rules[other]))
            if pair not in clashing and (problem := _clash(rule, rules[other], other < position)):
                clashing.add(pair)
                yield rule, problem
                break


def _never_matches(rule: Rule) -> str | None:
    if not rule.match:
        return "can never match: match is an empty list; write {} for every pod"
    for matcher in rule.match:
        if not _impossible(matcher) and not _is_covered(matcher, rule.except_):
            return None
    return f"can never match: {_impossible(rule.match[0]) or 'except leaves out every pod that it matches'}"


def _impossible(matcher: Matcher) -> str | None:
    for field, globs in matcher.globs:
        if not globs.patterns:
            return f"{field} is an empty list"
        pattern, why = _NEVER_SO.get(field, (None, ""))
        if pattern and all(map(pattern.fullmatch, globs.patterns)):
            return f"{field} has {quoted(globs.patterns[0])}, but {why}"
    selectors = {"podSelector": matcher.pod_selector, "namespaceSelector": matcher.namespace_selector}
    for field, selector in selectors.items():
        if selector and not Term.of(selector).possible:
            return f"its {field} contradicts itself"
    return None


def _of_its_actions(rule: Rule) -> str | None:
    if not (rule.tolerations or rule.clauses or rule.preferred or rule.route):
        return "has no action, so it changes nothing"
    if rule.route and _is_only_for(rule, "daemonset"):
        return "never routes: a DaemonSet's pod gets only tolerations"
    if rule.route and _is_only_for(rule, "job") and rule.route.node.checks.get("restart-policy") == "Deny":
        return "never routes: every Job fails the check restart-policy"
    needs = _needs(rule, with_route=True)
    for position, (action, alternatives) in enumerate(needs):
        if not any(each.possible for each in alternatives):
            return f"leaves no node: none can meet its {action}"
        for _, others in needs[:position]:
            if why := _contradiction(others, alternatives):
                return f"leaves no node: {why}"
    return None


def _is_only_for(rule: Rule, kind: str) -> bool:
    kinds = (dict(each.globs).get("ownerKinds") for each in rule.match)
    return all(each and set(each.patterns) == {kind} for each in kinds)


def _always_routes(rule: Rule) -> bool:
    """A rule that is skipped on a conflict leaves the pod to the next route."""
    if rule.route is None:
        return False
    return not rule.skips_on_conflict or (rule.route.is_overflow and not rule.clauses)


def _clash(rule: Rule, wider: Rule, wider_is_first: bool) -> str | None:
    first, second = (wider, rule) if wider_is_first else (rule, wider)
    # A wide rule that gives way to a narrow one is a default with exceptions.
    if first.mode != "Enforce" or (second is wider and wider.skips_on_conflict):
        return None
    for _, mine in _needs(first, with_route=True):
        for _, theirs in _needs(second, with_route=first.route is None):
            if why := _contradiction(mine, theirs):
                return (
                    f'rule "{rule.name}" always clashes with rule "{wider.name}", '
                    f"which matches all of its pods: {why}"
                )
    return None


def _needs(rule: Rule, with_route: bool) -> list[tuple[str, Sequence[Term]]]:
    needs = [(each.action, each.alternatives) for each in rule.clauses]
    if with_route and rule.route and not rule.route.is_overflow:
        needs.append(("route", [rule.route.node.here]))
    return [  # What hangs on the namespace is not certain.
        (action, terms)
        for action, terms in needs
        if len(terms) <= _MOST_ALTERNATIVES
        and not any(NAMESPACE_VARIABLE in each.values for term in terms for each in term.requirements)
    ]


def _contradiction(these: Sequence[Term], those: Sequence[Term]) -> str | None:
    first = None
    for mine in (each for each in these if each.possible):
        for theirs in (each for each in those if each.possible):
            if (pair := mine.clash(theirs)) is None:
                return None
            first = first or pair
    return f"no node has both {first[0]} and {first[1]}" if first else None


def _covers(wide: Rule, match: Sequence[Matcher], except_: Sequence[Matcher]) -> bool:
    """Whether `wide` matches every pod that these do."""
    return all(_is_covered(each, except_) for each in wide.except_) and all(
        _is_covered(each, wide.match) for each in match
    )


def _is_covered(narrow: Matcher, matchers: Sequence[Matcher]) -> bool:
    fields = dict(narrow.globs)
    return any(
        all(_globs_cover(globs, fields.get(field)) for field, globs in wide.globs)
        and all(_implies(narrow.pod_selector, each) for each in wide.pod_selector)
        and all(_implies(narrow.namespace_selector, each) for each in wide.namespace_selector)
        for wide in matchers[:_MOST_COMPARED]
    )


def _globs_cover(wide: Globs, narrow: Globs | None) -> bool:
    def covers(pattern: str) -> bool:
        prefix = literal_prefix(pattern)
        if prefix == pattern:
            return wide.match(pattern)
        return pattern in wide.patterns or any(
            each == f"{literal_prefix(each)}*" and prefix.startswith(each[:-1]) for each in wide.patterns
        )

    return all(map(covers, narrow.patterns if narrow else ("*",)))


def _implies(selector: Sequence[Requirement], wanted: Requirement) -> bool:
    opposite = wanted._replace(operator=_OPPOSITES[wanted.operator])
    return not can_hold_together([opposite, *(each for each in selector if each.key == wanted.key)])


class _Sample(Candidate):
    """Stands for a matcher's pods, so that the index can name the rules that may match them too."""

    def __init__(self, matcher: Matcher) -> None:
        labels, namespace_labels = (
            {each.key: min(each.values, default="") for each in selector if each.operator in ("In", "Exists")}
            for selector in (matcher.pod_selector, matcher.namespace_selector)
        )
        super().__init__({"labels": labels}, {}, namespace_labels.get(NAMESPACE_NAME, ""), namespace_labels)
        self._patterns = {field: globs.patterns[:1] for field, globs in matcher.globs}

    def texts(self, field: str) -> Collection[str]:
        return self._patterns.get(field, (self.namespace,))
