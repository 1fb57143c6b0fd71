"""Looks up the few nodes that a decision hangs on. Nothing is kept, so their labels are never stale."""

import asyncio
import logging
from collections.abc import Iterable

from webhook.cluster.backoff import FailureLog
from webhook.cluster.client import Client
from webhook.cluster.errors import ClusterError
from webhook.scheduling.names import is_dns_subdomain
from webhook.scheduling.nodes import Node, Nodes

log = logging.getLogger(__name__)

_TIMEOUT = 1.0  # well within the webhook's own
_MOST_AT_ONCE = 16


class NodeLookup:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)
        self._failures = FailureLog(log, "cannot look up nodes", "looking up nodes again")

    async def fetch(self, names: Iterable[str]) -> Nodes:
        """Those that can be had in time. A pod is judged without the others."""
        found: dict[str, Node] = {}
        if self._client is None:
            return found
        try:
            async with asyncio.timeout(_TIMEOUT), self._places:
                for name in filter(is_dns_subdomain, names):
                    if raw := await self._client.find(f"/api/v1/nodes/{name}"):
                        found[name] = Node.parse(raw)
            self._failures.succeeded()
        except TimeoutError:
            self._failures.failed(ClusterError(f"no answer within {_TIMEOUT:g} s"))
        except ClusterError as error:
            self._failures.failed(error)
        return found
