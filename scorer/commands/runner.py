"""Runs a command, so that all of them fail, are interrupted and exit in the same way."""

import importlib.util
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NoReturn, TextIO

from scorer.commands.messages import say
from scorer.errors import InputError, ScorerError


class Status(IntEnum):
    DONE = 0
    PARTLY = 1  # the results are written, and a row, a model or a check in them has failed
    REFUSED = 2  # it could not be done, and the message says why
    CRASHED = 3  # on an error that was not foreseen, with its traceback
    INTERRUPTED = 130


def run(
    program: str,
    work: Callable[[], int],
    refusals: tuple[type[Exception], ...] = (ScorerError, OSError),
) -> NoReturn:
    """`work` returns the exit status. `refusals` are the errors whose message says it all."""
    _prepare()
    try:
        status = work()
    except refusals as error:
        for line in f"{program}: {error}".split("\n"):
            say(line)
        status = Status.REFUSED
    except KeyboardInterrupt as interruption:
        notes = dict.fromkeys(getattr(interruption, "__notes__", ()))  # each open journal adds one
        say("; ".join([f"{program}: interrupted", *notes]))
        status = Status.INTERRUPTED
    except Exception:
        traceback.print_exc()
        status = Status.CRASHED
    sys.exit(int(status))


def require(extra: str, *modules: str) -> None:
    if missing := ", ".join(name for name in modules if importlib.util.find_spec(name) is None):
        raise InputError(f"this needs {missing}: install scoreproxy with its extra [{extra}]")


def _prepare() -> None:
    """Lets a run end in order when its terminal goes away, as when an SSH connection drops."""
    if sys.stderr is None:  # it was closed from the start, and child processes need one too
        os.dup2(null := os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
        sys.stderr = os.fdopen(null, "w")
    sys.stderr = _Unfailing(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    own = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        if os.getpid() != own:  # a worker of a library's pool, which expects the signal to end it
            os._exit(128 + number)
        if number != signal.SIGTERM:  # the terminal and the shell each send a hang-up
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for name in ("SIGTERM", "SIGHUP"):  # Windows has no SIGHUP, and `nohup` ignores it
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


class _Unfailing:
    """A stream whose reader may leave. Losing the progress bars must not lose the results."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()
