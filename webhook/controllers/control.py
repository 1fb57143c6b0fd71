"""`usher control`: the controllers, on whichever replica holds the Lease."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable

from webhook import __version__
from webhook.cluster.lease import lead
from webhook.controllers.leader import Controller, Leader
from webhook.controllers.nodes import NodeController
from webhook.controllers.overflow import Overflow
from webhook.controllers.team_status import TeamStatus
from webhook.runtime.process import Runtime

log = logging.getLogger(__name__)

_CONTROLLERS: list[Callable[[Leader], Controller]] = [NodeController, Overflow, TeamStatus]


async def control(lease: str, runtime: Runtime) -> None:
    leader = Leader(runtime)
    controllers = [make(leader) for make in _CONTROLLERS]

    async def term() -> None:
        leader.is_leading.set(1)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(leader.events.run())
                for controller in controllers:
                    group.create_task(controller.run())
        finally:
            leader.is_leading.set(0)
            leader.depth.clear()

    async def contend() -> None:
        # A replica without a policy would hold the Lease and do nothing.
        while runtime.health.waiting_for():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        await lead(leader.client, runtime.namespace, lease, identity, term)

    await runtime.started()
    log.info("started", extra={"version": __version__})
    runtime.spawn(contend())
    await runtime.terminating.wait()
