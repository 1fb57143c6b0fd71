"""Work that a controller does only if it goes by an older policy than the one that is stored."""

import threading
import time

from tests.soak.expectation import SHARED, trap_init, trap_labels
from tests.soak.record import STALE_GATE, STALE_OVERFLOW
from tests.soak.site import PATIENCE
from tests.soak.work import has_overflowed, overflow, strand
from tests.support.kubelet import booted_node, startup_taint, taints_of, usher_labels
from tests.support.waiting import eventually

_LINGER = 3  # seconds, for a write that is on its way


class Trap:
    """On entry the policy gains an init that never runs, and a node comes with that init's startup taint.

    The same edit ends the overflow of the bait. On exit a leader must have worked by the new policy.
    """

    def __init__(self, site, record, edits):
        self._site, self._record, self._edits = site, record, edits
        self._number = edits.begin_trap()
        self._init = trap_init(self._number)
        self._node, self._bait = f"gated-{self._number}", f"bait-{self._number}"
        self._has_bait, self._sprung = False, set()
        self._ending = threading.Event()
        self._watcher = threading.Thread(target=self._keep_watching)

    def __enter__(self):
        self._site.ensure(booted_node(self._node, taints=[startup_taint(self._init)]))
        self._watcher.start()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                overflow(self._site, f"proof-{self._number}", trap_labels(self._number))
                time.sleep(_LINGER)
                eventually(self._look, interval=0.2)
                if not self._sprung:
                    self._record.outcomes.append("held")
        finally:
            self._ending.set()
            self._watcher.join()
        self._site.remove("pods", self._bait, SHARED)
        self._site.remove("nodes", self._node)
        self._edits.end_trap()

    def await_fresh_leader(self):
        """Returns once a leader has noted on the node that it waits for the init."""

        def is_noted():
            annotations = self._site.api.get("nodes", self._node)["metadata"].get("annotations", {})
            return f"pod-usher.io/init.{self._init}" in annotations

        eventually(is_noted, PATIENCE, interval=0.2)

    def lay_bait(self):
        """Makes a pod that the policy before this trap would let overflow."""
        strand(self._site, self._bait, trap_labels(self._number - 1))
        self._has_bait = True

    def _keep_watching(self):
        while not self._ending.wait(0.25):
            try:
                self._look()
            except (AssertionError, OSError):  # The API server is away, and no write can land either.
                continue

    def _look(self):
        node = self._site.api.get("nodes", self._node)
        if startup_taint(self._init) not in taints_of(node) or f"init.{self._init}" in usher_labels(node):
            self._spring(STALE_GATE, f"the gate of the node {self._node} is open, and its init never ran")
        if self._has_bait and has_overflowed(self._site, self._bait):
            self._spring(STALE_OVERFLOW, f"the pod {self._bait} overflowed, by a rule that was gone")
        return True

    def _spring(self, kind, detail):
        if kind not in self._sprung:
            self._sprung.add(kind)
            self._record.miss(kind, detail)
