"""The JSON Patch from a pod as it came to its draft. It is written directly: a diff costs ten times more."""

from collections.abc import Sequence

from webhook.placement.draft import Draft, Subject
from webhook.scheduling.names import PREFERRED, REQUIRED, RULES_ANNOTATION, Json
from webhook.scheduling.pods import EMPTY, node_affinity

_MAX_ANNOTATION_BYTES = 256 * 1024
_ANNOTATION_PATH = "/metadata/annotations/" + RULES_ANNOTATION.replace("/", "~1")


def spec_patch(pod: Subject, draft: Draft, prefix: str = "") -> list[Json]:
    original, patch = pod.original, []
    if draft.tolerations is not original.tolerations:
        patch += _list_patch(f"{prefix}/spec/tolerations", original.tolerations, draft.tolerations)
    changed: Json = {}
    if draft.terms is not original.terms:
        terms = [term.raw for term in draft.terms or ()]
        changed[REQUIRED] = {**(node_affinity(pod.spec).get(REQUIRED) or EMPTY), "nodeSelectorTerms": terms}
    if draft.preferred is not original.preferred:
        changed[PREFERRED] = draft.preferred
    if not changed:
        return patch
    # `add` makes no parents, and overwrites one that is there.
    affinity, path = pod.spec.get("affinity"), f"{prefix}/spec/affinity"
    if affinity is None:
        return [*patch, _add(path, {"nodeAffinity": changed})]
    if affinity.get("nodeAffinity") is None:
        return [*patch, _add(f"{path}/nodeAffinity", changed)]
    return patch + [_add(f"{path}/nodeAffinity/{key}", value) for key, value in changed.items()]


def _list_patch(path: str, before: Sequence[Json], after: Sequence[Json]) -> list[Json]:
    if not before:
        return [_add(path, after)]
    patch = [
        {"op": "replace", "path": f"{path}/{index}", "value": after[index]}
        for index, old in enumerate(before)
        if after[index] is not old and after[index] != old
    ]
    return patch + [_add(f"{path}/-", each) for each in after[len(before) :]]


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
        return [_add("/metadata", {"annotations": {RULES_ANNOTATION: wanted}})]
    if annotations is None:
        return [_add("/metadata/annotations", {RULES_ANNOTATION: wanted})]
    return [_add(_ANNOTATION_PATH, wanted)]


def _fits(annotations: Json, value: str) -> bool:
    size = len(RULES_ANNOTATION) + len(value)
    for key, text in annotations.items():
        if key != RULES_ANNOTATION:
            size += len(key) + len((text or "").encode())
    return size <= _MAX_ANNOTATION_BYTES


def _add(path: str, value: object) -> Json:
    return {"op": "add", "path": path, "value": value}
