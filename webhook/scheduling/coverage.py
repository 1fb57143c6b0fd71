"""Which objects the API server sends to an entry of the webhook registration."""

from webhook.common.json import EMPTY, Json
from webhook.scheduling.pods import labels_of
from webhook.scheduling.requirements import first_unmet
from webhook.scheduling.selectors import selector_requirements

POD_ENTRY = "pods.pod-usher.io"
# Before 1.22 the first entry leaves out pods that are labelled like Usher's own, and this one takes them.
LOOKALIKE_ENTRY = "lookalike-pods.pod-usher.io"


class Coverage:
    """An empty entry covers everything. `also` is an entry for more objects of the same namespaces."""

    def __init__(self, entry: Json, also: Json | None = None) -> None:
        self._also = Coverage(also) if also else None
        self._namespaces = selector_requirements(entry.get("namespaceSelector") or EMPTY)
        self._objects = selector_requirements(entry.get("objectSelector") or EMPTY)

    def has_namespace(self, namespace: Json) -> bool:
        """By its stored labels: before 1.21 they lack the name, and the API server goes by that."""
        return first_unmet(self._namespaces, labels_of(namespace)) is None

    def has_object(self, obj: Json) -> bool:
        if first_unmet(self._objects, labels_of(obj)) is None:
            return True
        return self._also is not None and self._also.has_object(obj)

    def sample_labels(self) -> dict[str, str]:
        """Labels that make an object covered."""
        present = (wanted for wanted in self._objects if wanted.operator in ("In", "Exists"))
        return {wanted.key: min(wanted.values, default="true") for wanted in present}


def pod_coverage(registration: Json) -> Coverage:
    """Returns which new pods Usher's MutatingWebhookConfiguration covers."""
    entries = {entry["name"]: entry for entry in registration.get("webhooks") or ()}
    return Coverage(entries.get(POD_ENTRY, EMPTY), entries.get(LOOKALIKE_ENTRY))
