"""AdmissionReview v1 and v1beta1, which differ only in their name."""

import binascii
from typing import Any

import orjson

from webhook.placement.decision import Decision
from webhook.policy import teams
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, display_name
from webhook.scheduling.shape import OTHER, SHAPES, wrong_type
from webhook.scheduling.text import shortened

_VERSIONS = ("admission.k8s.io/v1", "admission.k8s.io/v1beta1")
_GROUPS = ("", "apps", "batch", "extensions", teams.GROUP)
_ENVELOPE = {
    "request": {"uid": str, "kind": {"group": str, "kind": str}, "namespace": str, "operation": str},
}
_MOST_WARNINGS = 40  # The API server passes on 4,096 characters in all.


class MalformedError(Exception):
    """The message names the fault, and quotes nothing of the body."""


class Review:
    """`kind` is empty for whatever Usher has no say in."""

    __slots__ = ("kind", "namespace", "object", "old", "operation", "uid", "user", "version")

    def __init__(self, body: bytes | bytearray) -> None:
        try:
            review = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise MalformedError(f"the body is not JSON: {error.msg} at byte {error.pos}") from None
        if not isinstance(review, dict) or review.get("apiVersion") not in _VERSIONS:
            raise MalformedError(f"the body is not an AdmissionReview of {' or '.join(_VERSIONS)}")
        self.version: str = review["apiVersion"]
        try:
            self._read(review["request"])
        except (AttributeError, KeyError, TypeError):
            problem = wrong_type(review, _ENVELOPE) or "request needs uid, kind, operation and object"
            raise MalformedError(problem) from None

    def _read(self, request: Json) -> None:
        self.uid: str = request["uid"]
        self.operation: str = request["operation"]
        self.kind: str = request["kind"]["kind"]
        self.namespace: str = request.get("namespace") or "default"  # The object may not have one yet.
        self.object: Any = request.get("object")
        self.old: Any = request.get("oldObject") if self.operation == "UPDATE" else None
        user = request.get("userInfo")
        self.user: Json | None = user if type(user) is dict else None
        if not (type(self.uid) is type(self.operation) is type(self.kind) is type(self.namespace) is str):
            raise TypeError
        # Of the subresources only `resize` changes a spec.
        is_write = self.operation in ("CREATE", "UPDATE") and request.get("subResource") in (
            None,
            "",
            "resize",
        )
        if not is_write or (request["kind"].get("group") or "") not in _GROUPS:
            self.kind = ""
        elif type(self.object) is not dict:
            raise TypeError

    def wrong_field(self) -> str | None:
        """Slow, so asked only after the engine has failed."""
        shape = SHAPES.get(self.kind, OTHER)
        for name, obj in (("object", self.object), ("oldObject", self.old)):
            if self.kind == "Pod" and isinstance(obj, dict) and obj.get("spec") is None:
                return f"request.{name} has no spec"
        return wrong_type(self.object, shape, "request.object") or (
            None if self.old is None else wrong_type(self.old, shape, "request.oldObject")
        )

    def facts(self) -> Json:
        """For the log."""
        metadata = self.object.get("metadata") if self.kind else None
        name = display_name(metadata if isinstance(metadata, dict) else EMPTY)
        return {
            "uid": shortened(self.uid, 64),
            "kind": shortened(self.kind, 64),
            "namespace": shortened(self.namespace, 64),
            "name": shortened(name, 256),
        }

    def answer(self, decision: Decision) -> bytes:
        response: Json = {"uid": self.uid, "allowed": decision.denial is None}
        if decision.denial is not None:
            response["status"] = {"code": 403, "reason": "Forbidden", "message": decision.denial}
        elif decision.patch:
            response["patchType"] = "JSONPatch"
            response["patch"] = binascii.b2a_base64(orjson.dumps(decision.patch), newline=False).decode()
        if decision.warnings:
            response["warnings"] = [each.text for each in decision.warnings[:_MOST_WARNINGS]]
        return orjson.dumps({"apiVersion": self.version, "kind": "AdmissionReview", "response": response})
