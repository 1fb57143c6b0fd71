"""What came of patching pods, so that one that cannot be patched holds up no other."""

import time
from dataclasses import dataclass

_TRIES = 5  # before a pod that keeps failing for passing reasons is set aside
_AFTER_FAILURES, _AFTER_REFUSAL = 5.0, 60.0
_FORGET_AFTER = 600.0
_MOST_OWNERS = 1000


@dataclass(slots=True)
class _Attempt:
    when: float
    is_sent: bool = False  # whether a patch went out, and its landing is not counted yet
    failures: int = 0
    aside_until: float = 0.0  # 0 if it was never set aside
    why: str = ""


class Attempts:
    """Pods are known by their uid."""

    def __init__(self) -> None:
        self._pods: dict[str, _Attempt] = {}
        self._behind_until: dict[str, float] = {}  # by namespace
        self._owners: dict[int, None] = {}  # oldest first

    def begin(self, uid: str) -> None:
        attempt = self._pods.setdefault(uid, _Attempt(0.0))
        attempt.when, attempt.is_sent = time.time(), True

    def landed(self, uid: str) -> bool:
        """Forgets the pod. Returns whether we had tried to patch it, and so whether this is our doing."""
        attempt = self._pods.pop(uid, None)
        return attempt is not None and attempt.is_sent

    def failed(self, namespace: str, uid: str, why: str, is_refusal: bool) -> None:
        now = time.time()
        attempt = self._pods.setdefault(uid, _Attempt(now))
        attempt.failures += 1
        if is_refusal or attempt.failures >= _TRIES:
            if not attempt.aside_until:  # Its neighbours are likely to fail too, and may be thousands.
                self._behind_until[namespace] = now + _AFTER_REFUSAL
            attempt.aside_until = now + (_AFTER_REFUSAL if is_refusal else _AFTER_FAILURES)
            attempt.why = why

    def why_aside(self, uid: str) -> str | None:
        """Returns why the pod is left alone for the moment, if it is."""
        attempt = self._pods.get(uid)
        return attempt.why if attempt and attempt.aside_until > time.time() else None

    def rank(self, namespace: str, uid: str) -> tuple[bool, bool]:
        """Returns what sorts a pod that was set aside, and for a while its namespace, behind the others."""
        attempt = self._pods.get(uid)
        return bool(attempt and attempt.aside_until), namespace in self._behind_until

    def expire(self) -> float | None:
        """Forgets what is old. Returns when the next pod that is set aside may be tried again."""
        now = time.time()
        self._pods = {uid: tried for uid, tried in self._pods.items() if tried.when > now - _FORGET_AFTER}
        self._behind_until = {name: until for name, until in self._behind_until.items() if until > now}
        return min(
            (tried.aside_until for tried in self._pods.values() if tried.aside_until > now), default=None
        )

    def disowned(self, owner: int) -> None:
        """Notes an owner that let go of a labelled pod: its selector may rule the label out."""
        self._owners[owner] = None
        if len(self._owners) > _MOST_OWNERS:
            del self._owners[next(iter(self._owners))]

    def may_label(self, owner: int | None) -> bool:
        return owner not in self._owners
