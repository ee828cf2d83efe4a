"""What a child process and its parent say to each other, beside `scorer.work`.

The first message is the options, and the `Reply` with id 0 answers it.
"""

import math
import pickle
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

HEADER = struct.Struct("!Q")
_BYTES_OF_TEXT_PER_ID = 0.5  # ids need only be checked and copied


def frame(message: object) -> bytes:
    # Pickle is safe here: both ends are ours, on a socket pair that nobody else holds.
    # Protocol 5 would give each small array four more objects, which the collector then walks.
    payload = pickle.dumps(message, protocol=4)
    return HEADER.pack(len(payload)) + payload


class _Pieces(list[bytes]):
    """A file for pickle, which writes in frames. Other threads may run between two of them."""

    def __init__(self, room: float) -> None:
        self.room = room

    def spend(self, amount: float) -> None:
        self.room -= amount
        if self.room < 0:
            raise OverflowError

    def write(self, data: Any) -> None:
        self.spend(memoryview(data).nbytes)
        self.append(bytes(data))


def pickled(message: object, limit: float = math.inf) -> list[bytes]:
    """In pieces. Empty if it is more work than `limit` bytes of text, which is found out early."""
    pieces = _Pieces(limit)

    def discounted(ids: "array[int]") -> Any:
        pieces.spend(len(ids) * _BYTES_OF_TEXT_PER_ID)
        pieces.room += len(ids) * ids.itemsize
        return ids.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    pickler = pickle.Pickler(pieces, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {array: discounted}
    try:
        pickler.dump(message)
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
