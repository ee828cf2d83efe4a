"""Turns each token's and each question's numbers into the results."""

import itertools
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import numpy as np

from scorer.compare import findings, marking, results, statistics
from scorer.compare.divergence import Array
from scorer.compare.passes import Measured
from scorer.compare.reference import Reference
from scorer.compare.results import Candidate, Comparison
from scorer.compare.statistics import Blocks, Estimate

_MOVED, _TOKENS_BEFORE, _TOKENS_AFTER = 8, 20, 5
_PERCENTILES = (50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.97, 99.99)


def summarise(saved: Reference, outcomes: Sequence[Measured | Candidate]) -> Comparison:
    """An outcome that is already a `Candidate` has failed, and holds only its error."""
    corpus, header = saved.corpus, saved.header
    measured = {n: outcome for n, outcome in enumerate(outcomes) if isinstance(outcome, Measured)}
    ours = marking.mark(corpus.tasks, saved.answers)
    theirs = {n: marking.mark(corpus.tasks, outcome.answers) for n, outcome in measured.items()}
    comparison = Comparison(
        version=1,
        llama_cpp_python=version("llama-cpp-python"),
        files=corpus.files,
        tokens=len(saved.predictions),
        windows=len(corpus.windows),
        longest_window=corpus.longest,
        reference=results.ReferenceResult(
            **header.model.model_dump(),
            llama_cpp_python=header.llama_cpp_python,
            tasks=[marking.accuracy(key, answers) for key, answers in ours.items()],
        ),
        candidates=[
            Candidate(**o.model.model_dump()) if isinstance(o, Measured) else o for o in outcomes
        ],
        pairs=[],
        task_pairs=[pair for key in ours for pair in marking.pairs(key, theirs)],
    )
    for n, answers in theirs.items():
        comparison.candidates[n].tasks = [marking.flips(k, ours[k], answers[k]) for k in ours]
    if corpus.windows:
        _Tokens(saved).add_to(comparison, measured)
    comparison.findings = findings.findings(comparison)
    comparison.notes = [*findings.notes(comparison), *corpus.notes]
    return comparison


class _Tokens:
    """The results for text and chats. Each array here has one value for each scored token."""

    def __init__(self, saved: Reference) -> None:
        self._corpus, self._ours = saved.corpus, saved.predictions
        windows = saved.corpus.windows
        self._position = np.concatenate([np.flatnonzero(window.scored) for window in windows])
        self._window = np.repeat(range(len(windows)), [window.scored.sum() for window in windows])
        self._file = np.array([window.file for window in windows])[self._window]
        self._unit = np.array([window.unit for window in windows])[self._window]
        self._blocks = Blocks(self._unit)

    def add_to(self, comparison: Comparison, measured: Mapping[int, Measured]) -> None:
        comparison.reference.perplexity = self._blocks.mean(-self._ours["logprob"]).exp()
        for index, (_, kl, predictions, _) in measured.items():
            self._describe(comparison.candidates[index], kl, predictions)
        tests = [
            (first, second, self._blocks.mean(b.kl - a.kl), self._blocks.p_value(b.kl - a.kl))
            for (first, a), (second, b) in itertools.combinations(measured.items(), 2)
        ]
        verdicts = statistics.holm([p_value for *_, p_value in tests])
        comparison.pairs = [results.Pair(*test, verdicts[n]) for n, test in enumerate(tests)]

    def _describe(self, candidate: Candidate, kl: Array, theirs: Array) -> None:
        ours, later = self._ours, self._position > 1  # later than a window's first prediction
        agrees, loss = theirs["best"] == ours["best"], ours["logprob"] - theirs["logprob"]

        def distance(part: Array | slice) -> tuple[results.Divergence, Estimate, Estimate]:
            blocks = Blocks(self._unit[part])
            mean = blocks.positive_mean(kl[part])
            percentiles = np.percentile(kl[part], (50, 90, 99, 99.9, 100)).tolist()
            divergence = results.Divergence(mean.value, mean.interval, *percentiles)
            return divergence, blocks.share(agrees[part]), blocks.mean(loss[part]).exp()

        candidate.kl, candidate.top_agreement, candidate.perplexity_ratio = distance(slice(None))
        by_file = np.split(self._file.argsort(kind="stable"), np.bincount(self._file).cumsum()[:-1])
        for name, part in zip(self._corpus.files, by_file, strict=True):
            candidate.files.append(results.FileResult(name, len(part), *distance(part)))
        candidate.perplexity = self._blocks.mean(-theirs["logprob"]).exp()
        candidate.kl_without_first = float(kl[later].mean()) if later.any() else None
        shown = [q for q in _PERCENTILES if len(kl) * (100 - q) >= 100]  # enough tokens for these
        candidate.kl_percentiles = list(zip(shown, np.percentile(kl, shown).tolist(), strict=True))

        change = np.exp(theirs["logprob"], dtype=float) - np.exp(ours["logprob"], dtype=float)
        mean, rms = self._blocks.mean(change), float(np.sqrt(np.square(change).mean()))
        low, high = np.percentile(change, (1, 99)).tolist()
        candidate.true_token_change = results.Change(mean.value, mean.interval, rms, low, high)

        # First predictions have no context to show, and their high KL would crowd out the others.
        ranked = np.argsort(-kl * later, kind="stable")[:_MOVED]
        moved = (index for index in ranked if later[index] and kl[index])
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
