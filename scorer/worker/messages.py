"""The messages between a child process and its parent, apart from those in `scorer.work`.

The parent first sends the options. The child answers with the `Reply` of id 0 once it has loaded.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

GREETING = b"\0scoreproxy\0"  # the parent skips whatever the child's imports print before this
HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    # Pickle is safe here: both ends are ours, on pipes that nobody else holds.
    # Protocol 5 would give each small array four more objects for the garbage collector to walk.
    payload = pickle.dumps(message, protocol=4)
    return HEADER.pack(len(payload)) + payload


class Call(NamedTuple):
    id: int
    command: object


class Cancel(NamedTuple):
    id: int


class Phase(NamedTuple):
    """A step of loading has begun."""

    description: str


class Apply(NamedTuple):
    """Asks for `rule(tokenizer, *args, **kwargs)`."""

    rule: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int  # a rough measure of the work, in characters of text
    budget: float  # the most characters that it may tokenize


class OverBudget(Exception):
    """An `Apply` needs more tokenizing than its budget."""
