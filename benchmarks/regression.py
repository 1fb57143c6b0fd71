"""The CPU of a review, beside that of earlier commits."""

import contextlib
import tempfile

from benchmarks import samples
from benchmarks.load import Load, admitted, interleaved
from benchmarks.sizes import compared
from tests.support.released import RELEASED, extract
from tests.support.usher import Usher

# What each commit is, and the most that a review may cost beside it.
_EARLIER = {
    RELEASED: ("version 0.1.0", 1),
    "654bea4": ("before the tables of fields and providers", 1),
    "55abfc7": ("before pools", 1.05),
}


def measure(commits=None):
    review, commits = samples.review(), commits or list(_EARLIER)
    with contextlib.ExitStack() as stack:
        servers = {"today": stack.enter_context(Usher("serve"))}
        for commit in commits:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="usher-bench-"))
            servers[commit] = stack.enter_context(Usher("serve", program=extract(folder, commit)))
            assert admitted(servers[commit], review)[0] == admitted(servers["today"], review)[0]
        rounds = interleaved({name: Load(server, review) for name, server in servers.items()}, 40, 0.25)
    for commit in commits:
        about, most = _EARLIER.get(commit, (None, 1))
        what = f"CPU a review, against commit {commit}" + (f" ({about})" if about else "")
        yield compared(what, rounds["today"], rounds[commit], most)
