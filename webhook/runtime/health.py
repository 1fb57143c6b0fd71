"""The plain port: /metrics, /healthz and /readyz."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest


class Health:
    """Ready once every condition has held, and from then until shutdown.

    What fails later, such as the API server, fails for all replicas at once, and they can still serve.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self.conditions: dict[str, Callable[[], object]] = {}  # by what is awaited
        self.is_stopping = False
        self._registry = registry
        self._scraping = asyncio.Lock()

    def waiting_for(self) -> list[str]:
        unmet = [name for name, holds in self.conditions.items() if not holds()]
        if not unmet:
            self.conditions.clear()
        return unmet

    async def handle(self, request: web.BaseRequest) -> web.Response:
        response = await self._answer(request)
        response.force_close()  # An open connection would keep its last answer in memory.
        return response

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.path not in ("/metrics", "/healthz", "/readyz"):
            return web.Response(status=404, text="this port serves /metrics, /healthz and /readyz\n")
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="use GET\n", headers={"Allow": "GET, HEAD"})
        if request.path == "/metrics":
            async with self._scraping:  # A scrape takes milliseconds, so reviews get a turn between two.
                await asyncio.sleep(0)
                text = generate_latest(self._registry)
            return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if request.path == "/readyz" and self.is_stopping:
            return web.Response(status=503, text="stopping\n")
        if request.path == "/readyz" and (unmet := self.waiting_for()):
            return web.Response(status=503, text=f"waiting for {', '.join(unmet)}\n")
        return web.Response(text="ok\n")
