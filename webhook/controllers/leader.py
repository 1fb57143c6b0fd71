"""What a controller is given for one term as leader."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from webhook.cluster.events import EventRecorder
from webhook.cluster.workqueue import WorkQueue
from webhook.runtime.process import Runtime


class Leader:
    """One for the whole process, so that each metric is registered once however many terms there are."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.client = runtime.cluster("usher control")
        self.events = EventRecorder(self.client)
        metrics = runtime.metrics
        self.is_leading = metrics.gauge("controller_leader", "1 on the replica that holds the Lease.")
        self._reconciles = metrics.counter("reconciles", "Turns of a controller.", "controller", "result")
        self.depth = metrics.gauge("workqueue_depth", "Objects that wait for a controller.", "controller")

    def queue(self, name: str, reconcile: Callable[[str], Awaitable[None]], workers: int = 1) -> WorkQueue:
        results = {result: self._reconciles.labels(name, result) for result in ("success", "retry")}
        queue = WorkQueue(name, reconcile, workers=workers, on_result=lambda result: results[result].inc())
        self.depth.labels(name).set_function(lambda: queue.depth)
        return queue


class Controller(Protocol):
    """Made once from the Leader."""

    async def run(self) -> None:
        """One term: it starts from what the cluster holds, and is cancelled when the Lease is lost."""
