"""The little that Usher keeps of a node, and a change to it."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from webhook.nodes.records import INIT_ANNOTATION_PREFIX, InitRecord, Stability, is_record, written
from webhook.policy.compiled import Policy
from webhook.scheduling.names import INIT_LABEL_PREFIX, Json
from webhook.scheduling.pods import EMPTY


def ready_since(obj: Json) -> str | None:
    """The lastTransitionTime of a node or pod that is Ready."""
    for condition in (obj.get("status") or EMPTY).get("conditions") or ():
        if condition.get("type") == "Ready" and condition.get("status") == "True":
            return condition.get("lastTransitionTime") or ""
    return None


class Node(NamedTuple):
    name: str
    version: str
    labels: Mapping[str, str]
    records: Mapping[str, str]  # Usher's annotations
    taints: Sequence[Json]
    boot: str
    ready_since: str | None

    @classmethod
    def parse(cls, raw: Json) -> "Node":
        metadata = raw["metadata"]
        labels, annotations = metadata.get("labels") or EMPTY, metadata.get("annotations") or EMPTY
        return cls(
            metadata["name"],
            metadata.get("resourceVersion") or "",
            {sys.intern(key): sys.intern(value) for key, value in labels.items()},  # Nodes share most.
            {key: value for key, value in annotations.items() if is_record(key)},
            (raw.get("spec") or EMPTY).get("taints") or [],
            ((raw.get("status") or EMPTY).get("nodeInfo") or EMPTY).get("bootID") or "",
            ready_since(raw),
        )

    def is_virtual(self, policy: Policy) -> bool:
        return any(
            self.name in each.node_names or each.here.admits(self.name, self.labels)
            for each in policy.virtual_nodes.values()
        )

    def init_record(self, init: str) -> InitRecord:
        return InitRecord.parse(self.records.get(INIT_ANNOTATION_PREFIX + init))

    def marked_inits(self) -> set[str]:
        """The inits that have left a label or a record here."""
        places = ((INIT_LABEL_PREFIX, self.labels), (INIT_ANNOTATION_PREFIX, self.records))
        return {key.removeprefix(prefix) for prefix, keys in places for key in keys if key.startswith(prefix)}

    def startup_taint(self, key: str | None) -> str | None:
        """As `key` or `key=value`, if the node has it."""
        for taint in self.taints:
            if _is_startup_taint(taint, key):
                return f"{key}={taint['value']}" if taint.get("value") else key
        return None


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
        self.due: float | None = None  # when time alone will call for another look

    def label(self, key: str, value: str | None) -> bool:
        """Whether that is a change. None removes the label."""
        if differs := self.node.labels.get(key) != value:
            self.labels[key] = value
        return differs

    def remember(self, key: str, record: InitRecord | Stability) -> None:
        # Compared by meaning, so that keys of a later release cause no write.
        text, stored = written(record), self.node.records.get(key)
        if record != record.parse(stored) or (text is None and stored is not None):
            self.annotations[key] = text

    def taint(self, text: str) -> None:
        key, _, value = text.partition("=")
        if not any(_is_startup_taint(each, key) for each in self.taints):
            self.taints.append({"key": key, **({"value": value} if value else {}), "effect": "NoSchedule"})

    def untaint(self, key: str) -> None:
        self.taints = [each for each in self.taints if not _is_startup_taint(each, key)]

    def look_again(self, when: float) -> None:
        self.due = when if self.due is None else min(self.due, when)

    def patch(self) -> Json | None:
        """One merge patch, which the API server refuses if the node has changed since it was read."""
        spec = {"spec": {"taints": self.taints or None}} if self.taints != self.node.taints else {}
        maps = {"labels": self.labels, "annotations": self.annotations}
        metadata = {key: value for key, value in maps.items() if value}
        if not spec and not metadata:
            return None
        return {"metadata": {"resourceVersion": self.node.version, **metadata}, **spec}


def _is_startup_taint(taint: Json, key: str | None) -> bool:
    return taint.get("key") == key and taint.get("effect") == "NoSchedule"
