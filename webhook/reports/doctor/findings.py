"""What a check finds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# Scripts match on these, so none is ever renamed. docs/doctor.md explains each.
Id = Literal[
    "not-registered",
    "registered-twice",
    "registration-incomplete",
    "blocks-itself",
    "deployment-missing",
    "service-missing",
    "no-ready-endpoints",
    "ca-bundle-missing",
    "ca-bundle-mismatch",
    "certificate-missing",
    "certificate-wrong-name",
    "certificate-expired",
    "certificate-expiring",
    "call-fails",
    "call-times-out",
    "policy-invalid",
    "switched-off",
    "team-crd-missing",
    "team-policies-ignored",
    "team-policy-invalid",
    "controller-not-running",
    "exclusion-matches-nothing",
    "exclude-hosts-under-karpenter",
    "virtual-node-missing",
    "virtual-node-label",
    "virtual-node-taint",
    "virtual-node-name",
    "limit-range",
    "init-daemonset-missing",
    "gate-stuck",
    "node-flapping",
    "node-low-memory",
]

_MOST_NAMED = 5


class Finding(NamedTuple):
    id: Id
    message: str
    remedy: str
    command: str | None = None
    objects: Sequence[str] = ()  # all that it concerns, where the message may name only a few


class CannotCheckError(Exception):
    """The message says what stands in the way."""


def some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
