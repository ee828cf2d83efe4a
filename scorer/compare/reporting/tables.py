"""The tables that the terminal, the report and the Markdown show."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from scorer.compare.results import (
    Accuracy,
    Candidate,
    Comparison,
    Estimate,
    FileResult,
    Flips,
    Measure,
    ModelResult,
    TaskResult,
)

Cells = dict[str, str]  # by column; a cell's second line, if it has one, is its interval

_MOST_FILES_SHOWN = 6


class Table(NamedTuple):
    kind: str  # "distance", "percentiles", "positions", "true token", "task" or "file"
    title: str
    rows: list[tuple[str, int | None, Cells]]  # a name, and a candidate's index or None
    is_detail: bool  # the terminal leaves it out, and the report folds it

    @property
    def columns(self) -> list[str]:
        widest_first = sorted((cells for *_, cells in self.rows), key=len, reverse=True)
        return list(dict.fromkeys(column for cells in widest_first for column in cells))


def scope(comparison: Comparison) -> str:
    """Says what was scored."""
    files, reference, sentences = comparison.files, comparison.reference, []
    if files:
        source = files[0] if len(files) == 1 else f"{len(files)} files"
        scored = f"{comparison.tokens:,} tokens of {source}, in windows of up to"
        sentences += [f"{scored} {comparison.longest_window:,}.", "KL is in nats."]
    if comparison.noise_floor:
        sentences.append("The noise floor is the reference's KL from itself, with other rounding.")
    if comparison.has_intervals:
        sentences.append("Ranges are 95% intervals.")
    elif reference.tasks or any(measure.value.interval for measure in reference.task_metrics):
        sentences.append("The tasks' ranges are 95% intervals.")
    return " ".join(sentences)


def tables(comparison: Comparison) -> Iterator[Table]:
    reference, candidates = comparison.reference, comparison.candidates

    def table(
        kind: str, title: str, ours: Cells, theirs: Iterable[Cells], folds: object = 0
    ) -> Table:
        rows = [(candidates[n].name, n, cells) for n, cells in enumerate(theirs) if cells]
        first = [(reference.name, None, ours)] if ours else []
        return Table(kind, title, [*first, *rows], bool(folds))

    title, ours = "Distance from the reference" if comparison.tokens else "Models", _size(reference)
    if floor := comparison.noise_floor:
        ours["Mean KL"] = f"{'≤' * floor.is_upper_bound}{nats(floor.kl)}\nnoise floor"
    theirs = (_size(c) | _distance(c, kl_of(c)) | _tokenizer(c) for c in candidates)
    yield table("distance", title, ours, theirs)
    if any(candidate.kl for candidate in candidates):
        yield table("percentiles", "KL by token", {}, map(_percentiles, candidates))
        yield table(
            "positions", "KL by position in the context", {}, map(_positions, candidates), 1
        )
    if reference.perplexity:
        title = "The true token (Δp in percentage points)"
        ours = {"Perplexity": _cell(reference.perplexity, "{:.3f}".format)}
        yield table("true token", title, ours, map(_true_token, candidates))
    for n, task in enumerate(reference.tasks):
        theirs = (_answers(c.tasks[n]) if c.tasks else {} for c in candidates)
        yield table("task", _title(task), _answers(task), theirs, task.groups)
    grouped = {(measure.task, measure.metric) for measure in reference.task_metrics}
    for n, measure in enumerate(reference.task_metrics):
        theirs = (_measure(c.task_metrics[n]) if c.task_metrics else {} for c in candidates)
        has_mean = any((group, measure.metric) in grouped for group in measure.groups)
        yield table("task", _title(measure), _measure(measure), theirs, has_mean)
    files = max((candidate.files for candidate in candidates), key=len, default=[])
    for n, file in enumerate(files if len(files) > 1 else []):
        theirs = (_distance(c.files[n], kl_of(c)) if c.files else {} for c in candidates)
        title = f"{file.name}: {file.tokens:,} tokens"
        yield table("file", title, {}, theirs, len(files) > _MOST_FILES_SHOWN)


def nats(value: float) -> str:
    """Rounds to three significant digits."""
    if value < 1e-5:
        return f"{value:.2e}" if value else "0"
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def kl_of(candidate: Candidate) -> Callable[[float], str]:
    """Spells this candidate's KL, so that a bound never looks like a value."""
    return (lambda value: f"≥{nats(value)}") if candidate.kl_is_lower_bound else nats


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _points(change: float) -> str:
    return f"{100 * change:+.2f}"


