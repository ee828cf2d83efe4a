"""Keeps a child process available: starts it on demand, restarts it, and stops it when idle."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from scorer.errors import Crashed, LoadError, NoLayerFits, ScorerError, Unavailable, Unscorable
from scorer.model import Progress
from scorer.options import ScorerOptions
from scorer.tasks import spawn
from scorer.work import OnPart
from scorer.worker.process import NO_DEVICES, Died, Process

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 30.0
_LONGEST_WAIT = 2.0  # a request waits through a back-off up to this long, and is refused beyond
_STEADY_AFTER = 60.0  # a process that ran this long resets the back-off


@dataclass
class Supervisor:
    name: str
    module: str
    options: ScorerOptions
    variables: dict[str, str]  # for its environment
    idle_timeout: float | None
    on_start: Callable[[object], None] = lambda hello: None
    on_progress: Callable[[Progress], None] = lambda progress: None
    on_crash: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.was_stopped = False  # on purpose
        self.load_seconds: float | None = None  # of its latest start
        self._process: Process | None = None
        self._starting: asyncio.Task[Process] | None = None
        self._calls = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._retrying = asyncio.Lock()
        self._delay = 0.0
        self._not_before = 0.0
        self._failure: ScorerError | None = None
        self._repacking_crashed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_running(self) -> bool:
        return bool(self._process or (self._starting and not self._starting.done()))

    async def ready(self) -> object:
        """What the process said once it had loaded."""
        return (await self._running()).hello

    async def call(self, command: object, on_part: OnPart | None = None) -> object:
        """If the process dies meanwhile, the command is tried once more in a new one."""
        self._calls += 1
        try:
            try:
                return await self._attempt(command, on_part)
            except Died:
                # Retries run one at a time. Otherwise the input that killed the process would
                # kill it again, and make the retries of innocent requests fail too.
                async with self._retrying:
                    return await self._attempt(command, on_part)
        except Died as death:
            message = f"the {self.name} {death}, twice, while it worked on this request"
            raise Crashed(message, retry_after=1) from None
        finally:
            self._calls -= 1
            self._restart_idle_timer()

    async def stop(self) -> None:
        self.was_stopped = True
        if self._starting and not self._starting.done():
            self._starting.cancel()
            await asyncio.wait([self._starting])
        elif self._starting:
            self._starting = None  # the task's result would keep the vocabulary in memory
        if process := self._process:
            self._process = None
            await process.kill()

    def set_idle_timeout(self, seconds: float | None) -> None:
        if seconds != self.idle_timeout:
            self.idle_timeout = seconds
            self._restart_idle_timer()

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.idle_timeout is not None:
            self._idle_timer = asyncio.get_running_loop().call_later(
                self.idle_timeout, lambda: spawn(self._stop_if_idle())
            )

    async def _stop_if_idle(self) -> None:
        if self._process and not self._calls:
            log.info("unloading the idle %s", self.name)
            await self.stop()

    async def _attempt(self, command: object, on_part: OnPart | None) -> object:
        result = await (await self._running()).call(command, on_part)
        self._delay = 0.0
        return result

    async def _running(self) -> Process:
        if self._process:
            return self._process
        wait = self._not_before - time.monotonic()
        if self._failure and wait > 0:
            raise self._failure.with_traceback(None)
        if wait > _LONGEST_WAIT:
            message = f"the {self.name} keeps failing and is being restarted"
            raise Unavailable(message, retry_after=math.ceil(wait))
        starting = self._start_soon()
        await asyncio.wait([starting])
        if starting.cancelled():
            raise Unavailable(f"the {self.name} was unloaded meanwhile", retry_after=1)
        return starting.result()

    def _start_soon(self) -> asyncio.Task[Process]:
        if self._starting is None or self._starting.done():
            self._starting = spawn(self._start())
        return self._starting

    async def _start(self, no_layer_fits: str = "") -> Process:
        self.was_stopped = False
        await asyncio.sleep(self._not_before - time.monotonic())
        options = replace(
            self.options, repacking_crashed=self._repacking_crashed, no_layer_fits=no_layer_fits
        )
        process, started = Process(options, self.on_progress), time.monotonic()
        try:
            await process.start(self.module, self.variables | (NO_DEVICES if no_layer_fits else {}))
        except NoLayerFits as warning:
            return await self._start(str(warning))
        except ScorerError as error:
            raise self._note_failure(error) from None
        except (Died, OSError) as death:
            if isinstance(death, Died) and self._gives_up_repacking(process):
                return await self._start(no_layer_fits)
            message = f"the {self.name} {death} while loading; see the log, and the free memory"
            raise self._note_failure(LoadError(message)) from None
        self._process, self._failure = process, None
        self.load_seconds = time.monotonic() - started
        process.ended.add_done_callback(lambda _: self._note_end(process, started))
        self.on_start(process.hello)
        self._restart_idle_timer()
        return process

    def _note_end(self, process: Process, started: float) -> None:
        if process is not self._process:  # it was stopped on purpose
            return
        log.error("the %s %s; restarting it", self.name, process.ended.result())
        self._process = None
        self.on_crash()
        self._gives_up_repacking(process)
        if time.monotonic() - started > _STEADY_AFTER:
            self._delay = 0.0
        self._back_off(_FIRST_DELAY)
        self._start_soon()

    def _gives_up_repacking(self, dead: Process) -> bool:
        """GCC 12 breaks llama.cpp's AMX kernels, which only repacked weights use."""
        if self._repacking_crashed or not self.options.settings.repack:
            return False
        self._repacking_crashed = dead.hit_illegal_instruction
        return self._repacking_crashed

    def _note_failure(self, failure: ScorerError) -> ScorerError:
        log.error("%s", failure)
        self._failure = failure
        self._back_off(math.inf if isinstance(failure, Unscorable) else _LONGEST_WAIT)
        return failure

    def _back_off(self, at_least: float) -> None:
        self._delay = max(at_least, min(2 * self._delay, _LONGEST_DELAY))
        self._not_before = time.monotonic() + self._delay
