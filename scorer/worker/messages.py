"""What a child process and its parent say to each other, beside `scorer.work`.

The first message is the options, and the `Reply` with id 0 answers it.
"""

import math
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    # Pickle is safe here: both ends are ours, on a socket pair that nobody else holds.
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(payload)) + payload


class _Pieces(list[bytes]):
    """A file for pickle, which writes in frames. Other threads may run between two of them."""

    def __init__(self, room: float) -> None:
        self._room = room

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise OverflowError
        self.append(bytes(data))


def pickled(message: object, limit: float = math.inf) -> list[bytes]:
    """In pieces. Empty if there would be more than `limit` bytes, which is found out early."""
    pieces = _Pieces(limit)
    try:
        pickle.dump(message, pieces, pickle.HIGHEST_PROTOCOL)
    except OverflowError:
        return []
    return pieces


class Call(NamedTuple):
    id: int
    command: object


class Cancel(NamedTuple):
    id: int


class Progress(NamedTuple):
    """Sent after every step, so it is also the scorer's sign of life."""

    decoded: int
    decode_seconds: float
    cache_bytes: int


class Phase(NamedTuple):
    """A part of loading has begun."""

    description: str


class Apply(NamedTuple):
    """A tokenizer command: a function of `scorer.text`, called with the tokenizer first."""

    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Fork(NamedTuple):
    """A tokenizer command: a copy of the process is to answer on the socket just handed over."""


class TooSlow(NamedTuple):
    """The tokenizer's answer to a command that must be sent to a fork."""
