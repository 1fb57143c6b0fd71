"""Running the asynchronous parts beside a test, and coming between them and the API server."""

import asyncio
import contextlib
import json
import uuid

from tests.support.waiting import eventually, free_port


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


class Link:
    """A loopback relay to the API server, which `kubeconfig` goes through."""

    def __init__(self, cluster):
        self._cluster, self._port = cluster, free_port()
        self._writers = set()
        self._up, self._flowing = True, asyncio.Event()
        config = json.loads(cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{self._port}"
        self.kubeconfig = cluster.folder / f"link-{self._port}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self._port)
        self.mend()
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self._up = False
        self._flowing.set()
        for writer in self._writers:
            writer.transport.abort()

    def stall(self):
        """Connections stay open and carry nothing, as behind a lost route."""
        self._flowing.clear()

    def mend(self):
        self._up = True
        self._flowing.set()

    async def _relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._cluster.port)
        self._writers |= {writer, far_writer}
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while self._up and (data := await reader.read(2**16)):
                await self._flowing.wait()
                writer.write(data)
