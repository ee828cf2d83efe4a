"""Lets a run end in order when its terminal goes away, as when an SSH connection drops."""

import os
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO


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


def prepare() -> None:
    if sys.stderr is None:  # it was closed from the start, and child processes need one too
        os.dup2(null := os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
        sys.stderr = os.fdopen(null, "w")
    sys.stderr = _Unfailing(sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    hang_up = getattr(signal, "SIGHUP", None)  # Windows has none, and `nohup` ignores it
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:
        signal.signal(hang_up, _interrupt_once)


def _interrupt_once(number: int, frame: object) -> None:
    """The terminal and the shell each send one, and the second would interrupt the writing."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
