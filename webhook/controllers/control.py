"""`usher control`: the controllers, on whichever replica holds the Lease."""

import asyncio
import logging
from collections.abc import Callable

from webhook import __version__
from webhook.cluster.lease import lead
from webhook.controllers.leader import Controller, Leader, collect_soon
from webhook.controllers.nodes import NodeController
from webhook.controllers.overflow import Overflow
from webhook.controllers.team_status import TeamStatus
from webhook.runtime.process import Runtime

log = logging.getLogger(__name__)

_CONTROLLERS: list[Callable[[Leader], Controller]] = [NodeController, Overflow, TeamStatus]


async def control(lease: str, runtime: Runtime) -> None:
    leader = Leader(runtime, lease)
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
            collect_soon()

    async def contend() -> None:
        # A replica without a policy would hold the Lease and do nothing.
        while runtime.health.waiting_for():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        cluster = runtime.cluster("usher control")
        await lead(cluster, runtime.namespace, lease, leader.identity, term, tenure=leader.tenure)

    await runtime.started()
    log.info("started", extra={"version": __version__})
    runtime.spawn(contend())
    await runtime.terminating.wait()
