"""What the engine needs from a model and its KV cache. `scorer.llama.decoder` is the real one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from scorer.identity import Adapter
from scorer.scores import Floats

State = NDArray[np.uint8]  # a sequence's KV or recurrent state, copied to host memory


class BatchToken(NamedTuple):
    token: int
    position: int
    sequences: Sequence[int]
    wants_row: bool  # whether to compute the row of logits that follows it


class Decoder(Protocol):
    vocabulary: int
    batch_size: int
    cells: int  # how many tokens the KV cache can hold, over all sequences
    sequences: int  # how many sequence ids there are
    is_recurrent: bool  # some layer has a recurrent state, so a sequence can only be copied whole
    window: int  # the width of sliding-window attention, or 0
    is_device: bool  # a GPU does all the decoding, so the CPU is free meanwhile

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

    def decode(self, batch: Sequence[BatchToken]) -> Floats:
        """Returns the wanted rows of logits in batch order. The next call overwrites them.

        If this or `save` fails, the KV cache may be empty afterwards.
        """

    def sum_of_exps(self, row: Floats, peak: float, scratch: Floats) -> float:
        """Returns the sum of exp(row - peak). It is thread-safe, and may overwrite `scratch`."""
