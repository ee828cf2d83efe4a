"""What a child process and its parent say to each other, beside `scorer.work`.

The first message is the options, and the `Reply` with id 0 answers it.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    # Pickle is safe here: both ends are ours, on a socket pair that nobody else holds.
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(payload)) + payload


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


class Step(NamedTuple):
    """A part of loading has begun."""

    description: str


class Apply(NamedTuple):
    """A tokenizer command: a function of `scorer.text`, called with the tokenizer first."""

    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
