"""What the engine is told of a namespace: its labels, its team's rules and its service links."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.cluster.informer import Informer
from webhook.common.json import Json
from webhook.placement.decision import Namespace
from webhook.runtime.live import LivePolicy
from webhook.runtime.services import ServiceLinks
from webhook.runtime.teams import Teams
from webhook.scheduling.names import NAMESPACE_NAME, is_dns_label
from webhook.scheduling.pods import namespace_labels
from webhook.scheduling.requirements import Labels

log = logging.getLogger(__name__)

_PATH = "/api/v1/namespaces"
_TIMEOUT = 2.0  # well within the webhook's own


class Namespaces:
    """Each of `listeners` hears of a namespace whose labels have changed, or that has fewer Services."""

    def __init__(self, client: Client | None, live: LivePolicy, teams: Teams | None) -> None:
        self.listeners: list[Callable[[str], None]] = []
        self._client, self._live = client, live
        self._informer = Informer(client, _PATH, slim=_slim, on_change=self._changed) if client else None
        self._labels = self._informer.items if self._informer else {}
        self._teams = teams.by_namespace if teams else {}
        self._services = ServiceLinks(client, live, self._notify) if client else None
        self._service_links = self._services.by_namespace if self._services else Counter()
        self._are_needed = asyncio.Event()
        live.listeners.append(self._policy_changed)

    @property
    def synced(self) -> bool:
        return not (self._informer and self._are_needed.is_set()) or self._informer.synced.is_set()

    def get(self, name: str) -> Namespace:
        team = self._teams.get(name)
        return Namespace(
            name, self._labels.get(name), team.result.rules if team else (), self._service_links.get(name, 0)
        )

    async def fetch(self, name: str) -> Namespace:
        """For one that the watch has not brought yet. Raises ClusterError."""
        if self._client is None:
            raise ClusterError("a namespaceSelector needs a cluster; pass --kubeconfig")
        labels: Labels = {NAMESPACE_NAME: name}
        try:
            if is_dns_label(name):
                labels = _slim(await self._client.get(f"{_PATH}/{name}", timeout=_TIMEOUT))
        except ApiError as error:
            if error.status != 404:
                raise
        return self.get(name)._replace(labels=labels)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_labels())
            if self._services:
                group.create_task(self._services.run())

    async def _follow_labels(self) -> None:
        """Watches only from the first policy that needs it."""
        await self._are_needed.wait()
        if self._informer:
            await self._informer.run()
        log.warning("the policy has a namespaceSelector, but there is no cluster; pass --kubeconfig")

    def _policy_changed(self) -> None:
        if self._live.policy and self._live.policy.needs_namespace_labels:
            self._are_needed.set()

    def _changed(self, name: str, _old: Labels | None, _new: Labels | None) -> None:
        self._notify(name)

    def _notify(self, name: str) -> None:
        for listener in self.listeners:
            listener(name)


def _slim(namespace: Json) -> Labels:
    return {sys.intern(key): value for key, value in namespace_labels(namespace).items()}