def _cell(estimate: Estimate, spell: Callable[[float], str]) -> str:
    if math.isnan(estimate.value):
        return "undefined"
    return f"{spell(estimate.value)}\n{' to '.join(map(spell, estimate.interval or ()))}".strip()


def _size(model: ModelResult) -> Cells:
    if (size := model.size_bytes) is None:
        return {"Size": "failed"}
    text = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return {"Size": text, "Bits/weight": f"{model.bits_per_weight:.2f}"}


def _distance(result: Candidate | FileResult, spell: Callable[[float], str]) -> Cells:
    if not ((kl := result.kl) and result.top_agreement and result.perplexity_ratio):
        return {}
    return {
        "Mean KL": _cell(Estimate(kl.mean, kl.interval), spell),
        "99% KL": spell(kl.p99),
        "Same top token": _cell(result.top_agreement, "{:.1%}".format),
        "Perplexity ratio": _cell(result.perplexity_ratio, "{:.4f}".format),
    }


def _tokenizer(candidate: Candidate) -> Cells:
    if (check := candidate.tokenizer) is None:
        return {}
    kinds = ", ".join(d.kind for d in check.differences) or ", ".join(check.checked)
    verdict = "differs" if check.differences else "same" if check.checked else "not checked"
    return {"Tokenizer": f"{verdict}\n{kinds}".strip()}


def _percentiles(candidate: Candidate) -> Cells:
    columns = {"Median": "median", "90%": "p90", "99%": "p99", "99.9%": "p999", "Maximum": "max"}
    spell, kl = kl_of(candidate), candidate.kl
    return {column: spell(getattr(kl, name)) for column, name in columns.items() if kl}


def _positions(candidate: Candidate) -> Cells:
    spell = kl_of(candidate)
    return {
        " to ".join(f"{n:,}" for n in dict.fromkeys((p.first, p.last))): spell(p.kl.value)
        for p in candidate.kl_by_position
    }


def _true_token(candidate: Candidate) -> Cells:
    if not ((change := candidate.true_token_change) and candidate.perplexity):
        return {}
    return {
        "Perplexity": _cell(candidate.perplexity, "{:.3f}".format),
        "Mean Δp": _cell(Estimate(change.mean, change.interval), _points),
        "RMS Δp": f"{100 * change.rms:.2f}",
        "1% Δp": _points(change.p1),
        "99% Δp": _points(change.p99),
    }


def _title(result: TaskResult) -> str:
    shots = f", {result.shots}-shot" if result.shots else ""
    return f"{result.task}: {result.metric}, {result.questions:,} questions{shots}"


def _answers(result: Accuracy) -> Cells:
    cells = {"Accuracy": _cell(result.accuracy, "{:.1%}".format)}
    if isinstance(result, Flips):
        for name in ("right_to_wrong", "wrong_to_right", "changed"):
            cells[name.replace("_", " ").capitalize()] = str(getattr(result, name))
        cells["p"] = _p(result.p_value)
    return cells


def _p(value: float | None) -> str:
    return "" if value is None else f"{value:.2g}"


def _measure(result: Measure) -> Cells:
    cells = {"Value": _cell(result.value, "{:.4g}".format)}
    if result.difference:
        cells["Difference"] = _cell(result.difference, "{:+.3g}".format)
        cells["p"] = _p(result.p_value)
    return cells
