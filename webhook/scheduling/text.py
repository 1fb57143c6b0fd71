"""Users' text inside Usher's own sentences."""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """Control characters as escapes. Terminals obey them, and the API server drops such a warning."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def quoted(value: object) -> str:
    return f'"{printable(shortened(str(value), 80))}"'


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """The nearest choice as a question, or else the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(str(wrong)[:80].lower(), list(by_lower)[:200], n=1):
        return f"did you mean {quoted(by_lower[near[0]])}?"
    if not by_lower:
        return "none is defined"
    return "use one of " + printable(shortened(", ".join(by_lower.values()), 300))
