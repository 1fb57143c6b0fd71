"""Follows PlacementPolicies, and keeps each namespace's rules compiled."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import orjson

from webhook.cluster.client import Client
from webhook.cluster.informer import Informer
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.policy.teams import TeamPolicy, TeamRules
from webhook.runtime.live import LivePolicy, in_background
from webhook.runtime.metrics import Metrics
from webhook.scheduling.names import Json

_KEPT_METADATA = ("name", "uid", "creationTimestamp", "generation")


class Team(NamedTuple):
    """The objects of one namespace, judged."""

    written: Mapping[str, bytes]  # by name: the object as JSON, with little metadata and no status
    policies: Mapping[str, TeamPolicy]
    result: TeamRules


class Teams:
    """Each of `listeners` is called with a namespace after it has been judged anew."""

    def __init__(self, client: Client, live: LivePolicy, metrics: Metrics) -> None:
        self.by_namespace: dict[str, Team] = {}
        self.listeners: list[Callable[[str], None]] = []
        self.synced = asyncio.Event()
        self._live, self._metrics = live, metrics
        self._informer = Informer(client, teams.PATH, slim=_slim, on_change=self._changed)
        self._written: dict[str, dict[str, bytes]] = {}
        self._stale: dict[str, None] = {}  # a queue without repeats
        self._has_work = asyncio.Event()
        self._node_inits: frozenset[str] | None = None
        live.listeners.append(self._has_work.set)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._informer.run())
            await self._informer.synced.wait()
            while True:
                self._has_work.clear()
                if policy := self._live.policy:
                    await self._catch_up(policy)
                    self.synced.set()
                await self._has_work.wait()

    def _changed(self, key: str, _old: bytes | None, new: bytes | None) -> None:
        namespace, _, name = key.partition("/")
        if new is not None:
            self._written.setdefault(namespace, {})[name] = new
        else:
            del self._written[namespace][name]
        self._stale[namespace] = None
        self._has_work.set()

    async def _catch_up(self, policy: Policy) -> None:
        # The names of the inits are all that a team's rules take from the cluster's policy.
        can_reuse = self._node_inits == frozenset(policy.node_inits)
        self._node_inits = frozenset(policy.node_inits)
        namespaces = [*self._stale] if can_reuse else [*self._written]
        self._stale.clear()
        for namespace in namespaces:
            if written := dict(self._written.get(namespace, {})):
                before = self.by_namespace.get(namespace) if can_reuse else None
                self.by_namespace[namespace] = await in_background(_judge, written, policy, before)
            else:
                self._written.pop(namespace, None)
                self.by_namespace.pop(namespace, None)
            for listener in self.listeners:
                listener(namespace)
        self._count(self.by_namespace.values())

    def _count(self, judged: Iterable[Team]) -> None:
        total = invalid = 0
        for team in judged:
            total, invalid = total + len(team.policies), invalid + len(team.result.problems)
        self._metrics.team_policies.labels("ready").set(total - invalid)
        self._metrics.team_policies.labels("invalid").set(invalid)


def _slim(obj: Json) -> bytes:
    metadata = {key: obj["metadata"].get(key) for key in _KEPT_METADATA}
    text = orjson.dumps(teams.content(obj) | {"metadata": metadata})
    return bytes(memoryview(text))  # a copy, as orjson's own is allocated larger


def _judge(written: dict[str, bytes], policy: Policy, before: Team | None) -> Team:
    policies = {
        name: before.policies[name]
        if before and before.written.get(name) == text
        else teams.compile_team_policy(orjson.loads(text), policy)
        for name, text in written.items()
    }
    return Team(written, policies, teams.combine(policies.values()))
