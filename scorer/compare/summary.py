"""From each token's and each question's numbers to the results."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from scorer.compare import marking, results, statistics
from scorer.compare.divergence import Records
from scorer.compare.passes import Measured
from scorer.compare.reference import Reference
from scorer.compare.results import Candidate, Comparison, Guess, MovedToken
from scorer.compare.statistics import Blocks, Estimate

_MOVED = 8
_TOKENS_BEFORE, _TOKENS_AFTER = 20, 5
_PERCENTILES = (50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.97, 99.99)


class Failure(NamedTuple):
    name: str
    reason: str


def summarise(saved: Reference, outcomes: Sequence[Measured | Failure]) -> Comparison:
    corpus, header = saved.inputs.corpus, saved.header
    sheets = marking.mark(saved.inputs.tasks, saved.answers)
    reference = results.ReferenceResult(
        **header.model.model_dump(),
        llama_cpp_python=header.llama_cpp_python,
        tasks=marking.accuracies(sheets),
    )
    tokens = _Tokens(saved) if corpus.rows else None
    reference.perplexity = tokens.perplexity(saved.predictions) if tokens else None
    candidates, marked = [], {}
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Failure):
            candidates.append(Candidate(outcome.name, error=outcome.reason))
            continue
        marked[index] = marking.mark(saved.inputs.tasks, outcome.answers)
        flips = marking.flips(sheets, marked[index])
        candidate = Candidate(**outcome.model.model_dump(), tasks=flips)
        candidates.append(tokens.add_to(candidate, outcome) if tokens else candidate)
    return Comparison(
        version=results.VERSION,
        llama_cpp_python=version("llama-cpp-python"),
        files=corpus.files,
        tokens=corpus.rows,
        windows=len(corpus.windows),
        longest_window=corpus.longest,
        reference=reference,
        candidates=candidates,
        pairs=tokens.pairs(outcomes) if tokens else [],
        task_pairs=[pair for key in sheets for pair in marking.pairs(key, marked)],
    )


class _Tokens:
    def __init__(self, saved: Reference) -> None:
        self._corpus, self._pieces = saved.inputs.corpus, saved.inputs.pieces
        self._reference = saved.predictions
        self._units = self._corpus.of_rows("unit")
        self._files = self._corpus.of_rows("file")
        self._blocks = Blocks(self._units)
        self._later = ~np.isin(np.flatnonzero(self._corpus.scored), self._corpus.starts + 1)

    def perplexity(self, predictions: Records) -> Estimate:
        return self._blocks.mean(-predictions["logprob"]).exp()

    def add_to(self, candidate: Candidate, measured: Measured) -> Candidate:
        kl, theirs, ours = measured.kl, measured.predictions, self._reference
        agrees, loss = theirs["best"] == ours["best"], ours["logprob"] - theirs["logprob"]

        def of_part(name: str, rows: Records | slice) -> results.FileResult:
            blocks = Blocks(self._units[rows])
            return results.FileResult(
                name,
                len(kl[rows]),
                _divergence(blocks, kl[rows]),
                blocks.share(agrees[rows]),
                blocks.mean(loss[rows]).exp(),
            )

        whole = of_part("", slice(None))
        by_file = np.argsort(self._files, kind="stable")
        parts = np.split(by_file, np.cumsum(np.bincount(self._files))[:-1])
        shown = [q for q in _PERCENTILES if len(kl) * (100 - q) >= 100]
        return replace(
            candidate,
            kl=whole.kl,
            top_agreement=whole.top_agreement,
            perplexity=self.perplexity(theirs),
            perplexity_ratio=whole.perplexity_ratio,
            true_token_change=self._change(theirs["logprob"]),
            files=[of_part(*part) for part in zip(self._corpus.files, parts, strict=True)],
            kl_without_first=float(kl[self._later].mean()) if self._later.any() else None,
            moved_most=self._moved_most(measured),
            kl_percentiles=list(zip(shown, np.percentile(kl, shown).tolist(), strict=True)),
        )

    def pairs(self, outcomes: Sequence[Measured | Failure]) -> list[results.Pair]:
        measured = [(n, o.kl) for n, o in enumerate(outcomes) if isinstance(o, Measured)]
        tests = [
            (first, second, self._blocks.mean(b - a), self._blocks.p_value(b - a))
            for (first, a), (second, b) in itertools.combinations(measured, 2)
        ]
        verdicts = statistics.holm([1 if p is None else p for *_, p in tests])
        return [results.Pair(*test, verdict) for test, verdict in zip(tests, verdicts, strict=True)]

    def _change(self, logprobs: Records) -> results.Change:
        change = np.exp(logprobs, dtype=float) - np.exp(self._reference["logprob"], dtype=float)
        mean, rms = self._blocks.mean(change), float(np.sqrt(np.square(change).mean()))
        low, high = np.percentile(change, (1, 99)).tolist()
        return results.Change(mean.value, mean.interval, rms, low, high)

    def _moved_most(self, measured: Measured) -> list[MovedToken]:
        """A window's first prediction has no context to show, and would crowd out the others."""
        corpus, kl, text = self._corpus, measured.kl * self._later, self._pieces.text
        positions, moved = np.flatnonzero(corpus.scored), []
        for row in np.argsort(-kl, kind="stable")[: min(_MOVED, np.count_nonzero(kl))]:
            at = positions[row]
            window = np.searchsorted(corpus.starts, at, side="right") - 1
            start = corpus.starts[window]
            stop = min(start + corpus.windows["length"][window], at + 1 + _TOKENS_AFTER)
            moved.append(
                MovedToken(
                    file=corpus.files[self._files[row]],
                    kl=float(kl[row]),
                    before=text(*corpus.tokens[max(start, at - _TOKENS_BEFORE) : at]),
                    token=text(corpus.tokens[at]),
                    after=text(*corpus.tokens[at + 1 : stop]),
                    reference=self._guess(self._reference[row]),
                    candidate=self._guess(measured.predictions[row]),
                )
            )
        return moved

    def _guess(self, prediction: np.void) -> Guess:
        true, top = np.exp([prediction["logprob"], prediction["best_logprob"]]).tolist()
        return Guess(true, self._pieces.text(prediction["best"]), top)


def _divergence(blocks: Blocks, kl: Records) -> results.Divergence:
    mean = blocks.positive_mean(kl)
    percentiles = np.percentile(kl, (50, 90, 99, 99.9, 100)).tolist()
    return results.Divergence(mean.value, mean.interval, *percentiles)
