"""Turns each token's and each question's numbers into the results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from scorer.compare import results, statistics
from scorer.compare.analysis import metrics, repeats
from scorer.compare.inputs.task_code import TaskCode
from scorer.compare.measuring.passes import Measured, installed
from scorer.compare.measuring.reference import SavedReference
from scorer.compare.results import Array, Candidate, Comparison, Estimate
from scorer.compare.statistics import Blocks

_MOVED, _TOKENS_BEFORE, _TOKENS_AFTER = 8, 20, 5
_PERCENTILES = (50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.97, 99.99)


def summarise(
    saved: SavedReference,
    outcomes: Sequence[tuple[Candidate, Measured | None]],
    code: Mapping[str, TaskCode],
) -> Comparison:
    """A candidate with no measurements has failed, and holds its error."""
    corpus, header, floor = saved.corpus, saved.header, saved.header.noise_floor
    measured = {n: outcome for n, (_, outcome) in enumerate(outcomes) if outcome}
    comparison = Comparison(
        version=1,
        llama_cpp_python=installed("llama-cpp-python"),
        files=corpus.files,
        tokens=len(saved.predictions),
        windows=len(corpus.windows),
        longest_window=corpus.longest,
        reference=results.ReferenceResult(
            **header.model.model_dump(),
            llama_cpp_python=header.llama_cpp_python,
            transformers=header.transformers,
        ),
        candidates=[
            replace(c, **m.model.model_dump(), kl_is_lower_bound=m.is_bound) if m else c
            for c, m in outcomes
        ],
        notes=[*corpus.notes],
        noise_floor=results.NoiseFloor(floor.kl, floor.tokens, header.version < 3)
        if floor
        else None,
    )
    _add_tasks(comparison, saved, measured, code)
    if corpus.windows:
        _Tokens(saved).add_to(comparison, measured)
    return comparison


def _add_tasks(
    comparison: Comparison,
    saved: SavedReference,
    measured: Mapping[int, Measured],
    code: Mapping[str, TaskCode],
) -> None:
    ours = metrics.compute(saved.corpus.tasks, saved.answers, code)
    theirs = {n: metrics.compute(saved.corpus.tasks, m.answers, code) for n, m in measured.items()}
    for key, values in ours.items():
        if values.is_accuracy:
            comparison.reference.tasks.append(metrics.accuracy(key, values))
            comparison.task_pairs += metrics.pairs(key, {n: own[key] for n, own in theirs.items()})
            for n, own in theirs.items():
                comparison.candidates[n].tasks.append(metrics.flips(key, values, own[key]))
        else:
            comparison.reference.task_metrics.append(metrics.measure(key, values))
            for n, own in theirs.items():
                comparison.candidates[n].task_metrics.append(metrics.measure(key, own[key], values))


class _Tokens:
    """The results for text and chats. Each array here has one value for each scored token."""

    def __init__(self, saved: SavedReference) -> None:
        self._corpus, self._ours = saved.corpus, saved.predictions
        windows = saved.corpus.windows
        self._position = np.concatenate([np.flatnonzero(window.scored) for window in windows])
        self._window = np.repeat(range(len(windows)), [window.scored.sum() for window in windows])
        self._file = np.array([window.file for window in windows])[self._window]
        units = repeats.units(windows)
        self._repeated = len({window.unit for window in windows}) - len(set(units.tolist()))
        self._unit = units[self._window]
        self._blocks = Blocks(self._unit)
        self._counted = np.flatnonzero(np.concatenate([window.counted for window in windows]))

    def add_to(self, comparison: Comparison, measured: Mapping[int, Measured]) -> None:
        comparison.reference.perplexity = self._blocks.mean(-self._ours["logprob"]).exp()
        comparison.repeated_windows = self._repeated
        for index, outcome in measured.items():
            self._describe(comparison.candidates[index], outcome.kl, outcome.predictions)
        tests = [
            (first, second, *self._test(a, b))
            for (first, a), (second, b) in itertools.combinations(measured.items(), 2)
            if len(self._counted)
        ]
        verdicts = statistics.holm([p_value for *_, p_value in tests])
        comparison.pairs = [results.Pair(*test, verdicts[n]) for n, test in enumerate(tests)]

    def _test(self, first: Measured, second: Measured) -> tuple[Estimate, float | None]:
        blocks, gaps = Blocks(self._unit[self._counted]), (second.kl - first.kl)[self._counted]
        difference = blocks.mean(gaps)
        # A lower bound can show that a model is further than another, but never that it is closer.
        is_open = (first if difference.value >= 0 else second).is_bound
        return difference, None if is_open else blocks.p_value(gaps)

    def _by_position(self, kl: Array) -> Iterator[results.PositionResult]:
        """Each range of positions is twice as long as the one before."""
        ranges = np.frexp(self._position)[1]
        for part in (ranges == number for number in np.unique(ranges[self._counted])):
            positions, mean = self._position[part], Blocks(self._unit[part]).positive_mean(kl[part])
            first, last = int(positions.min()), int(positions.max())
            yield results.PositionResult(first, last, len(positions), mean)

    def _divergence(self, kl: Array, part: Array) -> results.Divergence | None:
        if not len(part := np.intersect1d(part, self._counted, assume_unique=True)):
            return None
        mean = Blocks(self._unit[part]).positive_mean(kl[part])
        percentiles = np.percentile(kl[part], (50, 90, 99, 99.9, 100)).tolist()
        return results.Divergence(mean.value, mean.interval, *percentiles)

    def _describe(self, candidate: Candidate, kl: Array, theirs: Array) -> None:
        ours, counted = self._ours, self._counted
        agrees, loss = theirs["best"] == ours["best"], ours["logprob"] - theirs["logprob"]

        def distance(part: Array) -> tuple[results.Divergence | None, Estimate, Estimate]:
            blocks, divergence = Blocks(self._unit[part]), self._divergence(kl, part)
            return divergence, blocks.share(agrees[part]), blocks.mean(loss[part]).exp()

        whole = distance(np.arange(len(kl)))
        candidate.kl, candidate.top_agreement, candidate.perplexity_ratio = whole
        by_file = np.split(self._file.argsort(kind="stable"), np.bincount(self._file).cumsum()[:-1])
        for name, part in zip(self._corpus.files, by_file, strict=True):
            candidate.files.append(results.FileResult(name, len(part), *distance(part)))
        candidate.perplexity = self._blocks.mean(-theirs["logprob"]).exp()
        candidate.kl_without_first = candidate.kl.mean if candidate.kl else None
        candidate.kl_by_position = list(self._by_position(kl))
        shown = [q for q in _PERCENTILES if len(counted) * (100 - q) >= 100]  # with enough tokens
        candidate.kl_percentiles = [(q, float(np.percentile(kl[counted], q))) for q in shown]

        change = np.exp(theirs["logprob"], dtype=float) - np.exp(ours["logprob"], dtype=float)
        mean, rms = self._blocks.mean(change), float(np.sqrt(np.square(change).mean()))
        low, high = np.percentile(change, (1, 99)).tolist()
        candidate.true_token_change = results.Change(mean.value, mean.interval, rms, low, high)

        moved = (n for n in counted[np.argsort(-kl[counted], kind="stable")[:_MOVED]] if kl[n])
        candidate.moved_most = [self._moved(n, float(kl[n]), theirs[n]) for n in moved]

    def _moved(self, index: int, kl: float, theirs: np.void) -> results.MovedToken:
        window, at = self._corpus.windows[self._window[index]], self._position[index]
        cuts = [max(at - _TOKENS_BEFORE, 0), at, at + 1, at + 1 + _TOKENS_AFTER]
        before, token, after = map(self._corpus.text, np.split(window.tokens, cuts)[1:-1])
        file, ours = self._corpus.files[window.file], self._guess(self._ours[index])
        return results.MovedToken(file, kl, before, token, after, ours, self._guess(theirs))

    def _guess(self, prediction: np.void) -> results.Guess:
        true, top = np.exp([prediction["logprob"], prediction["best_logprob"]]).tolist()
        return results.Guess(true, self._corpus.text([prediction["best"]]), top)
