"""Lets pods that have waited for a real node tolerate a virtual one."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator
from itertools import islice

from webhook.cluster.errors import ApiError
from webhook.cluster.informer import key_of
from webhook.controllers.leader import Leader
from webhook.controllers.overflow_cache import PODS, Cache, Holder, Waiting
from webhook.placement import overflow
from webhook.placement.overflow import OVERFLOW_LABEL, Verdict
from webhook.policy.compiled import Policy, VirtualNode
from webhook.scheduling.names import Json
from webhook.scheduling.pods import UNFINISHED_PODS

log = logging.getLogger(__name__)

_PAUSE = 0.2  # A turn looks at every waiting pod, so changes that come together share one.
_BATCH = 100
_REFUSALS = (400, 403, 422, 500)  # 500 is also what a failing webhook of one namespace gives
_AFTER_REFUSAL = 60.0


class Overflow:
    """Its queue holds the names of virtual nodes, so the places of each are given out in one turn."""

    def __init__(self, leader: Leader) -> None:
        self._leader, self._client, self._runtime = leader, leader.client, leader.runtime
        metrics, label = leader.runtime.metrics, "virtual_node"
        self._overflows = metrics.counter("overflows", "Pods that were let overflow.", label)
        self._pods = metrics.gauge("overflow_pods", "Pods that count towards maxOverflowPods.", label)
        self._waiting = metrics.gauge("overflow_waiting_pods", "Pods that are due and lack a place.", label)
        self._cache: Cache | None = None
        self._told: dict[str, set[tuple[str, str]]] = {}  # by virtual node: each pod's uid and its Event
        self._refused: dict[str, tuple[float, str]] = {}  # by pod: until when it is left alone, and why
        self._policy_changed = asyncio.Event()
        self._runtime.live.listeners.append(self._policy_changed.set)
        self._runtime.namespaces.listeners.append(self._namespace_changed)
        if self._runtime.teams:
            self._runtime.teams.listeners.append(self._namespace_changed)

    async def run(self) -> None:
        while True:
            self._policy_changed.clear()
            policy = self._runtime.live.policy
            if policy and overflow.overflow_nodes(policy):
                await self._follow(policy)
                await asyncio.sleep(0)  # The event loop holds the cancelled tasks for one more turn.
                gc.collect()  # The old cache is held in cycles, and a full collection is rare.
            else:  # Then no pod is watched.
                await self._policy_changed.wait()

    async def _follow(self, policy: Policy) -> None:
        self._queue = self._leader.queue("overflow", self._reconcile)
        self._cache = Cache(self._client, policy, self._runtime.namespaces, self._wake, self._overflowed)
        for name in self._cache.targets:
            self._overflows.labels(name)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._cache.run()), group.create_task(self._queue.run())]
                await self._policy_changed.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._cache = None
            for state in (self._pods, self._waiting, self._told, self._refused):
                state.clear()

    def _namespace_changed(self, name: str) -> None:
        if self._cache:
            self._cache.namespace_changed(name)

    def _wake(self) -> None:
        for name in self._cache.targets if self._cache and self._cache.synced else ():
            self._queue.add_after(name, _PAUSE)

    def _overflowed(self, key: str, pod: Holder) -> None:
        self._overflows.labels(pod.virtual_node).inc()
        log.info("a pod overflowed", extra={"pod": key, "virtual_node": pod.virtual_node})
        message = f'no real node had room, so it now tolerates the virtual node "{pod.virtual_node}"'
        self._leader.events.record(_reference(key, pod.uid), "Overflowed", message, once=True)

    async def _reconcile(self, name: str) -> None:
        cache, now = self._cache, time.time()
        assert cache is not None
        virtual = cache.targets[name]
        self._refused = {key: each for key, each in self._refused.items() if each[0] > now}
        due = [*self._due(cache, virtual, now)]
        ages = {key: pod.created for key, pod, verdict in due if self._may_go(key, verdict, virtual)}
        taken, cap = cache.places_taken(virtual, cache.holders.values()), virtual.max_overflow_pods
        is_full = cap is not None and taken >= cap
        self._pods.labels(name).set(taken)
        self._waiting.labels(name).set(len(ages))
        self._tell(virtual, due, is_full)
        if cap is None:
            for key in overflow.plan(_BATCH, ages, ()).claim:
                await self._advance(cache, virtual, await self._client.find(_path(key)), is_grant=True)
        elif (ages and not is_full) or any(_is_claim(each, virtual) for each in cache.holders.values()):
            await self._fill(cache, virtual, cap, ages)

    def _due(self, cache: Cache, virtual: VirtualNode, now: float) -> Iterator[tuple[str, Waiting, Verdict]]:
        """Also asks for a turn when the next wait ends."""
        later = [until for until, _ in self._refused.values()]
        for key, pod in cache.waiting.items():
            holder = cache.holders.get(key)  # This watch may be ahead of the other.
            if holder and holder.has_overflowed:
                continue
            if (verdict := pod.verdict) and verdict.route.node is virtual:
                if verdict.due <= now:
                    yield key, pod, verdict
                else:
                    later.append(verdict.due)
        if later:
            self._queue.add_after(virtual.name, min(later) - now)

    def _may_go(self, key: str, verdict: Verdict | None, virtual: VirtualNode) -> bool:
        if verdict is None or verdict.obstacle or verdict.is_audit or key in self._refused:
            return False
        return verdict.route.node is virtual and verdict.due <= time.time()

    async def _fill(self, cache: Cache, virtual: VirtualNode, cap: int, ages: dict[str, str]) -> None:
        """The cache may be behind, so places are counted in a list that the API server makes now."""
        holders, claims = [], {}
        selectors = {"labelSelector": f"{OVERFLOW_LABEL}={virtual.name}", **UNFINISHED_PODS}
        async for page in self._client.pages(PODS, selectors):
            for pod in page["items"]:
                key = key_of(pod)
                ages.pop(key, None)
                holders.append(holder := cache.holder(pod))
                if _is_claim(holder, virtual):
                    claims[key] = pod
                    if self._may_go(key, cache.judge(pod), virtual):
                        ages[key] = pod["metadata"]["creationTimestamp"]
        plan = overflow.plan(min(cap - cache.places_taken(virtual, holders), _BATCH), ages, claims)
        for key in plan.release:
            await self._client.patch(_path(key), overflow.label_patch(claims[key], None))
        for key in plan.grant:
            await self._advance(cache, virtual, claims[key], is_grant=True)
        for key in plan.claim:
            await self._advance(cache, virtual, await self._client.find(_path(key)), is_grant=False)

    async def _advance(self, cache: Cache, virtual: VirtualNode, pod: Json | None, is_grant: bool) -> None:
        """If the pod has gone or changed, the watch will bring that, and with it another turn."""
        if pod is None or not self._may_go(key := key_of(pod), cache.judge(pod), virtual):
            return
        patch = overflow.grant_patch(pod, virtual) if is_grant else overflow.label_patch(pod, virtual.name)
        try:
            await self._client.patch(_path(key), patch)
        except ApiError as error:
            if error.status in _REFUSALS:  # It must not hold up the younger pods.
                log.warning("cannot let a pod overflow", extra={"pod": key, "error": str(error)})
                self._refused[key] = (time.time() + _AFTER_REFUSAL, f"the change is refused: {error}")
            elif error.status not in (404, 409):
                raise
        self._wake()

    def _tell(self, virtual: VirtualNode, due: list[tuple[str, Waiting, Verdict]], is_full: bool) -> None:
        full = f'the virtual node "{virtual.name}" has its maxOverflowPods of {virtual.max_overflow_pods}'
        would = f'audit: it would overflow to the virtual node "{virtual.name}"'
        told, news = set(), []
        for key, pod, verdict in due:
            refusal = self._refused[key][1] if key in self._refused else None
            if why := verdict.obstacle or (would if verdict.is_audit else refusal or (is_full and full)):
                if (pod.uid, why) in self._told.get(virtual.name, ()):
                    told.add((pod.uid, why))
                else:
                    news.append((key, pod.uid, why))
        events = self._leader.events
        for key, uid, why in islice(news, max(_BATCH - events.backlog, 0)):
            reason = "WouldOverflow" if why is would else "CannotOverflow"
            events.record(_reference(key, uid), reason, why, warning=why is not would, once=True)
            told.add((uid, why))
        self._told[virtual.name] = told
        if news:  # Thousands at once would be dropped, so the rest follow.
            self._queue.add_after(virtual.name, 1)


def _is_claim(pod: Holder, virtual: VirtualNode) -> bool:
    return pod.virtual_node == virtual.name and not pod.has_overflowed


def _path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def _reference(key: str, uid: str) -> Json:
    namespace, _, name = key.partition("/")
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}
