"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scorer.identity import Adapter, FileVersion
from scorer.scores import Floats, Ids, Scores

# Called in the scoring process for each scored token, with its index among the scored tokens, the
# logits that predict it, and their log-sum-exp. The logits are only valid during the call.
RowReader = Callable[[int, Floats, float], object]
NO_TOKEN = -1  # pads a row of `Span.named`, and scores -inf


class Draws(NamedTuple):
    """Asks to sample the token after a span, once for each random number in `uniforms`."""

    temperature: float
    uniforms: tuple[float, ...]
    banned: tuple[int, ...] = ()


class Image(NamedTuple):
    data: bytes  # a file that llama.cpp can read
    digest: str


class Span(NamedTuple):
    """A sequence of tokens. Those from index `first` on are scored; `first` is at least 1.

    `named` has a row for each scored token: other tokens to score in its place, however unlikely.
    """

    tokens: Ids
    first: int
    draws: Draws | None = None
    reader: RowReader | None = None
    named: Ids | None = None

    @classmethod
    def of(cls, ids: Sequence[int], first: int) -> "Span":
        return cls(np.array(ids, np.int32), first)

    def naming(self, tokens: Sequence[int]) -> "Span":
        """This span, with these tokens named at every scored position."""
        rows = np.tile(np.array(tokens, np.int32), (len(self.tokens) - self.first, 1))
        return self._replace(named=rows if tokens else None)

    def named_at(self, row: int) -> list[int]:
        named = [] if self.named is None else self.named[row].tolist()
        return [token for token in named if token != NO_TOKEN]

    def blank_named(self) -> Floats:
        shape = (len(self.tokens) - self.first, 0) if self.named is None else self.named.shape
        return np.full(shape, -np.inf, np.float32)


@dataclass(frozen=True)
class Work:
    """A scoring command. Its result is one `Scored` for each span."""

    spans: list[Span]
    top: int = 0
    use_cache: bool = True
    adapters: tuple[Adapter, ...] = ()
    counted: bool = True  # the proxy's own checks stay out of `tokens_decoded`
    bulk: bool = False  # part of a long run, so throughput matters more than latency
    ranks: bool = True  # if False, a rank other than 1 may be left unknown, which saves time
    exclusive: bool = False  # waits for earlier exclusive work, unless scores repeat in any batch
    # By image token. If there are any, every span has one, before the token at `first - 1`.
    images: Mapping[int, Image] = field(default_factory=dict)
    projector: FileVersion | None = None  # the local engine adds these two for its processes
    max_length: int = 0  # of a span with its images expanded


class Trial(NamedTuple):
    """Scores a little work under other settings, in a temporary libllama context."""

    work: Work
    changes: dict[str, object]
    batch_size: int


class Sampling(NamedTuple):
    """Asks for `sequences` of `length` tokens, each drawn at temperature 1 after `start`."""

    start: int
    sequences: int
    length: int
    banned: tuple[int, ...]
    adapters: tuple[Adapter, ...] = ()


class Scored(NamedTuple):
    scores: Scores
    drawn: Scores
    cached_tokens: int
    named: Floats  # the score of each of `Span.named`
    row_values: list[object]  # what `Span.reader` made of each row
    added_positions: int = 0  # how much longer the span was with its image tokens expanded


# Receives the results of some spans, by index, before the whole work is done.
OnPart = Callable[[Mapping[int, Scored]], None]


class Part(NamedTuple):
    """Finished spans by index, sent early. The final `Reply` has None in their places."""

    id: int
    results: dict[int, Scored]


class Reply(NamedTuple):
    """The result of a command, or the `ScorerError` that it ended in."""

    id: int
    value: object
