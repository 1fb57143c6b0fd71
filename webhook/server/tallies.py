"""Metrics that every review adds to.

They are plain numbers, as only the event loop writes and reads them. The library's own take a lock and three
calls for each, which was a twentieth of a review's CPU.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Tally(Collector):
    """A counter. `counts` has each series by the values of its labels."""

    def __init__(self, name: str, description: str, *labels: str) -> None:
        self.counts: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._name, self._description, self._labels = name, description, labels

    def start(self, series: Iterable[tuple[str, ...]]) -> None:
        """Shows these at 0, as a series that first appears at 1 would show no increase."""
        for values in series:
            self.counts.setdefault(values, 0)

    def keep_only(self, names: set[str]) -> None:
        """Drops the series whose first label is none of these."""
        for values in [values for values in self.counts if values[0] not in names]:
            del self.counts[values]

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._description, labels=self._labels)
        for values, count in list(self.counts.items()):
            family.add_metric(values, count)
        yield family


class Durations(Collector):
    """A histogram with the one label `path`."""

    def __init__(self, name: str, description: str, paths: Sequence[str], bounds: Sequence[float]) -> None:
        self._name, self._description = name, description
        self._bounds = [*map(float, bounds), float("inf")]
        self._buckets = {path: [0] * len(self._bounds) for path in paths}
        self._sums = dict.fromkeys(paths, 0.0)

    def observe(self, path: str, seconds: float) -> None:
        self._buckets[path][bisect_left(self._bounds, seconds)] += 1
        self._sums[path] += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=["path"])
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for path, counts in self._buckets.items():
            family.add_metric([path], list(zip(bounds, accumulate(counts), strict=True)), self._sums[path])
        yield family
