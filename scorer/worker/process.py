"""Starts a child process, sends it calls, and kills it if it stops making progress."""

import asyncio
import contextlib
import copy
import itertools
import logging
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Mapping

from scorer import system
from scorer.model import Progress
from scorer.options import VARIABLE_PREFIX, ScorerOptions
from scorer.tasks import spawn
from scorer.work import OnPart, Part, Reply, Scored
from scorer.worker.messages import GREETING, HEADER, Call, Cancel, Phase, frame

_BAD_BUILD = (
    " (llama-cpp-python was built for another processor, or by a GCC that breaks its AMX code; "
    "docs/installing.md says how to build it again)"
)

log = logging.getLogger(__name__)

_CHILD_DEFAULTS = {
    "GGML_NO_BACKTRACE": "1",  # an abort would otherwise start a debugger
    # By default idle OpenMP threads spin for milliseconds, and starve llama-server's.
    "GOMP_SPINCOUNT": "10000",
    "OPENBLAS_NUM_THREADS": "1",  # numpy's pool is never used
}
# For a process that needs no GPU. A GPU build would otherwise take memory on each as it starts.
NO_DEVICES = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_DISABLE_VULKAN": "1",
    "GGML_METAL_DEVICES": "0",
}
STALLED = "made no progress within scorer.stall_timeout"


class Died(Exception):
    """The child has ended. The message says how."""


class Process:
    def __init__(self, options: ScorerOptions, on_progress: Callable[[Progress], None]) -> None:
        self.hello: object = None  # what the child answered once it had loaded
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._options = options
        self._stall_timeout = options.settings.stall_timeout
        self._on_progress = on_progress
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[object]] = {}
        self._parts: dict[int, dict[int, Scored]] = {}
        self._on_part: dict[int, OnPart | None] = {}
        self._deadline: float | None = None
        self._stalled = False
        self._check_interval = min(self._stall_timeout / 4, options.settings.load_timeout / 4, 5)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def hit_illegal_instruction(self) -> bool:
        return self._process.returncode == -signal.SIGILL

    async def start(self, module: str, variables: Mapping[str, str]) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(VARIABLE_PREFIX)}
        # With -P and the root folder, the user's files cannot shadow a module or a ggml plug-in.
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=2**24,
            env={**_CHILD_DEFAULTS, **environment, **variables},
            cwd="/",
            **system.OWN_PROCESS_GROUP,
        )
        assert self._process.stdin and self._process.stdout
        self._writer = self._process.stdin
        spawn(self._listen(self._process.stdout))
        spawn(self._watch())
        try:
            self.hello = await self._exchange(0, self._options, self._options.settings.load_timeout)
        except BaseException:
            await self.kill()
            raise

    async def call(self, command: object, on_part: OnPart | None = None) -> object:
        id = next(self._ids)
        self._on_part[id] = on_part
        try:
            return await self._exchange(id, Call(id, command), self._stall_timeout)
        except asyncio.CancelledError:
            if not self._writer.is_closing():
                self._writer.write(frame(Cancel(id)))
            raise
        finally:
            del self._on_part[id]

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.shield(self.ended)

    async def _exchange(self, id: int, message: object, timeout: float) -> object:
        if self.ended.done():
            raise Died(self.ended.result())
        reply = self._pending[id] = asyncio.get_running_loop().create_future()
        parts = self._parts[id] = {}
        self._deadline = self._deadline or time.monotonic() + timeout
        self._writer.write(frame(message))
        try:
            value = await reply
        finally:
            del self._pending[id], self._parts[id]
        if parts and isinstance(value, list):
            return [parts.get(index, result) for index, result in enumerate(value)]
        if isinstance(value, Exception):
            # Raising `value` itself would form a cycle: its traceback holds this frame.
            raise copy.copy(value)
        return value

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            await reader.readuntil(GREETING)
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._take(pickle.loads(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, OSError):
            pass
        except Exception:  # as when the package was upgraded while we run
            log.exception("cannot read a message from process %d", self.pid)
            self._writer.close()  # the child then exits
        status = await self._process.wait()
        self._writer.close()
        if self._stalled:
            reason = STALLED
            if self.hello is None:
                reason = "took longer than scorer.load_timeout"
        elif status < 0:
            reason = f"was ended by {signal.Signals(-status).name}"
            reason += _BAD_BUILD if self.hit_illegal_instruction else ""
        else:
            reason = f"exited with status {status}"
        self.ended.set_result(reason)
        for reply in self._pending.values():
            if not reply.done():
                reply.set_result(Died(reason))

    def _take(self, message: Progress | Phase | Part | Reply) -> None:
        if isinstance(message, Phase):
            log.info("scorer %s is %s", self.pid, message.description)
            return
        if isinstance(message, Progress):
            self._on_progress(message)
        elif isinstance(message, Part):
            self._parts.get(message.id, {}).update(message.results)
            if on_part := self._on_part.get(message.id):
                on_part(message.results)
        elif (reply := self._pending.get(message.id)) and not reply.done():
            reply.set_result(message.value)
        waiting = any(not reply.done() for reply in self._pending.values())
        self._deadline = time.monotonic() + self._stall_timeout if waiting else None

    async def _watch(self) -> None:
        while not self.ended.done():
            await asyncio.wait([self.ended], timeout=self._check_interval)
            if self._deadline and time.monotonic() > self._deadline:
                self._stalled = True
                await self.kill()
