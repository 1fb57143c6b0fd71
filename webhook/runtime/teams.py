"""Follows PlacementPolicies, and keeps each namespace's rules compiled."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import orjson

from webhook.cluster.client import Client
from webhook.cluster.informer import Informer
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.policy.teams import TeamPolicy, TeamRules
from webhook.runtime.live import LivePolicy, in_background
from webhook.runtime.metrics import Metrics
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY

T = TypeVar("T")

_KEPT_METADATA = ("name", "generateName", "creationTimestamp")
# Stands in for an object that orjson cannot write, and is refused for the same reason.
_TOO_DEEP = {"spec": orjson.Fragment(b"[" * 300 + b"]" * 300)}
# The largest objects take seconds to compile, and ordinary ones must not queue behind them.
_ORDINARY_BYTES = 16 * 1024
_for_the_ordinary = ThreadPoolExecutor(1, "teams")


class Written(NamedTuple):
    uid: str | None
    generation: int | None
    text: bytes  # the object as JSON, with little metadata and no status


class Team(NamedTuple):
    """The objects of one namespace, judged."""

    written: Mapping[str, Written]  # by name
    node_inits: frozenset[str]  # their names are all that a team's rules take from the cluster's policy
    policies: Mapping[str, TeamPolicy]
    result: TeamRules


_NO_TEAM = Team({}, frozenset(), {}, TeamRules((), {}))


class Teams:
    """Each of `listeners` is called with a namespace after it has been judged anew."""

    def __init__(self, client: Client, live: LivePolicy, metrics: Metrics) -> None:
        self.by_namespace: dict[str, Team] = {}
        self.listeners: list[Callable[[str], None]] = []
        self.synced = asyncio.Event()
        self._live = live
        self._ready, self._invalid = map(metrics.team_policies.labels, ("ready", "invalid"))
        self._informer = Informer(client, teams.PATH, slim=_slim, on_change=self._changed)
        self._written: dict[str, dict[str, Written]] = {}
        self._stale: set[str] = set()
        self._busy: set[str] = set()
        self._has_work = asyncio.Event()
        live.listeners.append(self._has_work.set)

    async def run(self) -> None:
        node_inits: frozenset[str] = frozenset()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._informer.run())
            await self._informer.synced.wait()
            while True:
                self._has_work.clear()
                if policy := self._live.policy:
                    if node_inits != policy.node_inits.keys():
                        node_inits = frozenset(policy.node_inits)
                        self._stale.update(self._written)
                    # A task each, so that no namespace waits for another.
                    due = self._stale - self._busy
                    self._stale -= due
                    self._busy |= due
                    tasks = [group.create_task(self._catch_up(each, policy, node_inits)) for each in due]
                    if not self.synced.is_set():
                        await asyncio.gather(*tasks)
                        self.synced.set()
                await self._has_work.wait()

    def _changed(self, key: str, _old: Written | None, new: Written | None) -> None:
        namespace, _, name = key.partition("/")
        written = self._written.setdefault(namespace, {})
        if new is not None:
            written[name] = new
        else:
            del written[name]
            if not written:
                del self._written[namespace]
        self._stale.add(namespace)
        self._has_work.set()

    async def _catch_up(self, namespace: str, policy: Policy, node_inits: frozenset[str]) -> None:
        before = self.by_namespace.get(namespace, _NO_TEAM)
        if written := dict(self._written.get(namespace, {})):
            kept = {
                name: before.policies[name]
                for name, each in written.items()
                if before.written.get(name) == each
                and (before.node_inits == node_inits or b"requireNodeInit" not in each.text)
            }
            size = sum(len(each.text) for name, each in written.items() if name not in kept)
            policies, result = await _beside_the_loop(size, partial(_judge, written, kept, policy))
            self.by_namespace[namespace] = Team(written, node_inits, policies, result)
        else:
            self.by_namespace.pop(namespace, None)
        for team, sign in ((before, -1), (self.by_namespace.get(namespace, _NO_TEAM), 1)):
            self._ready.inc(sign * (len(team.policies) - len(team.result.problems)))
            self._invalid.inc(sign * len(team.result.problems))
        self._busy.remove(namespace)
        if namespace in self._stale:
            self._has_work.set()
        for listener in self.listeners:
            listener(namespace)


async def objection(obj: Json, old: Json | None, policy: Policy, team: Team | None) -> str | None:
    """Why this object should not be stored in the team's namespace, if there is a reason."""
    # An invalid object must still be able to lose a finalizer.
    text = _slim(obj).text
    if old is not None and _slim(old).text == text:
        return None
    team = team or _NO_TEAM

    def judge() -> str | None:
        new = teams.compile_team_policy(orjson.loads(text), policy)._replace(created=teams.NOT_STORED)
        left_out = {new.name, *team.result.problems}
        others = (each for name, each in team.policies.items() if name not in left_out)
        problem = teams.combine([*others, new]).problems.get(new.name)
        return problem.message if problem else None

    return await _beside_the_loop(len(text), judge)


async def _beside_the_loop(size: int, work: Callable[[], T]) -> T:
    if size > _ORDINARY_BYTES:
        return await in_background(work)
    return await asyncio.wrap_future(_for_the_ordinary.submit(work))


def _slim(obj: Json) -> Written:
    metadata = obj.get("metadata") or EMPTY
    envelope = {"metadata": {key: metadata[key] for key in _KEPT_METADATA if key in metadata}}
    try:
        text = orjson.dumps(teams.content(teams.as_applied(obj)) | envelope, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        text = orjson.dumps(_TOO_DEEP | envelope)
    # A copy, as orjson's own is allocated larger.
    return Written(metadata.get("uid"), metadata.get("generation"), bytes(memoryview(text)))


def _judge(
    written: Mapping[str, Written], kept: Mapping[str, TeamPolicy], policy: Policy
) -> tuple[Mapping[str, TeamPolicy], TeamRules]:
    policies = {
        name: kept.get(name) or teams.compile_team_policy(orjson.loads(each.text), policy)
        for name, each in written.items()
    }
    return policies, teams.combine(policies.values())
