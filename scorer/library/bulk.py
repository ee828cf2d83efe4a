"""More of the library, for this package's own commands. It is not part of the documented API."""

from collections.abc import Callable, Iterable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from scorer.errors import Unsupported
from scorer.library.scorer import Scorer
from scorer.options import ScorerInfo
from scorer.text.vocabulary import Tokenizer
from scorer.work import Scored, Span, Work

P = ParamSpec("P")
T = TypeVar("T")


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
        if not self._model.capabilities.whole_rows:
            raise Unsupported("this needs the logits of the whole vocabulary, which are not known")
        works = (
            Work(spans, bulk=True, use_cache=False, adapters=self.adapters) for spans in batches
        )
        return self._loop.run_ahead(map(self._model.score, works))
