"""Which objects the API server sends to an entry of the webhook registration."""

from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, labels_of
from webhook.scheduling.requirements import first_unmet
from webhook.scheduling.selectors import selector_requirements


class Coverage:
    """An empty entry covers everything."""

    def __init__(self, entry: Json) -> None:
        self._namespaces = selector_requirements(entry.get("namespaceSelector") or EMPTY)
        self._objects = selector_requirements(entry.get("objectSelector") or EMPTY)

    def has_namespace(self, namespace: Json) -> bool:
        """By its stored labels: before 1.21 they lack the name, and the API server goes by that."""
        return first_unmet(self._namespaces, labels_of(namespace)) is None

    def has_object(self, obj: Json) -> bool:
        return first_unmet(self._objects, labels_of(obj)) is None

    def sample_labels(self) -> dict[str, str]:
        """Labels that make an object covered."""
        wanted = (each for each in self._objects if each.operator in ("In", "Exists"))
        return {each.key: min(each.values, default="true") for each in wanted}
