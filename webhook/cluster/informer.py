"""A local copy of one collection, kept current by list and watch."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from webhook.cluster.backoff import FailureLog, delay
from webhook.cluster.client import Client, Json, Params
from webhook.cluster.errors import ApiError, ClusterError

log = logging.getLogger(__name__)
T = TypeVar("T")

_LONGEST_LIST_DELAY = 2.0  # bounds the recovery after an outage
_LONGEST_WATCH_DELAY = 30.0  # lists are costly, so do not repeat them fast when only the watch fails
_HEALTHY_WATCH = 1.0
_LONGEST_TURN = 0.005  # reviews share the event loop


def key_of(raw: Json) -> str:
    metadata = raw["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if metadata.get("namespace") else metadata["name"]


class Informer(Generic[T]):
    """`items` holds what `slim` makes of each object; an object slimmed to None counts as absent.

    `on_change(key, old, new)` runs after `items` has changed, for the first list too (before `synced`
    is set). While the API server is away `items` stays as it was, and `error` says why.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        *,
        params: Params | None = None,
        slim: Callable[[Json], T | None] | None = None,
        on_change: Callable[[str, T | None, T | None], None] | None = None,
    ) -> None:
        self.items: dict[str, T] = {}
        self.synced = asyncio.Event()
        self.error: ClusterError | None = None
        self._client, self._path, self._params = client, path, params
        self._slim, self._on_change = slim, on_change
        self._failures = FailureLog(log, "cannot follow a resource", "following a resource again", path=path)
        self._short_watches = 0
        self._turn_began = 0.0

    async def run(self) -> None:
        failed_lists = 0
        while True:
            try:
                version = await self._list()
            except Exception as error:
                failed_lists += 1
                self._failed(error)
                await asyncio.sleep(delay(failed_lists, error, longest=_LONGEST_LIST_DELAY))
                continue
            failed_lists = 0
            self.error = None
            self.synced.set()
            await self._watch_until_it_fails(version)

    async def _watch_until_it_fails(self, version: str) -> None:
        """Any failure leads to a new list: a restarted or restored server may not know our version."""
        failure: Exception | None = None
        while not failure:
            began = time.monotonic()
            try:
                version = await self._watch(version)
                self._failures.succeeded()
            except Exception as error:
                failure = error
                self._failed(error)
            self._short_watches = self._short_watches + 1 if time.monotonic() - began < _HEALTHY_WATCH else 0
            if failure or self._short_watches:
                await asyncio.sleep(delay(self._short_watches, failure, longest=_LONGEST_WATCH_DELAY))

    def _failed(self, error: Exception) -> None:
        if not (isinstance(error, ApiError) and error.status == 410):
            self.error = error if isinstance(error, ClusterError) else ClusterError(repr(error))
            self._failures.failed(error)

    async def _list(self) -> str:
        """Changes nothing until the last page is in, and keeps only slimmed values that differ."""
        gone = set(self.items)
        changed: dict[str, T] = {}
        async for page in self._client.pages(self._path, self._params):
            version: str = page["metadata"]["resourceVersion"]
            for raw in page["items"]:
                key = key_of(raw)
                if (value := self._slimmed(key, raw)) is not None:
                    gone.discard(key)
                    if value != self.items.get(key):
                        changed[key] = value
                await self._take_turns()
            del page
        before = {key: self.items.pop(key) for key in gone} | {key: self.items.get(key) for key in changed}
        self.items.update(changed)
        for key, old in before.items():
            self._notify(key, old, changed.get(key))
            await self._take_turns()
        return version

    async def _watch(self, version: str) -> str:
        async with contextlib.aclosing(self._client.watch(self._path, version, self._params)) as events:
            async for event in events:
                self._failures.succeeded()
                raw = event["object"]
                version = raw["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    key = key_of(raw)
                    self._store(key, None if event["type"] == "DELETED" else self._slimmed(key, raw))
                await self._take_turns()
        return version

    def _store(self, key: str, new: T | None) -> None:
        old = self.items.get(key)
        if new == old:
            return
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        self._notify(key, old, new)

    def _slimmed(self, key: str, raw: Json) -> T | None:
        try:
            return self._slim(raw) if self._slim else cast(T, raw)
        except Exception:  # One odd object must not stop the others from being followed.
            log.exception("cannot read an object", extra={"path": self._path, "key": key})
            return self.items.get(key)

    def _notify(self, key: str, old: T | None, new: T | None) -> None:
        try:
            if self._on_change:
                self._on_change(key, old, new)
        except Exception:
            log.exception("cannot act on a change", extra={"path": self._path, "key": key})

    async def _take_turns(self) -> None:
        if time.monotonic() - self._turn_began > _LONGEST_TURN:
            await asyncio.sleep(0)
            self._turn_began = time.monotonic()
