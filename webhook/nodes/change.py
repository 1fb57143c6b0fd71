"""A change to a node's labels, records and taints."""

from typing import NamedTuple

from webhook.common.json import Json
from webhook.nodes.records import InitRecord, Stability, written
from webhook.scheduling.nodes import Node


class Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


class Change:
    """Collects only what differs from the node, so a node that is as it should be gets no patch."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.labels: dict[str, str | None] = {}
        self.annotations: dict[str, str | None] = {}
        self.taints = list(node.taints)
        self.events: list[Event] = []  # about this change: recorded once it is made
        self.troubles: list[Event] = []  # about a lasting state: recorded when it begins
        self.due: float | None = None  # when to look at the node again, even if it does not change

    def label(self, key: str, value: str | None) -> bool:
        """Sets the label, or removes it for None. Returns whether that is a change."""
        differs = self.node.labels.get(key) != value
        if differs:
            self.labels[key] = value
        return differs

    def remember(self, key: str, record: InitRecord | Stability) -> None:
        """Stores the record in an annotation, or removes the annotation if the record is empty."""
        # The parsed records are compared, so that keys which a later release has added cause no write.
        text, stored = written(record), self.node.records.get(key)
        if record != record.parse(stored) or (text is None and stored is not None):
            self.annotations[key] = text

    def taint(self, text: str) -> None:
        """Adds `key` or `key=value`. The effect is always NoSchedule, as NoExecute would evict pods."""
        key, _, value = text.partition("=")
        if not any(_holds_pods_back(taint, key) for taint in self.taints):
            self.taints.append({"key": key, **({"value": value} if value else {}), "effect": "NoSchedule"})

    def untaint(self, key: str) -> None:
        """Removes the key's taints, of every effect."""
        self.taints = [taint for taint in self.taints if taint.get("key") != key]

    @property
    def removed_taints(self) -> list[Json]:
        return [taint for taint in self.node.taints if taint not in self.taints]

    def look_again(self, when: float) -> None:
        self.due = when if self.due is None else min(self.due, when)

    def patch(self) -> Json | None:
        """Returns one merge patch, which the API server refuses if the node has changed meanwhile."""
        spec = {"spec": {"taints": self.taints or None}} if self.taints != self.node.taints else {}
        maps = {"labels": self.labels, "annotations": self.annotations}
        metadata = {key: value for key, value in maps.items() if value}
        if not spec and not metadata:
            return None
        return {"metadata": {"resourceVersion": self.node.version, **metadata}, **spec}


def startup_taint_on(node: Node, key: str | None) -> str | None:
    """Returns the taint as `key` or `key=value`, if the node has it as NoSchedule or NoExecute."""
    for taint in node.taints:
        if _holds_pods_back(taint, key):
            return f"{key}={taint['value']}" if taint.get("value") else key
    return None


def _holds_pods_back(taint: Json, key: str | None) -> bool:
    return taint.get("key") == key and taint.get("effect") != "PreferNoSchedule"
