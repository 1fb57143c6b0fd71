"""Which pods Usher's registration covers. A controller leaves the others alone, as the webhook does."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Set

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.cluster.informer import Informer
from webhook.common.json import Json
from webhook.scheduling.coverage import LOOKALIKE_ENTRY, POD_ENTRY, Coverage, pod_coverage
from webhook.scheduling.pods import labels_of, namespace_labels

log = logging.getLogger(__name__)

_REGISTRATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_AFTER_FAILURE, _AFTER_REFUSAL = 1.0, 300.0


class Scope:
    """Until a registration has been read, it covers all namespaces but those `left_out`."""

    def __init__(self, client: Client, left_out: Set[str]) -> None:
        self.synced = asyncio.Event()
        self._client, self._left_out = client, left_out
        self._entries: list[Coverage] = []
        self._namespaces: Mapping[str, Json] = {}

    def covers(self, pod: Json) -> bool:
        name = pod["metadata"]["namespace"]
        if not self._entries:
            return name not in self._left_out
        stored = self._namespaces.get(name)
        if stored is None:
            return False
        # Before 1.21 a namespace may lack the label with its name. One that is excluded by name still is.
        named = {"metadata": {"labels": namespace_labels(stored)}}
        return all(
            entry.has_namespace(stored) and entry.has_namespace(named) and entry.has_object(pod)
            for entry in self._entries
        )

    async def run(self, on_namespace: Callable[[str], None], on_all: Callable[[], None]) -> None:
        """Follows the cluster. `on_namespace` hears of a change to one namespace, `on_all` of any other."""

        def adopt(*_: object) -> None:
            # A registration that is deleted, as in an emergency, must not open the namespaces it left out.
            self._entries = [*map(pod_coverage, registrations.items.values())] or self._entries
            on_all()

        registrations = Informer(self._client, _REGISTRATIONS, slim=_selectors, on_change=adopt)
        namespaces = Informer(
            self._client, "/api/v1/namespaces", slim=_slim, on_change=lambda name, *_: on_namespace(name)
        )
        try:
            await self._until_permitted()
            self._namespaces = namespaces.items
            async with asyncio.TaskGroup() as group:
                for informer in (namespaces, registrations):
                    group.create_task(informer.run())
                    await informer.synced.wait()
                self.synced.set()
        finally:
            self.synced.clear()

    async def _until_permitted(self) -> None:
        """Returns once the registration may be listed. RBAC from an older release does not allow that."""
        while True:
            try:
                await self._client.get(_REGISTRATIONS, {"limit": 1})
            except ClusterError as error:
                is_forbidden = isinstance(error, ApiError) and error.status == 403
                if is_forbidden:
                    facts = {"error": str(error), "leftOut": sorted(self._left_out)}
                    log.warning("cannot read which namespaces the registration covers", extra=facts)
                    self.synced.set()
                await asyncio.sleep(_AFTER_REFUSAL if is_forbidden else _AFTER_FAILURE)
            else:
                return


def _selectors(registration: Json) -> Json | None:
    """Returns the selectors of the entries for pods, or None if the registration is not Usher's."""
    entries = [
        {key: entry.get(key) for key in ("name", "namespaceSelector", "objectSelector")}
        for entry in registration.get("webhooks") or ()
        if entry["name"] in (POD_ENTRY, LOOKALIKE_ENTRY)
    ]
    return {"webhooks": entries} if any(entry["name"] == POD_ENTRY for entry in entries) else None


def _slim(namespace: Json) -> Json:
    return {"metadata": {"name": namespace["metadata"]["name"], "labels": labels_of(namespace)}}
