"""How a rule's values can stand for the pod's namespace, or for one of that namespace's labels."""

from collections.abc import Iterable

from webhook.scheduling.names import is_label_key
from webhook.scheduling.terms import Term

NAMESPACE_VARIABLE = "$(namespace)"
_LABEL_VARIABLE = "$(namespace.labels."


def label_key_in(text: str) -> str | None:
    """The KEY of `$(namespace.labels.KEY)`. None for any other text."""
    if not (text.startswith(_LABEL_VARIABLE) and text.endswith(")")):
        return None
    key = text[len(_LABEL_VARIABLE) : -1]
    return key if is_label_key(key) else None


def is_variable(text: str) -> bool:
    return text[:1] == "$" and (text == NAMESPACE_VARIABLE or label_key_in(text) is not None)


def variables_in(terms: Iterable[Term]) -> set[str]:
    """No valid label value begins with `$`."""
    requirements = (requirement for term in terms for requirement in term.requirements)
    return {value for requirement in requirements for value in requirement.values if value[:1] == "$"}
