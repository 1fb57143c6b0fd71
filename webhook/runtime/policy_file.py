"""Follows a policy file: edited in place, replaced, or swapped by a kubelet."""

import asyncio
from functools import partial
from pathlib import Path

from webhook.policy.load import MAX_FILE, load_file
from webhook.runtime.live import LivePolicy

_INTERVAL = 0.3
MOST_READ = 2 * MAX_FILE + 1  # UTF-16 takes twice the room


def read_policy_file(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(MOST_READ)


async def follow_file(path: str, loaded: bytes, live: LivePolicy) -> None:
    """Compares contents, since links and time stamps mislead."""
    handled: bytes | str = loaded
    seen: bytes | str = loaded
    while True:
        await asyncio.sleep(_INTERVAL)
        before = seen
        try:
            seen = read_policy_file(path)
        except OSError as error:
            seen = f"cannot read {path}: {error.strerror}"
        # Half of a file can be a valid policy, so a change must be seen twice.
        if seen == before != handled:
            handled = seen
            live.report(seen if isinstance(seen, str) else await live.load(partial(load_file, seen, path)))
