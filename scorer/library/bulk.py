"""More of the library, for this package's own commands. It is not part of the documented API."""

from collections.abc import Iterable, Iterator

from scorer.errors import Unsupported
from scorer.library.scorer import Scorer
from scorer.options import ScorerInfo
from scorer.work import Scored, Span, Work


class BulkScorer(Scorer):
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

    def require_same_model(self) -> None:
        """Raises if the model has changed since it was opened, as scoring would."""
        self._loop.run(self._model.score(Work([])))
