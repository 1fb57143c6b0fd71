"""Follows the policy's ConfigMap, and keeps the last good policy in a second one for replicas that start."""

import asyncio
import logging
from functools import partial
from typing import NamedTuple

from webhook.cluster.backoff import FailureLog, wait
from webhook.cluster.client import Client, named
from webhook.cluster.errors import ApiError, ClusterError
from webhook.cluster.informer import Informer
from webhook.policy.load import LAST_GOOD_SUFFIX, load_policy, mode_override, policy_data
from webhook.policy.mistakes import InvalidError
from webhook.runtime.live import LivePolicy
from webhook.scheduling.names import POLICY_KEY, Json

log = logging.getLogger(__name__)

_RETRY = 1.0
_CHECK_COPY = 60.0


class _Content(NamedTuple):
    data: bytes | None
    mode: str | None
    mode_problem: str | None = None


class PolicyConfigMap:
    def __init__(self, client: Client, namespace: str, name: str, live: LivePolicy, stores: bool) -> None:
        self._client, self._live, self._stores = client, live, stores
        self._name, self._source = name, f"configmap/{name}"
        self._path = f"/api/v1/namespaces/{namespace}/configmaps"
        self._informer = Informer(
            client,
            self._path,
            params=named(name),
            slim=self._slim,
            on_change=self._changed,
            settle=self._settle,
        )
        self._content: _Content | None = None
        self._has_changed = asyncio.Event()
        self._is_loaded = asyncio.Event()
        self._should_store = asyncio.Event()
        self._good_data: bytes | None = None
        self._failures = FailureLog(log, "cannot reach the copy of the last good policy", "reached it again")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._informer.run())
            await self._informer.synced.wait()
            group.create_task(self._keep_loading())
            if self._stores:
                group.create_task(self._keep_storing())

    def _slim(self, configmap: Json) -> _Content:
        try:
            return _Content(policy_data(configmap), mode_override(configmap, self._source))
        except InvalidError as error:
            return _Content(policy_data(configmap), None, str(error))

    def _changed(self, _key: str, _old: _Content | None, new: _Content | None) -> None:
        self._content = new
        if new and not new.mode_problem:  # The off switch waits for nothing, not even a compilation.
            self._live.override_mode(new.mode)
        self._is_loaded.clear()
        self._has_changed.set()

    async def _settle(self) -> None:
        await self._is_loaded.wait()

    async def _keep_loading(self) -> None:
        while True:
            self._has_changed.clear()
            self._live.report(await self._load(self._content))
            while self._live.good is None and not self._has_changed.is_set():
                await self._load_copy()
                await wait(self._has_changed, _RETRY)
            if not self._has_changed.is_set():
                self._is_loaded.set()
            await self._has_changed.wait()

    async def _load(self, content: _Content | None) -> str | None:
        if content is None:
            return f"{self._source} does not exist"
        if content.data is None or content.data != self._good_data:
            if problem := await self._live.load(partial(load_policy, content.data, self._source)):
                return problem
            self._good_data = content.data
        self._should_store.set()
        return content.mode_problem

    async def _load_copy(self) -> None:
        name = self._name + LAST_GOOD_SUFFIX
        try:
            data = policy_data(await self._client.find(f"{self._path}/{name}") or {})
        except ClusterError as error:
            self._failures.failed(error)
            return
        if not data:
            return
        if problem := await self._live.load(partial(load_policy, data, f"configmap/{name}")):
            self._failures.failed(ClusterError(problem))
        else:
            log.warning("serving the last good policy", extra={"configmap": name})

    async def _keep_storing(self) -> None:
        while True:
            self._should_store.clear()
            try:
                await self._store()
                self._failures.succeeded()
                await wait(self._should_store, _CHECK_COPY)
            except ClusterError as error:
                if not (isinstance(error, ApiError) and error.status == 409):  # another replica was first
                    self._failures.failed(error)
                await asyncio.sleep(_RETRY)

    async def _store(self) -> None:
        name = self._name + LAST_GOOD_SUFFIX
        copy = await self._client.find(f"{self._path}/{name}")
        good = self._live.good
        if good is None or (copy and policy_data(copy) == good.text.encode()):
            return
        # A text that this replica cannot read may be good to a newer one, whose copy must then stay.
        is_current = self._content is not None and self._content.data == self._good_data
        if copy and policy_data(copy) and not is_current:
            return
        data = {POLICY_KEY: good.text}
        if copy:
            await self._client.replace(f"{self._path}/{name}", copy | {"data": data, "binaryData": None})
        else:
            metadata = {"name": name, "labels": {"app.kubernetes.io/name": "pod-usher"}}
            body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
            await self._client.create(self._path, body)
