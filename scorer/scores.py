"""Per-token scores, from which every reply format is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]

# Stands for the logarithm of zero, which JSON cannot hold.
LOWEST_LOGPROB = -9999.0
UNKNOWN_RANK = 0  # it was not asked for, or llama-server did not show it


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Entry(NamedTuple):
    """A token with its score and the likeliest tokens at its position, best first."""

    token: int
    logprob: float | None = None
    rank: int | None = None
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Scores:
    """Many entries, stored as arrays since those are cheap to send between processes."""

    tokens: Ids
    logprobs: Floats
    ranks: Ids
    top_tokens: Ids
    top_logprobs: Floats

    @classmethod
    def blank(cls, tokens: Ids, top: int) -> "Scores":
        ids = np.zeros((len(tokens), top), np.int32)
        values = ids.astype(np.float32)
        return cls(tokens.copy(), np.zeros(len(tokens), np.float32), tokens * 0, ids, values)

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def logprob(self) -> float:
        return float(sum(self.logprobs.tolist()))

    @property
    def is_greedy(self) -> bool:
        return bool((self.ranks == 1).all())

    def entries(self, start: int = 0, stop: int | None = None) -> list[Entry]:
        part = slice(start, stop)
        columns = (self.tokens, self.logprobs, self.ranks, self.top_tokens, self.top_logprobs)
        return [
            Entry(token, logprob, rank or None, list(zip(ids, values, strict=True)))
            for token, logprob, rank, ids, values in zip(
                *(column[part].tolist() for column in columns), strict=True
            )
        ]
