"""What the engine needs from a model and its KV cache. `scorer.llama.decoder` is the real one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from scorer.identity import Adapter
from scorer.scores import Floats, Ids

State = NDArray[np.uint8]  # a sequence's KV or recurrent state, copied to host memory


class BatchToken(NamedTuple):
    token: int
    position: int
    sequences: Sequence[int]
    wants_row: bool  # whether to compute the row of logits that follows it


class Rows(NamedTuple):
    """The logits of a batch, and what a device has worked out for each row, if it has."""

    logits: Floats
    best: Ids | None = None  # a likeliest token
    normalisers: NDArray[np.float64] | None = None  # the log-sum-exp; only given if all are finite


class Decoder(Protocol):
    vocabulary: int
    batch_size: int
    most_rows: int  # how many tokens of a batch may want a row
    cells: int  # how many tokens the KV cache can hold, over all sequences
    sequences: int  # how many sequence ids there are
    is_recurrent: bool  # some layer has a recurrent state, so a sequence can only be copied whole
    has_attention: bool  # without it, only sequences with consecutive ids share a pass
    window: int  # the width of sliding-window attention, or 0
    is_device: bool  # GPUs decode, so a pass costs much, a token little, and the CPU is free

    def grow(self, cells: int) -> None:
        """Replaces the KV cache with an empty one of at least this many cells."""

    def with_small_window_cache(self, cells: int, sequences: int) -> "Decoder":
        """Makes a decoder whose windowed layers hold only a batch and one window per sequence."""

    def compact_window(self, sequence: int) -> None:
        """Frees the cells that have left the window, and moves the rest to the cache's start."""

    def close(self) -> None: ...
    def clear(self, wipe: bool = False) -> None: ...
    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None: ...
    def remove(self, sequence: int) -> None: ...
    def save(self, sequence: int) -> State: ...
    def state_size(self, sequence: int) -> int: ...
    def restore(self, sequence: int, data: State) -> None: ...

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Lets the target sequence share the source's cells at these positions. No data moves."""

    def positions(self, sequence: int) -> range:
        """Asks the KV cache which positions it really holds for this sequence."""

    def decode(self, batch: Sequence[BatchToken]) -> None:
        """Starts a batch. On a device it returns early, and the KV cache already lists the tokens.

        If this, `rows` or `save` fails, the KV cache may be empty afterwards.
        """

    def rows(self) -> Rows:
        """Waits for the batch, and returns its wanted rows. The next `decode` overwrites them."""

    def sum_of_exps(self, row: Floats, peak: float, scratch: Floats) -> float:
        """Returns the sum of exp(row - peak). It is thread-safe, and may overwrite `scratch`."""
