"""More of the library, for this package's own commands. It is not part of the documented API."""

from collections.abc import Callable, Iterable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from scorer.errors import Unsupported
from scorer.library.scorer import Scorer
from scorer.options import ScorerInfo
from scorer.text import windows
from scorer.text.vocabulary import Tokenizer
from scorer.work import Draws, Scored, Span, Trial, Work

P = ParamSpec("P")
T = TypeVar("T")


class BulkScorer(Scorer):
    @property
    def has_whole_rows(self) -> bool:
        return self._model.capabilities.whole_rows

    @property
    def start_token(self) -> int:
        return windows.start_token(self.vocabulary)

    def load(self) -> ScorerInfo:
        return self._loop.run(self._model.load())

    def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a module-level function with the tokenizer, in the process that holds it."""
        return self._loop.run(self._model.apply(rule, *args, **kwargs))

    def read(self, batches: Iterable[list[Span]], top: int = 0) -> Iterator[list[Scored]]:
        """The results of each batch, in order, for spans that share nothing and are read once."""
        works = (self._once(spans, top) for spans in batches)
        return self._loop.run_ahead(
            map(self._model.score, works), self._model.capabilities.replicas
        )

    def try_out(self, spans: list[Span], batch: int) -> list[Scored]:
        """Reads a few spans in batches of this size, with the weights that are already loaded."""
        return self._loop.run(self._model.score(Trial(self._once(spans), {}, batch)))

    def sample(
        self, count: int, length: int, banned: tuple[int, ...], on_tokens: Callable[[int], object]
    ) -> list[list[int]]:
        """Draws sequences at temperature 1, with a fixed seed. Each follows BOS, or else EOS."""
        uniforms = np.random.default_rng(0).random((count, length)).tolist()
        sequences = [[self.start_token] for _ in range(count)]
        # More sequences at once than the KV cache holds would be copied in and out at each step.
        settings = self.options.settings
        height = max((settings.initial_context - 2 * settings.batch_size) // length, 1)
        for first in range(0, count, height):
            some = range(count)[first : first + height]
            for step in range(length):
                draws = (Draws(1.0, (uniforms[n][step],), banned) for n in some)
                spans = [
                    Span.of(sequences[n], step + 1)._replace(draws=draw)
                    for n, draw in zip(some, draws, strict=True)
                ]
                results = self._loop.run(self._model.score(Work(spans, adapters=self.adapters)))
                for n, result in zip(some, results, strict=True):
                    sequences[n].append(int(result.drawn.tokens[0]))
                on_tokens(len(some))
        return [sequence[1:] for sequence in sequences]

    def require_same_model(self) -> None:
        """Raises if the model has changed since it was opened, as scoring would."""
        self._loop.run(self._model.score(Work([])))

    def _once(self, spans: list[Span], top: int = 0) -> Work:
        if not self.has_whole_rows and any(span.reader for span in spans):
            raise Unsupported("this needs the logits of the whole vocabulary, which are not known")
        return Work(spans, top, False, self.adapters, bulk=True, ranks=False, exclusive=True)
