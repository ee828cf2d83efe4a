"""Runs a long computation in a fork, since in a thread its C calls would still hold up the loop."""

import contextlib
import gc
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from proxy.http.errors import ApiError
from scorer.tasks import SizeClasses, in_thread
from scorer.worker.channel import give_way

T = TypeVar("T")

_slots = SizeClasses(width=2)


async def in_fork(function: Callable[[], T], size: int) -> T:
    """`function` may use no file, lock or thread. The fork ends if its caller is cancelled."""
    async with _slots.for_size(size):
        reading, writing = os.pipe()
        try:
            if (pid := os.fork()) == 0:
                _answer(function, writing)
        except OSError as error:
            os.close(reading)
            raise _failure(error.strerror) from None
        finally:
            os.close(writing)
        try:
            return cast(T, await in_thread(_receive, reading))
        finally:
            os.kill(pid, signal.SIGKILL)
            in_thread(os.waitpid, pid, 0)


def _answer(function: Callable[[], object], pipe: int) -> NoReturn:
    try:
        gc.disable()
        signal.set_wakeup_fd(-1)
        # A copy of a socket would keep its connection open.
        os.closerange(3, pipe)
        os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
        give_way()
        try:
            value = function()
        except ApiError as error:
            value = error
        except Exception as error:
            value = RuntimeError("".join(traceback.format_exception(error)))
        with open(pipe, "wb") as stream:
            pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)
    finally:
        os._exit(0)


def _receive(pipe: int) -> object:
    # Pickle reads in frames, and the loop runs between two of them.
    with open(pipe, "rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
        if isinstance(value := pickle.load(stream), Exception):
            try:
                raise value
            finally:
                del value  # the traceback holds this frame
        return value
    raise _failure("probably for lack of memory")


def _failure(cause: str | None) -> ApiError:
    return ApiError(503, f"scoreproxy could not read this large body: {cause}", retry_after=5)
