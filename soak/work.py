"""The steady work: pods for the webhook, and chores for the controllers."""

import itertools
import json
import time
from datetime import UTC, datetime

from soak.expectation import DENIALS, EXCLUDED, PODS, POOLED, SHARED, essence, expected
from soak.record import Failure
from tests.support.api import RefusedError
from tests.support.objects import ZUN_TAINT, node, pod
from tests.support.waiting import eventually

CREATORS = 4
_TICK = 0.2


class Work:
    def __init__(self, installation, record, ending):
        self._installation, self._record, self._ending = installation, record, ending
        self._numbers = itertools.count()
        self._unanswered = {}

    def create_pods(self):
        # All creators act on the same tick, so that the API server needs several connections.
        while not self._ending.wait(_TICK - time.monotonic() % _TICK):
            number = next(self._numbers)
            self._create(list(PODS)[number % len(PODS)], f"pod-{number}")

    def _create(self, kind, name):
        namespace, sent = PODS[kind]
        began = time.monotonic()
        try:
            stored = self._installation.api.create(
                sent | {"metadata": sent["metadata"] | {"name": name}}, namespace
            )
        except (RefusedError, OSError) as error:
            text = str(error).replace('\\"', '"')
            if kind in DENIALS and DENIALS[kind] in text:
                self._record.outcomes.append("denied")
            elif "denied the request" in text:
                self._wrong("wrong", f"a {kind} pod was denied: {text}")
            else:
                self._record.failures.append(Failure(began, time.monotonic(), text))
                self._unanswered[name] = kind, began, time.monotonic()
            return
        self._judge(stored, kind, began, time.monotonic())
        self._installation.discard("pods", name, namespace)

    def judge_the_unanswered(self):
        """A call that failed may have stored its pod all the same."""
        for stored in (each for at in (POOLED, SHARED) for each in self._installation.api.list("pods", at)):
            if call := self._unanswered.get(stored["metadata"]["name"]):
                self._judge(stored, *call)

    def _judge(self, stored, kind, began, ended):
        unmutated, found = self._installation.unmutated[kind], essence(stored)
        generations = self._record.in_force(began, ended)
        if found == essence(unmutated):
            self._wrong("unmutated", f"a {kind} pod was stored unmutated")
        elif kind in DENIALS or all(found != expected(kind, unmutated, each) for each in generations):
            placement = {key: found["spec"].get(key) for key in ("tolerations", "affinity")}
            self._wrong(
                "wrong", f"a {kind} pod is not as policies {generations} say: {json.dumps(placement)}"
            )
        else:
            self._record.outcomes.append("right")

    def _wrong(self, outcome, problem):
        self._record.outcomes.append(outcome)
        self._record.problems.append(problem)

    def give_chores(self):
        while not self._ending.wait(0.2):
            for chore in (self._exclude_a_node, self._overflow_a_pod):
                began = time.monotonic()
                chore(f"spare-{next(self._numbers)}")
                self._record.chores.append(time.monotonic() - began)

    def _exclude_a_node(self, name):
        self._installation.ensure(node(name))
        api = self._installation.api
        eventually(lambda: EXCLUDED in api.get("nodes", name)["metadata"]["labels"], interval=0.2)
        self._installation.discard("nodes", name)

    def _overflow_a_pod(self, name):
        self._installation.ensure(pod(name, {"app": "burst"}), SHARED)
        api = self._installation.api
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        status = {"conditions": [condition | {"lastTransitionTime": f"{datetime.now(UTC):%FT%TZ}"}]}
        eventually(lambda: api.patch("pods", f"{name}/status", {"status": status}, SHARED))

        def tolerated():
            return [each["key"] for each in api.get("pods", name, SHARED)["spec"]["tolerations"]]

        eventually(lambda: ZUN_TAINT["key"] in tolerated(), interval=0.2)
        self._installation.discard("pods", name, SHARED)
