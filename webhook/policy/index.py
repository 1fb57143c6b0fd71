"""Finds the rules that could match a pod, so that the others cost nothing."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from webhook.common.globs import literal_prefix
from webhook.policy.match_fields import NAMESPACE_SELECTOR, POD_SELECTOR, texts_of
from webhook.policy.matchers import Matcher
from webhook.scheduling.names import NAMESPACE_NAME
from webhook.scheduling.requirements import Labels, Requirement
from webhook.scheduling.subject import Subject

# A matcher's field, and what a pod must have in it: a text, the (prefix,) of one, or a label's
# key or (key, value).
_Anchor = tuple[str, str | tuple[str, ...]]
_Texts = Callable[[Subject, str], Collection[str]]
_SELECTORS = (POD_SELECTOR, NAMESPACE_SELECTOR)
_MOST_ANCHORS = 1024  # a longer list is a set lookup in its matcher anyway, and aliases could repeat it


class Index:
    """Each matcher is filed under one of its conditions: the one that the fewest others share."""

    def __init__(self, rules: Iterable[tuple[int, Sequence[Matcher]]]) -> None:
        positions: dict[int, tuple[Sequence[Matcher], list[int]]] = {}
        for position, matchers in rules:  # Rules that share `match` through an alias are filed together.
            positions.setdefault(id(matchers), (matchers, []))[1].append(position)
        filed = [(matcher, shared) for matchers, shared in positions.values() for matcher in matchers]
        uses = Counter(anchor for matcher, _ in filed for option in _options(matcher) for anchor in option)

        def sharing(option: list[_Anchor]) -> int:
            return max((uses[anchor] for anchor in option), default=0)

        self._always: set[int] = set()
        self._tables: dict[str, dict[object, list[int]]] = {}
        self._prefix_lengths: dict[str, set[int]] = {}
        self._by_namespace_label: set[int] = set()
        for matcher, shared in filed:
            best = min(_options(matcher), key=sharing, default=None)
            if best is None:
                self._always.update(shared)
            for field, key in best or ():
                self._tables.setdefault(field, {}).setdefault(key, []).extend(shared)
                if field == NAMESPACE_SELECTOR:
                    self._by_namespace_label.update(shared)
                elif field not in _SELECTORS and isinstance(key, tuple):
                    self._prefix_lengths.setdefault(field, set()).add(len(key[0]))

    def positions(self, pod: Subject, texts: _Texts = texts_of) -> list[int]:
        """Those of the rules that could match the pod, in order."""
        found = set(self._always)
        for field, table in self._tables.items():
            if field == POD_SELECTOR:
                _look_up_labels(table, pod.labels, found)
            elif field != NAMESPACE_SELECTOR:
                for text in texts(pod, field):
                    found.update(table.get(text, ()))
                    for length in self._prefix_lengths.get(field, ()):
                        found.update(table.get((text[:length],), ()))
            elif pod.namespace_labels is None:
                found |= self._by_namespace_label
            else:
                _look_up_labels(table, pod.namespace_labels, found)
        return sorted(found)


def _look_up_labels(table: dict[object, list[int]], labels: Labels, found: set[int]) -> None:
    for label in labels.items():
        if label in table:
            found.update(table[label])
        if label[0] in table:
            found.update(table[label[0]])


def _options(matcher: Matcher) -> Iterator[list[_Anchor]]:
    """Lists of anchors. A pod that matches has at least one anchor of every list."""
    for field, selector in zip(_SELECTORS, (matcher.pod_selector, matcher.namespace_selector), strict=True):
        yield from filter(None, (_label_anchors(field, requirement) for requirement in selector))
    for field, globs in matcher.globs:
        if len(globs.patterns) <= _MOST_ANCHORS:
            prefixes = {pattern: literal_prefix(pattern) for pattern in globs.patterns}
            if all(prefixes.values()):
                yield [(field, each if each == prefix else (prefix,)) for each, prefix in prefixes.items()]


def _label_anchors(field: str, requirement: Requirement) -> list[_Anchor]:
    is_name = field == NAMESPACE_SELECTOR and requirement.key == NAMESPACE_NAME
    if requirement.operator == "In" and len(requirement.values) <= _MOST_ANCHORS:
        return [
            ("namespaces", each) if is_name else (field, (requirement.key, each))
            for each in requirement.values
        ]
    return [(field, requirement.key)] if requirement.operator in ("In", "Exists") and not is_name else []
