"""The annotation that names the rules which placed a pod."""

from collections.abc import Sequence

from webhook.common.json import EMPTY, Json
from webhook.common.names import RULES_ANNOTATION
from webhook.placement.draft import add

_MAX_ANNOTATION_BYTES = 256 * 1024
_ANNOTATION_PATH = "/metadata/annotations/" + RULES_ANNOTATION.replace("/", "~1")


def annotation_patch(pod: Json, rule_names: Sequence[str]) -> list[Json]:
    """Also corrects a value that was copied from another pod."""
    metadata = pod.get("metadata")
    annotations = (metadata or EMPTY).get("annotations")
    present = annotations.get(RULES_ANNOTATION) if annotations else None
    wanted = ",".join(rule_names)
    if not wanted or not _fits(annotations or EMPTY, wanted):
        return [] if present is None else [{"op": "remove", "path": _ANNOTATION_PATH}]
    if wanted == present:
        return []
    if metadata is None:
        return [add("/metadata", {"annotations": {RULES_ANNOTATION: wanted}})]
    if annotations is None:
        return [add("/metadata/annotations", {RULES_ANNOTATION: wanted})]
    return [add(_ANNOTATION_PATH, wanted)]


def _fits(annotations: Json, value: str) -> bool:
    size = len(RULES_ANNOTATION) + len(value)
    for key, text in annotations.items():
        if key != RULES_ANNOTATION:
            size += len(key) + len((text or "").encode())
    return size <= _MAX_ANNOTATION_BYTES
