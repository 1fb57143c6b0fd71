"""What the overflow controller remembers of pods and nodes. A pod is judged as it comes, and not kept."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from webhook.cluster.client import Client
from webhook.cluster.informer import Informer
from webhook.placement import overflow
from webhook.placement.decision import NamespaceUnknownError
from webhook.placement.overflow import OVERFLOW_LABEL, LiveNode, Verdict
from webhook.policy.compiled import Policy, VirtualNode
from webhook.runtime.namespaces import Namespaces
from webhook.scheduling.names import Json
from webhook.scheduling.pods import UNFINISHED_PODS

PODS = "/api/v1/pods"
_BETWEEN_LISTS = 1.0


class Waiting(NamedTuple):
    """An unschedulable pod."""

    uid: str
    created: str
    verdict: Verdict | None


class Holder(NamedTuple):
    """An unfinished pod with the label."""

    uid: str
    virtual_node: str
    node_name: str
    has_overflowed: bool


class Cache:
    """For one policy. `on_overflow` hears of each pod that overflows after the first list."""

    def __init__(
        self,
        client: Client,
        policy: Policy,
        namespaces: Namespaces,
        on_change: Callable[[], None],
        on_overflow: Callable[[str, Holder], None],
    ) -> None:
        self.policy, self.targets = policy, overflow.overflow_nodes(policy)
        self._namespaces, self._on_change, self._on_overflow = namespaces, on_change, on_overflow
        self._virtual: dict[str, LiveNode] = {}
        self._is_outdated = False
        self._changed_namespaces: set[str] = set()
        self._nodes = Informer(client, "/api/v1/nodes", slim=self._node, on_change=self._node_changed)
        labelled = {"labelSelector": OVERFLOW_LABEL, **UNFINISHED_PODS}
        self._holders = Informer(
            client, PODS, params=labelled, slim=self.holder, on_change=self._holder_changed
        )
        unbound = {"fieldSelector": "spec.nodeName=,status.phase=Pending"}
        self._waiting = Informer(
            client, PODS, params=unbound, slim=self._waiting_pod, on_change=lambda *_: on_change()
        )
        self.holders, self.waiting = self._holders.items, self._waiting.items
        self.synced = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in (self._nodes, self._holders):
                group.create_task(informer.run())
                await informer.synced.wait()
            while True:  # Listing again is how verdicts follow the nodes and namespaces that they rest on.
                self._is_outdated = False
                self._waiting.synced.clear()
                following = group.create_task(self._waiting.run())
                await self._waiting.synced.wait()
                self.synced = True
                self._on_change()
                await self._until_outdated()
                following.cancel()
                await asyncio.wait([following])

    async def _until_outdated(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_LISTS)
            changed, self._changed_namespaces = self._changed_namespaces, set()
            if changed and any(key.partition("/")[0] in changed for key in self.waiting):
                return
            if self._is_outdated:
                return

    def namespace_changed(self, name: str) -> None:
        self._changed_namespaces.add(name)

    def judge(self, pod: Json) -> Verdict | None:
        namespace = self._namespaces.get(pod["metadata"]["namespace"])
        try:
            return overflow.judge(self.policy, pod, namespace, self._virtual.values())
        except NamespaceUnknownError:  # It is judged again when its namespace comes.
            return None

    def holder(self, pod: Json) -> Holder:
        label, node_name = overflow.label_of(pod) or "", pod["spec"].get("nodeName") or ""
        has_overflowed = overflow.has_overflowed(self.policy, pod)
        return Holder(pod["metadata"]["uid"], sys.intern(label), sys.intern(node_name), has_overflowed)

    def places_taken(self, virtual: VirtualNode, holders: Iterable[Holder]) -> int:
        """A pod that found a real node after all takes none. One on a node that we do not know does."""
        return sum(
            each.has_overflowed
            and each.virtual_node == virtual.name
            and (each.node_name not in self._nodes.items or each.node_name in self._virtual)
            for each in holders
        )

    def _node(self, raw: Json) -> LiveNode | bool:
        """Of a real node, only that it is there."""
        node = overflow.live_node(raw)
        return node if any(overflow.is_node_of(each, node) for each in self.targets.values()) else False

    def _waiting_pod(self, pod: Json) -> Waiting | None:
        if overflow.unschedulable_since(pod) is None:
            return None
        metadata = pod["metadata"]
        return Waiting(metadata["uid"], sys.intern(metadata["creationTimestamp"]), self.judge(pod))

    def _node_changed(self, name: str, old: LiveNode | bool | None, new: LiveNode | bool | None) -> None:
        if isinstance(new, LiveNode):
            self._virtual[name] = new
        else:
            self._virtual.pop(name, None)
        if old or new:
            self._is_outdated = True
        self._on_change()

    def _holder_changed(self, key: str, old: Holder | None, new: Holder | None) -> None:
        # Seen here and not where it is written, so that a write whose answer was lost counts too.
        was_known = old and new and old.uid == new.uid and old.has_overflowed
        if self.synced and new and new.has_overflowed and not was_known:
            self._on_overflow(key, new)
        self._on_change()
