"""Running the asynchronous parts beside a test."""

import asyncio
import contextlib

from tests.support.waiting import eventually


async def until(probe):
    """`eventually`, while the event loop runs on."""
    return await asyncio.to_thread(eventually, probe, interval=0.02)


async def stop(task):
    task.cancel()
    await asyncio.wait([task], timeout=60)
    assert task.done(), "the cancellation was swallowed"
    with contextlib.suppress(asyncio.CancelledError):
        task.result()


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        await stop(task)


def logged(caplog, text):
    return [record for record in list(caplog.records) if text in str(vars(record))]
