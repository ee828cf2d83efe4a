"""Worker processes for long jobs, such as parsing a large body or tokenizing a book.

A thread would not do: a long C call holds the GIL or cannot be stopped, and Python keeps the
memory afterwards. Each worker is a pebble pool of one process. So workers start only when they
are needed, and killing one cannot leave a half-written message in another's pipe.
"""

import asyncio
import contextlib
import io
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any, NamedTuple, TypeVar, cast

from pebble import ProcessExpired, ProcessPool

from scorer import system
from scorer.errors import Crashed
from scorer.tasks import in_thread, start_thread
from scorer.worker.process import NO_DEVICES, STALLED

T = TypeVar("T")

_JOBS_OF_ONE_SIZE = 2
_IDLE_SECONDS = 30.0
_PIECE = 2**17  # bytes


class WorkerPool:
    """Only for a program of our own, since each worker imports the main module again."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._idle: dict[ProcessPool, asyncio.TimerHandle] = {}
        self._queues: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_JOBS_OF_ONE_SIZE)
        )

    async def run(self, size: int, function: Callable[..., T], *args: Any) -> T:
        """Jobs are queued by size, so a small one never waits behind a large one."""
        async with self._queues[size.bit_length() // 3]:
            worker = self._take()
            try:
                async with asyncio.timeout(self._timeout):
                    job = await in_thread(_submit, worker, (function, args))
                    outcome = await in_thread(_unpickled, await asyncio.wrap_future(job))
                # pebble keeps a job's arguments and result until the next job.
                worker.schedule(int)
            except BaseException as error:
                start_thread(_kill, worker)
                if isinstance(error, TimeoutError | ProcessExpired | BrokenExecutor | OSError):
                    died = "died, perhaps for lack of memory,"
                    how = STALLED if isinstance(error, TimeoutError) else died
                    raise Crashed(f"a worker process {how} on this large request") from None
                raise
            loop = asyncio.get_running_loop()
            self._idle[worker] = loop.call_later(_IDLE_SECONDS, self._dismiss, worker)
        try:
            if isinstance(outcome, Exception):
                raise outcome
            return cast(T, outcome)
        finally:
            del outcome, job  # an error's traceback holds this frame, which would make a cycle

    def _take(self) -> ProcessPool:
        while self._idle:
            worker, timer = self._idle.popitem()  # the latest, so that the others can expire
            timer.cancel()
            if worker.active:
                return worker
            start_thread(_kill, worker)
        # A worker reads these before any code of ours runs. The first keeps files in the working
        # folder from shadowing a module, and the second spares numpy a pool of threads.
        os.environ.update(PYTHONSAFEPATH="1", OPENBLAS_NUM_THREADS="1")
        context: Any = multiprocessing.get_context("spawn")
        return ProcessPool(1, initializer=_set_up_worker, context=context)

    def _dismiss(self, worker: ProcessPool) -> None:
        del self._idle[worker]
        start_thread(_kill, worker)


def _kill(worker: ProcessPool) -> None:
    worker.stop()  # type: ignore[no-untyped-call]
    worker.join()


class _Piece(NamedTuple):
    """Pickling one runs Python code, so the event loop gets the GIL between two of them."""

    data: bytes


class _Pickle(deque[_Piece]):
    """A file that holds a pickle in pieces. pebble would copy a large one whole, with the GIL."""

    def write(self, data: Any) -> None:
        view = memoryview(data)
        self.extend(_Piece(bytes(view[at : at + _PIECE])) for at in range(0, len(view), _PIECE))


class _Reader(io.RawIOBase):
    def __init__(self, pieces: _Pickle) -> None:
        self._pieces = pieces

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pieces.popleft().data if self._pieces else b""
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        if size < len(data):
            self._pieces.appendleft(_Piece(data[size:]))
        return size


def _pickled(value: object) -> _Pickle:
    pickle.dump(value, pieces := _Pickle(), pickle.HIGHEST_PROTOCOL)
    return pieces


def _unpickled(pieces: _Pickle) -> Any:
    return pickle.load(io.BufferedReader(_Reader(pieces), _PIECE))


def _submit(worker: ProcessPool, call: object) -> Future[_Pickle]:
    return worker.schedule(_outcome, [_pickled(call)])


def _outcome(call: _Pickle) -> _Pickle:
    """An error is returned and not raised, so that it cannot be taken for a worker's death."""
    function, args = _unpickled(call)
    try:
        return _pickled(function(*args))
    except Exception as error:
        error.add_note(traceback.format_exc())
        return _pickled(error)


def _set_up_worker() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's handler waits for C calls to return
    threading.Thread(target=exit_with_parent, daemon=True).start()
    system.give_way(niceness=5)
    os.environ.update(NO_DEVICES)
    with contextlib.suppress(OSError):
        os.chdir("/")  # ggml looks for plug-ins in the working folder
