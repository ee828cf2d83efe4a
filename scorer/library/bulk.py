"""The library's face for this package's own commands. It is not part of the documented API."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Concatenate, ParamSpec, TypeVar

from scorer.library.scorer import Scorer
from scorer.options import ScorerInfo
from scorer.text.vocabulary import Tokenizer
from scorer.work import Scored, Span, Work

P = ParamSpec("P")
T = TypeVar("T")

_IN_FLIGHT = 2  # so that the scorer never waits for the next


class BulkScorer(Scorer):
    def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a module's function in the tokenizing process."""
        return self._loop.run(self._model.apply(rule, *args, **kwargs))

    def load(self) -> ScorerInfo:
        return self._loop.run(self._model.load())

    def read(self, batches: Iterable[list[Span]]) -> Iterator[list[Scored]]:
        """The results of each batch, in order, for spans that share nothing and are read once."""
        in_flight: deque[Future[list[Scored]]] = deque()
        try:
            for spans in batches:
                work = Work(spans, bulk=True, use_cache=False, adapters=self.adapters)
                in_flight.append(self._loop.submit(self._model.score(work)))
                if len(in_flight) == _IN_FLIGHT:
                    yield in_flight[0].result()
                    in_flight.popleft()
            for future in in_flight:
                yield future.result()
        finally:
            for future in in_flight:
                future.cancel()
