"""What Usher remembers on a node: annotations that each hold one JSON object.

The format is permanent. A release may add a key but never changes what one means, and a reader passes
over a key that it does not know or a value of the wrong type. Times are Unix seconds by the
controller's clock, since a node's own may be wrong.
"""

from typing import NamedTuple, TypeVar

import orjson

from webhook.common.json import Json
from webhook.common.names import INIT_ANNOTATION_PREFIX, INIT_LABEL_PREFIX
from webhook.scheduling.names import is_label_key, is_label_value
from webhook.scheduling.nodes import Node

T = TypeVar("T")


class InitRecord(NamedTuple):
    boot: str | None = None  # the boot ID under which the init's pod was last seen Ready
    ready: tuple[str, ...] = ()  # its Ready transitions then, as `<pod uid>@<lastTransitionTime>`
    taint: str | None = None  # the startup taint that the node came with, as `key` or `key=value`
    waiting: int | None = None  # since when the gate has been shut

    @classmethod
    def parse(cls, text: str | None) -> "InitRecord":
        raw = _object(text)
        taint = _one(raw, "taint", str)
        key, _, value = (taint or "").partition("=")
        if not (is_label_key(key) and is_label_value(value)):
            taint = None
        return cls(_one(raw, "boot", str), _many(raw, "ready", str), taint, _one(raw, "waiting", int))

    @property
    def taint_key(self) -> str | None:
        return self.taint.partition("=")[0] if self.taint else None


class Stability(NamedTuple):
    ready: str | None = None  # the Ready condition's lastTransitionTime, while the node is Ready
    since: int | None = None  # when that was first seen
    flaps: tuple[int, ...] = ()  # when the node stopped being Ready
    unstable: bool = False  # true even where maxShare or the mode keeps the label off

    @classmethod
    def parse(cls, text: str | None) -> "Stability":
        raw = _object(text)
        unstable = bool(_one(raw, "unstable", bool))
        return cls(_one(raw, "ready", str), _one(raw, "since", int), _many(raw, "flaps", int), unstable)


def init_record(node: Node, init: str) -> InitRecord:
    return InitRecord.parse(node.records.get(INIT_ANNOTATION_PREFIX + init))


def marked_inits(node: Node) -> set[str]:
    """Returns the inits that have left a label or a record on the node."""
    places = ((INIT_LABEL_PREFIX, node.labels), (INIT_ANNOTATION_PREFIX, node.records))
    return {key.removeprefix(prefix) for prefix, keys in places for key in keys if key.startswith(prefix)}


def written(record: InitRecord | Stability) -> str | None:
    """Returns the annotation's text, or None if every field has its default."""
    defaults = record._field_defaults
    fields = {key: value for key, value in record._asdict().items() if value != defaults[key]}
    return orjson.dumps(fields).decode() if fields else None


def _object(text: str | None) -> Json:
    try:
        value = orjson.loads(text or "{}")
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _one(raw: Json, key: str, kind: type[T]) -> T | None:
    value = raw.get(key)
    return value if type(value) is kind else None


def _many(raw: Json, key: str, kind: type[T]) -> tuple[T, ...]:
    return tuple(item for item in _one(raw, key, list) or () if type(item) is kind)
