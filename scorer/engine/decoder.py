"""What the engine needs of a model's context. `scorer.llama.decoder` is the real one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from scorer.identity import Adapter
from scorer.scores import Floats

State = NDArray[np.uint8]


class Feed(NamedTuple):
    token: int
    position: int
    sequences: Sequence[int]
    wants_row: bool


class Decoder(Protocol):
    vocabulary: int
    batch_size: int
    cells: int
    sequences: int
    rewinds: bool  # a sequence can be cut or copied at any position: false for recurrent state
    window: int  # of sliding-window attention, else 0
    is_device: bool  # it leaves the processor free while it decodes

    def grow(self, cells: int) -> None:
        """Empties the context and makes it hold at least this many tokens."""

    def with_small_window_cache(self, cells: int, sequences: int) -> "Decoder":
        """A second decoder, whose windowed layers hold a batch, and a window for each sequence."""

    def rewrite_window(self, sequence: int) -> None:
        """Frees the cells that have left the window, and moves the others to the first cells."""

    def close(self) -> None: ...

    def clear(self, wipe: bool = False) -> None: ...

    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None: ...

    def decode(self, batch: Sequence[Feed]) -> Floats:
        """The wanted rows in batch order, valid until the next call."""

    def sum_of_exps(self, row: Floats, peak: float, scratch: Floats) -> float:
        """The sum of exp(row - peak), on any thread. It may overwrite the scratch row."""

    def copy(self, source: int, target: int, start: int, stop: int) -> None: ...

    def remove(self, sequence: int) -> None: ...

    def save(self, sequence: int) -> State: ...

    def state_size(self, sequence: int) -> int:
        """The bytes that `save` would copy."""

    def restore(self, sequence: int, data: State) -> None: ...

    def positions(self, sequence: int) -> range:
        """The positions that the context really holds for a sequence."""
