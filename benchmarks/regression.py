"""The CPU of a review, beside that of an earlier commit."""

import tempfile

from benchmarks import samples
from benchmarks.load import Load, admitted, interleaved
from benchmarks.sizes import compared
from tests.support.released import RELEASED, extract
from tests.support.usher import Usher


def measure(commit=RELEASED):
    review = samples.review()
    with (
        tempfile.TemporaryDirectory(prefix="usher-bench-") as folder,
        Usher("serve", program=extract(folder, commit)) as earlier,
        Usher("serve") as today,
    ):
        assert admitted(today, review)[0] == admitted(earlier, review)[0]
        rounds = interleaved({"today": Load(today, review), "earlier": Load(earlier, review)}, 30, 0.5)
    yield compared(f"CPU a review, against commit {commit}", rounds["today"], rounds["earlier"], 1)
