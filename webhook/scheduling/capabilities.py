"""What a cluster offers, as far as a rule's actions depend on it."""

from collections.abc import Mapping
from typing import NamedTuple

Version = tuple[int, int]


class Capabilities(NamedTuple):
    version: Version | None = None  # None: not known, and taken to be the newest
    # Whether each PriorityClass is the global default. None: not known.
    priority_classes: Mapping[str, bool] | None = None
    # At admission a wrong guess could get a pod rejected. A preview may assume that a class exists.
    is_admission: bool = False

    def has(self, version: Version) -> bool:
        return self.version is None or self.version >= version


UNKNOWN_CLUSTER = Capabilities()
