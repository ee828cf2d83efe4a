"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scorer.identity import Adapter
from scorer.scores import Floats, Ids, Scores

# Takes a token's index among the scored ones, the logits that predict it and their log-sum-exp,
# in the scoring process. The logits are only valid during the call.
RowReader = Callable[[int, Floats, float], object]


class Draws(NamedTuple):
    """Samples of the token after a span: one for each uniform number in [0, 1)."""

    temperature: float
    uniforms: tuple[float, ...]
    banned: tuple[int, ...] = ()


class Span(NamedTuple):
    """Tokens, of which those from index `first` (at least 1) on are to be scored."""

    tokens: Ids
    first: int
    draws: Draws | None = None
    reader: RowReader | None = None

    @classmethod
    def of(cls, ids: Sequence[int], first: int) -> "Span":
        return cls(np.array(ids, np.int32), first)


@dataclass(frozen=True)
class Work:
    """A scoring command. Its result is one `Scored` for each span."""

    spans: list[Span]
    top: int = 0
    use_cache: bool = True
    adapters: tuple[Adapter, ...] = ()
    counted: bool = True  # the proxy's own checks stay out of `tokens_decoded`
    named: tuple[int, ...] = ()  # tokens to score at every scored position, however unlikely
    bulk: bool = False  # worth large batches, whatever the length of its spans


class Trial(NamedTuple):
    """Short work to be done under changed settings, in a context of its own."""

    work: Work
    changes: dict[str, object]
    batch_size: int


class Scored(NamedTuple):
    scores: Scores
    drawn: Scores
    cached_tokens: int
    named: Floats  # a row for each of `scores`, a column for each of `Work.named`
    row_values: list[object]  # what `Span.reader` made of each row


class Part(NamedTuple):
    """Results that come ahead of their `Reply`, by their spans' indices. It has None for them."""

    id: int
    results: dict[int, Scored]


class Reply(NamedTuple):
    """The result of a command, or the `ScorerError` that it ended in."""

    id: int
    value: object
