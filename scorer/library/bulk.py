"""Scores spans that share nothing and are read once, as compare's windows are."""

from collections.abc import Iterable, Iterator

from scorer.library.scorer import Scorer
from scorer.work import Scored, Span, Trial, Work


def read(scorer: Scorer, batches: Iterable[list[Span]], top: int = 0) -> Iterator[list[Scored]]:
    """The results of each batch, in order."""
    works = (_once(scorer, spans, top) for spans in batches)
    return scorer.loop.run_ahead(map(scorer.model.score, works), scorer.model.describe().replicas)


def try_out(scorer: Scorer, spans: list[Span], batch: int) -> list[Scored]:
    """Reads a few spans in batches of this size, with the weights that are already loaded."""
    return scorer.loop.run(scorer.model.score(Trial(_once(scorer, spans), {}, batch)))


def _once(scorer: Scorer, spans: list[Span], top: int = 0) -> Work:
    return Work(spans, top, False, scorer.adapters, bulk=True, ranks=False, exclusive=True)
