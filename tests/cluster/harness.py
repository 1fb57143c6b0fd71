"""Running the asynchronous parts beside a test."""

import asyncio
import contextlib
import uuid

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


def grant(cluster, namespace, *rules):
    """Gives the user `usher` these rules in one namespace, or everywhere if that is None."""
    kind, metadata = "Role" if namespace else "ClusterRole", {"name": f"test-{uuid.uuid4().hex[:8]}"}
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": metadata}
    cluster.api.create({**common, "kind": kind, "rules": list(rules)}, namespace)
    binding = {"roleRef": {"kind": kind, **metadata}, "subjects": [{"kind": "User", "name": "usher"}]}
    cluster.api.create({**common, "kind": f"{kind}Binding", **binding}, namespace)
