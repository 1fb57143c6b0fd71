"""Which objects the API server sends to an entry of the webhook registration."""

from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, labels_of
from webhook.scheduling.requirements import Requirement, first_unmet


class Coverage:
    """An empty entry covers everything."""

    def __init__(self, entry: Json) -> None:
        self._namespaces = _requirements(entry.get("namespaceSelector") or EMPTY)
        self._objects = _requirements(entry.get("objectSelector") or EMPTY)

    def has_namespace(self, namespace: Json) -> bool:
        """By its stored labels: before 1.21 they lack the name, and the API server goes by that."""
        return first_unmet(self._namespaces, labels_of(namespace)) is None

    def has_object(self, obj: Json) -> bool:
        return first_unmet(self._objects, labels_of(obj)) is None

    def sample_labels(self) -> dict[str, str]:
        """Labels that make an object covered."""
        wanted = (each for each in self._objects if each.operator in ("In", "Exists"))
        return {each.key: min(each.values, default="true") for each in wanted}


def _requirements(selector: Json) -> list[Requirement]:
    equal = (Requirement.equal(*each) for each in (selector.get("matchLabels") or EMPTY).items())
    return [*equal, *map(Requirement.parse, selector.get("matchExpressions") or ())]
