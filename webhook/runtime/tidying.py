"""Gives back the memory of broken connections and of work that is over."""

import asyncio
import ctypes
import gc

_INTERVAL = 60.0


async def keep_tidy() -> None:
    """Without this, a process grows by about 0.1 MiB a minute on a cluster whose links sometimes break.

    A connection that has failed stays in a reference cycle with its large buffers. It is old by then, and
    Python looks at old objects only after very many new ones. And the C library keeps pages that are freed.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
    while True:
        await asyncio.sleep(_INTERVAL)
        gc.collect()
        if trim:
            trim(0)
