"""Looks up the few nodes that a decision hangs on. Nothing is kept, so their labels are never stale."""

import asyncio
import logging
from collections.abc import Iterable
from typing import NamedTuple

from webhook.cluster.backoff import FailureLog
from webhook.cluster.client import Client
from webhook.cluster.errors import ClusterError
from webhook.scheduling.names import is_dns_subdomain
from webhook.scheduling.nodes import Node, Nodes

log = logging.getLogger(__name__)

_TIMEOUT = 1.0  # well within the webhook's own
_MOST_AT_ONCE = 16


class Found(NamedTuple):
    nodes: Nodes
    unanswered: set[str]  # names whose look-up failed or timed out, so the node may exist


class NodeLookup:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)
        self._failures = FailureLog(log, "cannot look up nodes", "looking up nodes again")

    async def fetch(self, names: Iterable[str]) -> Found:
        """Returns the nodes that can be had in time."""
        found: dict[str, Node] = {}
        if self._client is None:
            return Found(found, set())
        unanswered = set(filter(is_dns_subdomain, names))
        try:
            async with asyncio.timeout(_TIMEOUT), self._places:
                for name in sorted(unanswered):
                    if raw := await self._client.find(f"/api/v1/nodes/{name}"):
                        found[name] = Node.parse(raw)
                    unanswered.remove(name)
            self._failures.succeeded()
        except TimeoutError:
            self._failures.failed(ClusterError(f"no answer within {_TIMEOUT:g} s"))
        except ClusterError as error:
            self._failures.failed(error)
        return Found(found, unanswered)
