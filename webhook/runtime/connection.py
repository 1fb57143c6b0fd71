"""An HTTP connection that charges whatever it holds to the budget."""

import asyncio
import logging
from itertools import chain
from typing import cast

from aiohttp import web

from webhook.runtime.memory import LIMIT, Account, MemoryBudget

# The API server keeps a connection for 90 s, and does not retry a POST on one that we closed.
KEEP_ALIVE = 300
COST = 96 * 1024  # the buffers of an open connection
_COPIES = 2  # What was received is also held decoded, or in a buffer with room to grow.
_ALWAYS_READ = 32 * 1024  # An ordinary review is read even while the budget is overdrawn.
_PROGRESS = 64 * 1024  # Less than this is a trickle, which does not keep a connection open.
_REQUEST_FRAME = len("  HTTP/1.1\r\n\r\n")
_HEADER_FRAME = len(": \r\n")

# aiohttp would log the bytes of a request that it cannot parse, and those may be a pod's secrets.
_silent = logging.Logger("aiohttp", logging.CRITICAL)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, budget: MemoryBudget, account: Account) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=_silent,
            keepalive_timeout=KEEP_ALIVE,
            auto_decompress=False,
        )
        self.account = account
        self._budget = budget
        self._received = 0  # bytes that are still in memory
        self._since_progress = 0
        self._last_head = 0
        self._unsent = 0
        self._is_paused = False  # by aiohttp, or for the budget

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        cast(asyncio.Transport, transport).set_write_buffer_limits(0)  # to learn of every unsent byte
        self.account.since = self._budget.clock
        self._budget.charge(self.account, COST - self.account.held)  # The handshake took more.

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._received > self._last_head:  # aiohttp keeps a request that it cannot parse in a cycle.
            self._budget.note_garbage(COST + _COPIES * self._received)
        self._budget.close(self.account)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not data:  # aiohttp's own call, when it reads on after a pause
            super().data_received(data)
            return
        account, budget, size = self.account, self._budget, len(data)
        self._received += size
        self._since_progress += size
        budget.charge(account, _COPIES * size)
        if account.awaits == "nothing":
            account.awaits, account.since, self._since_progress = "caller", budget.clock, 0
        elif self._since_progress >= _PROGRESS:
            account.since, self._since_progress = budget.clock, 0
        super().data_received(data)
        if budget.used > LIMIT and self._received > _ALWAYS_READ and self.transport:
            self._is_paused = True
            self.transport.pause_reading()
            budget.call_when_within_limit(self._read_on)

    def pause_reading(self) -> None:
        self._is_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this twice for each body, and would run its parser though nothing was held back."""
        if self._is_paused:
            self._is_paused = not resume_parser  # The parser may still hold bytes.
            super().resume_reading(resume_parser)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unsent = self.transport.get_write_buffer_size() if self.transport else 0
        self._budget.charge(self.account, _COPIES * self._unsent)
        self.account.awaits = "caller"

    def resume_writing(self) -> None:
        super().resume_writing()
        self._budget.charge(self.account, -_COPIES * self._unsent)

    def forget(self, size: int) -> None:
        """Refunds bytes that were received and are no longer held."""
        size = min(size, self._received)
        self._received -= size
        self._budget.charge(self.account, -_COPIES * size)

    def answered(self, request: web.BaseRequest) -> None:
        """Refunds the head of the request before, as aiohttp keeps each until the next."""
        self.forget(self._last_head)
        headers = request.raw_headers
        self._last_head = (
            len(request.method)
            + len(request.raw_path)
            + _REQUEST_FRAME
            + sum(map(len, chain.from_iterable(headers)))
            + _HEADER_FRAME * len(headers)
        )
        account = self.account
        if self._received > self._last_head and "Transfer-Encoding" in request.headers:
            account.should_close = True  # Nothing else refunds the framing of the chunks.
        account.awaits = "nothing" if self._received <= _ALWAYS_READ else "caller"
        account.since, account.has_been_answered = self._budget.clock, True

    def _read_on(self) -> None:
        if self.transport:
            self.transport.resume_reading()
