"""One JSON object a line on stderr. A thread writes them, so a reader that stalls holds up no review."""

import atexit
import contextlib
import json
import logging
import os
import threading
import time
from collections import deque
from datetime import UTC, datetime

import orjson

from webhook.scheduling.names import Json

_MOST_WAITING = 5000
_INTERVAL = 0.05
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}

_waiting: deque[Json] = deque(maxlen=_MOST_WAITING)
_dropped = 0


def write(level: str, message: str, facts: Json) -> None:
    """For the line of each review, where a LogRecord would cost a tenth of the whole."""
    global _dropped
    _dropped += len(_waiting) == _MOST_WAITING
    _waiting.append({"time": datetime.now(UTC), "level": level, "message": message, **facts})


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        facts = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and record.exc_info[1]:
            facts["traceback"] = logging.Formatter().formatException(record.exc_info)
        write(record.levelname.lower(), record.getMessage(), facts)


def start(level: str) -> None:
    # Libraries log at debug what they send, which may hold a credential.
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelName(level.upper())), handlers=[_Handler()]
    )
    logging.getLogger("webhook").setLevel(level.upper())
    logging.captureWarnings(True)
    ending = threading.Event()
    writer = threading.Thread(target=_keep_writing, args=(ending,), name="logs", daemon=True)
    writer.start()
    atexit.register(writer.join, 1)
    atexit.register(ending.set)


def _keep_writing(ending: threading.Event) -> None:
    reported = 0
    while not ending.is_set():
        time.sleep(_INTERVAL)
        if (dropped := _dropped) > reported and len(_waiting) < _MOST_WAITING:
            write("warning", "log lines were dropped, as stderr was not read", {"lines": dropped - reported})
            reported = dropped
        _flush()
    _flush()


def _flush() -> None:
    data = bytearray()
    for _ in range(len(_waiting)):
        data += _line(_waiting.popleft())  # One at a time: orjson gives even a short line a large buffer.
    with contextlib.suppress(OSError):
        while data:
            del data[: os.write(2, data)]


def _line(entry: Json) -> bytes:
    try:
        return orjson.dumps(entry, default=str, option=_OPTIONS)
    except TypeError:  # a lone surrogate, as in a file name that is not UTF-8
        return json.dumps(entry, default=str).encode() + b"\n"
