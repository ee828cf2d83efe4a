"""Gives the memory of large requests back to the system."""

import asyncio
import ctypes
import gc

_LARGE = 2**20  # bytes of a body or a reply
_DELAY = 1.0

# glibc keeps freed memory unless it is told otherwise. Other allocators lack these calls.
_libc = ctypes.CDLL(None)
_trim = getattr(_libc, "malloc_trim", lambda _: 0)
_set_option = getattr(_libc, "mallopt", lambda _, __: 0)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Sweeper:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        _set_option(_M_MMAP_THRESHOLD, _LARGE)
        _set_option(_M_TRIM_THRESHOLD, 2 * _LARGE)
        gc.freeze()  # what start-up has made would only slow each collection

    def after_request(self, size: int) -> None:
        if size > _LARGE and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        gc.collect()  # a failed or cancelled task is a cycle, and holds the frames of its request
        _trim(0)
