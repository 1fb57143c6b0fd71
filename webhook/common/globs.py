"""Shell-style patterns: `*`, `?` and `[0-9]`. A `*` also crosses `/`."""

import fnmatch
import re
from collections.abc import Iterable

from webhook.common.budget import CHARACTERS_IN_A_STEP, LOOK_UP, Budget

_WILDCARD = re.compile(r"[*?\[]")


def literal_prefix(pattern: str) -> str:
    return _WILDCARD.split(pattern, maxsplit=1)[0]


class Globs:
    __slots__ = ("_exact", "_expressions", "_prefixes", "_wildcard_length", "patterns")

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        self._exact = frozenset(each for each in self.patterns if literal_prefix(each) == each)
        wild = [each for each in self.patterns if each not in self._exact]
        self._wildcard_length = sum(map(len, wild))
        # Most patterns are `text*`, and need no regular expression.
        self._prefixes = tuple(each[:-1] for each in wild if literal_prefix(each) + "*" == each)
        # fnmatch emits atomic groups, so no pattern backtracks exponentially.
        self._expressions = tuple(
            re.compile(fnmatch.translate(each)) for each in wild if literal_prefix(each) + "*" != each
        )

    def match(self, text: str) -> bool:
        if text in self._exact or text.startswith(self._prefixes):
            return True
        return any(expression.match(text) for expression in self._expressions)

    def match_any(self, texts: Iterable[str], budget: Budget) -> bool:
        for text in texts:
            budget.spend(LOOK_UP + self._wildcard_length * (1 + len(text) // CHARACTERS_IN_A_STEP))
            if self.match(text):
                return True
        return False

    def __str__(self) -> str:
        shown = [*self.patterns[:5], "..."] if len(self.patterns) > 5 else self.patterns
        return f"[{', '.join(shown)}]"
