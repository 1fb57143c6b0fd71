"""What happened during a soak. Times are by `time.monotonic`."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

RECOVERY = 10  # seconds
KILLED, RESTARTED = "Replica killed", "API server restarted"


class Failure(NamedTuple):
    """A pod's creation that ended in neither a pod nor the denial that was due."""

    began: float
    ended: float
    error: str


class Sample(NamedTuple):
    time: float
    memory: float  # MiB
    descriptors: int


@dataclass
class Outage:
    """A time in which calls may fail."""

    fault: str
    began: float
    over: float = math.inf  # when the replica died, or the API server was back

    def excuses(self, failure):
        is_within = self.began <= failure.ended <= self.over + RECOVERY
        return is_within and "x509" not in failure.error  # No outage makes a certificate wrong.


@dataclass
class Generation:
    written: float
    replaced: float = math.inf  # when every replica had reported a later one


@dataclass
class Record:
    faults: list[str] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=lambda: [Generation(0)])
    outcomes: list[str] = field(default_factory=list)  # right, denied, unmutated or wrong
    failures: list[Failure] = field(default_factory=list)
    chores: list[float] = field(default_factory=list)  # how long each took
    samples: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    problems: list[str] = field(default_factory=list)

    def in_force(self, began, ended):
        """The generations that may have answered a call."""
        return [
            n for n, each in enumerate(self.generations) if each.written <= ended and began <= each.replaced
        ]
