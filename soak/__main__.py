"""Creates pods through a real API server while things break, and judges every one. See docs/soak.md."""

import argparse
import contextlib
import os
import random
import signal
import sys
import threading
import time
import traceback

import psutil

from soak.faults import Faults
from soak.installation import Installation
from soak.record import Record, Sample
from soak.verdict import judge, table
from soak.work import CREATORS, Work
from tests.support.binaries import NEWEST, UnavailableError
from tests.support.control_plane import ControlPlane

# Leaders fall only in this share of the run, so that the last one lives long enough to be measured.
_LEADERS_SHARE = 0.4
_MOST_SHOWN = 10


class Soak:
    def __init__(self, installation, seconds, seed):
        self.record = Record()
        self._installation, self._seconds, self._seed = installation, seconds, seed
        self._ending = threading.Event()
        self._began = time.monotonic()

    def run(self):
        installation = self._installation
        work = Work(installation, self.record, self._ending)
        steady = [self._thread(work.create_pods) for _ in range(CREATORS)]
        steady += [
            self._thread(work.give_chores),
            self._thread(self._sample, "replica", installation.replicas[0]),
        ]
        lanes = {
            name: self._thread(self._inflict, name, faults)
            for name, faults in Faults(installation, self.record).lanes.items()
        }
        try:
            lanes["leaders"].join()
            steady.append(self._thread(lambda: self._sample("leader", installation.leader())))
            for lane in lanes.values():
                lane.join()
            self._ending.wait(10)
        finally:
            self._ending.set()
            for thread in [*steady, *lanes.values()]:  # A fault under way could start a process yet.
                thread.join()
        self._thread(work.judge_the_unanswered).join()
        for usher in installation.replicas + installation.controllers:
            if usher.process.poll() is not None:
                self.record.problems.append(f"usher {usher.command[1]} has ended: {usher.log_text()[-1000:]}")
            crashes = (line for line in usher.log_text().splitlines() if "traceback" in line.lower())
            self.record.problems += [f"usher {usher.command[1]} logged {line}" for line in crashes]

    def _thread(self, target, *arguments):
        def guarded():
            try:
                target(*arguments)
            except Exception:
                self.record.problems.append(traceback.format_exc())
                self._ending.set()

        thread = threading.Thread(target=guarded)
        thread.start()
        return thread

    def _inflict(self, lane, faults):
        """Rounds of every fault in a random order. The first round is finished, however short the run."""
        chance = random.Random(f"{self._seed} {lane}")
        deadline = self._began + self._seconds * (_LEADERS_SHARE if lane == "leaders" else 1)
        due = []
        for done in range(sys.maxsize):
            if self._ending.wait(chance.uniform(1, 5)) or (
                done >= len(faults) and time.monotonic() > deadline
            ):
                return
            due = due or chance.sample(list(faults), len(faults))
            fault = due.pop()
            print(f"{time.monotonic() - self._began:4.0f} s  {fault}\n", end="", file=sys.stderr)
            faults[fault]()
            self.record.faults.append(fault)

    def _sample(self, name, usher):
        process, samples = psutil.Process(usher.process.pid), self.record.samples[name]
        while not self._ending.wait(1):
            # How many connections it holds is the API server's choice.
            descriptors = process.num_fds() - self._installation.service.connections[usher]
            samples.append(Sample(time.monotonic(), process.memory_info().rss / 2**20, descriptors))


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="how long faults come (600)")
    parser.add_argument("--seed", type=int, default=1, help="for their order and the pauses between them (1)")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        soak = Soak(
            Installation(stack.enter_context(ControlPlane(NEWEST)), stack), options.seconds, options.seed
        )
        soak.run()
    rows, problems = judge(soak.record)
    print(
        table(f"{options.seconds} s, seed {options.seed}, Kubernetes {NEWEST}, {os.cpu_count()} cores", rows)
    )
    for problem in problems[:_MOST_SHOWN]:
        print(f"\n{problem}", file=sys.stderr)
    print(f"\nFailed: {len(problems)} problems." if problems else "\nPassed.")
    return 1 if problems else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UnavailableError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
