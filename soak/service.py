"""A stand-in for the Service, on loopback.

As with kube-proxy, a new connection goes to a replica that was Ready a moment ago, and an open one stays
with its replica whatever becomes of that.
"""

import asyncio
import contextlib
import itertools
import threading
from collections import Counter

from tests.support.waiting import free_port

LAG = 2.0  # from a change of readiness to the change of the endpoints
_PROBE_EVERY = 0.25


class Service:
    def __init__(self, replicas):
        self.endpoints = []
        self.connections = Counter()  # the open ones, by replica
        self._replicas, self._turns = replicas, itertools.count()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._probing = asyncio.run_coroutine_threadsafe(self._keep_probing(), self._loop)

    def new_url(self):
        """One more port, for which an API server has no connections yet."""
        port = free_port()
        listening = asyncio.start_server(self._forward, "127.0.0.1", port)
        asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        return f"https://127.0.0.1:{port}"

    async def _keep_probing(self):
        while True:
            ready = [each for each in self._replicas if await _is_ready(each)]
            self._loop.call_later(LAG, setattr, self, "endpoints", ready)
            await asyncio.sleep(_PROBE_EVERY)

    async def _forward(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if not self.endpoints:
                return
            replica = self.endpoints[next(self._turns) % len(self.endpoints)]
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", replica.port)
            self.connections[replica] += 1
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
            self.connections[replica] -= 1


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def _is_ready(replica):
    try:
        async with asyncio.timeout(5):
            reader, writer = await asyncio.open_connection("127.0.0.1", replica.metrics_port)
            with contextlib.closing(writer):
                writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
                return b" 200 " in (await reader.read()).partition(b"\n")[0]
    except OSError:
        return False
