"""Turns each token's and each question's numbers into the results."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scorer.compare import results
from scorer.compare.analysis import grid, metrics, repeats
from scorer.compare.analysis.grid import Contest
from scorer.compare.analysis.metrics import Key, Values
from scorer.compare.inputs.building import SAMPLED
from scorer.compare.inputs.questions import Task
from scorer.compare.inputs.task_code import TaskCode
from scorer.compare.measuring.passes import installed
from scorer.compare.measuring.reference import SavedReference
from scorer.compare.measuring.shelf import Measured
from scorer.compare.results import Array, Candidate, Comparison, Estimate, GridColumn
from scorer.compare.statistics import Blocks

_MOVED, _TOKENS_BEFORE, _TOKENS_AFTER = 8, 20, 5
_PERCENTILES = (50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.97, 99.99)


def summarise(
    models: Sequence[Measured],
    tasks: Sequence[Task],
    code: Mapping[str, TaskCode],
    saved: SavedReference | None,
) -> Comparison:
    """The reference is the first model that has not failed."""
    first = next(model for model in models if model.identity)
    models = [first, *(model for model in models if model is not first)]
    comparison = Comparison(
        version=1,
        llama_cpp_python=installed("llama-cpp-python"),
        reference=results.ReferenceResult(**_about(first), **first.libraries),
        candidates=[
            Candidate(**_about(m), tokenizer=m.tokenizer, kl_is_lower_bound=m.is_served)
            for m in models[1:]
        ],
    )
    working = {row: model for row, model in enumerate(models) if model.identity}
    values = {row: metrics.compute(tasks, model.answers, code) for row, model in working.items()}
    _add_tasks(comparison, values)
    contests, comparison.disagreements = grid.of_tasks(tasks, code, values)
    if saved and saved.corpus.windows:
        tokens = {row: m.tokens for row, m in working.items() if m.tokens is not None}
        contests[:0] = _Tokens(saved, tokens).add_to(comparison)
    comparison.grid, verdicts = grid.build(comparison.models, contests)
    comparison.pairs = [
        replace(pair, distinguishable=verdicts["kl", "Mean KL", pair.first + 1, pair.second + 1])
        for pair in comparison.pairs
    ]
    return comparison


def _about(model: Measured) -> dict[str, Any]:
    about = model.identity.model_dump() if model.identity else {"name": model.spec.name}
    return about | {
        "error": model.error,
        "address": model.spec.shown_address,
        "is_served": model.is_served,
        "has_chat_template": model.has_template,
    }


def _add_tasks(comparison: Comparison, by_row: Mapping[int, Mapping[Key, Values]]) -> None:
    for key, ours in by_row[0].items():
        theirs = {row - 1: own[key] for row, own in by_row.items() if row and key in own}
        if ours.is_accuracy:
            comparison.reference.tasks.append(metrics.accuracy(key, ours))
            comparison.task_pairs += metrics.pairs(key, theirs)
            for index, own in theirs.items():
                comparison.candidates[index].tasks.append(metrics.flips(key, ours, own))
        else:
            comparison.reference.task_metrics.append(metrics.measure(key, ours))
            for index, own in theirs.items():
                comparison.candidates[index].task_metrics.append(metrics.measure(key, own, ours))


class _Tokens:
    """The results for text and chats. Each array here has one value for each scored token."""

    def __init__(self, saved: SavedReference, by_row: Mapping[int, Array]) -> None:
        self._header, self._theirs = saved.header, by_row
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

    def add_to(self, comparison: Comparison) -> Iterator[Contest]:
        """Yields the columns of the grid."""
        corpus, theirs = self._corpus, self._theirs
        comparison.files, comparison.tokens = corpus.files, len(self._ours)
        comparison.windows, comparison.longest_window = len(corpus.windows), corpus.longest
        if floor := self._header.noise_floor:
            comparison.noise_floor = results.NoiseFloor(
                floor.kl, floor.tokens, self._header.version < 3
            )
        comparison.reference.perplexity = self._blocks.mean(-self._ours["logprob"]).exp()
        comparison.repeated_windows = self._repeated
        found = {row: comparison.candidates[row - 1] for row in theirs}
        for row, candidate in found.items():
            self._describe(candidate, theirs[row]["kl"], theirs[row])
        own = comparison.reference.system_fingerprint
        copies = [row for row, c in found.items() if c.system_fingerprint == own]

        def test_kl(first: int, second: int) -> tuple[Estimate, float | None]:
            gaps = (theirs[second]["kl"] - theirs[first]["kl"])[self._counted]
            difference = (blocks := Blocks(self._unit[self._counted])).mean(gaps)
            # A lower bound can show that a model is further than another, but never closer.
            is_open = found[first if difference.value >= 0 else second].kl_is_lower_bound
            return difference, None if is_open else blocks.p_value(gaps)

        if kls := {row: Estimate(c.kl.mean, c.kl.interval) for row, c in found.items() if c.kl}:
            tests = {pair: test_kl(*pair) for pair in itertools.combinations(kls, 2)}
            comparison.pairs = [results.Pair(a - 1, b - 1, *tests[a, b], False) for a, b in tests]
            outsiders = copies + [row for row, c in found.items() if c.kl_is_lower_bound]
            column = GridColumn("Mean KL", "kl", None, False, False)
            yield Contest(column, kls, lambda *pair: tests[pair[0], pair[1]][1], outsiders)
        if shares := {row: c.top_agreement for row, c in found.items() if c.top_agreement}:
            column = GridColumn("Same top token", "agreement", None, True, True)
            test = self._test(lambda tokens: 1.0 * (tokens["best"] == self._ours["best"]))
            yield Contest(column, shares, test, copies)
        if corpus.files != [SAMPLED]:  # the reference's own text favours it
            values = {row: m.perplexity for row, m in enumerate(comparison.models) if m.perplexity}
            column = GridColumn("Perplexity", "perplexity", None, False, False)
            yield Contest(column, values, self._test(lambda tokens: tokens["logprob"]))

    def _test(self, of: Callable[[Array], Array]) -> Callable[[int, int], float | None]:
        rows = {0: self._ours, **self._theirs}
        return lambda first, second: self._blocks.p_value(of(rows[first]) - of(rows[second]))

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
        before, token, after = _whole_characters(
            *map(self._corpus.spelling, np.split(window.tokens, cuts)[1:-1])
        )
        file, ours = self._corpus.files[window.file], self._guess(self._ours[index])
        return results.MovedToken(file, kl, before, token, after, ours, self._guess(theirs))

    def _guess(self, prediction: np.void) -> results.Guess:
        true, top = np.exp([prediction["logprob"], prediction["best_logprob"]]).tolist()
        return results.Guess(true, self._corpus.text([prediction["best"]]), top)


def _whole_characters(before: bytes, token: bytes, after: bytes) -> list[str]:
    """A token may hold only a part of a character. It is widened to the whole of it."""
    data, start, stop = before + token + after, len(before), len(before + token)
    while 0 < start < len(data) and data[start] & 0xC0 == 0x80:
        start -= 1
    while stop < len(data) and data[stop] & 0xC0 == 0x80:
        stop += 1
    marked = data[start:stop].decode(errors="backslashreplace")
    return [data[:start].decode(errors="ignore"), marked, data[stop:].decode(errors="ignore")]
