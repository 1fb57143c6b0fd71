"""A queue in which namespaces take turns, so that none waits behind all the reviews of another."""

import asyncio
from collections import deque


class Turns:
    """A lock. Whoever takes it must give it back."""

    def __init__(self) -> None:
        self._is_taken = False
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the next namespace first

    async def take(self, namespace: str) -> None:
        if not self._is_taken:
            self._is_taken = True
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(namespace, deque())
        queue.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The turn had just come.
                self.give_back()
            elif turn in queue:
                queue.remove(turn)
                if not queue:
                    del self._waiting[namespace]
            raise

    def give_back(self) -> None:
        while self._waiting:
            namespace = next(iter(self._waiting))
            queue = self._waiting.pop(namespace)
            turn = queue.popleft()
            if queue:
                self._waiting[namespace] = queue
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._is_taken = False
