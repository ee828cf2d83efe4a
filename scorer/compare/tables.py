"""The tables that the terminal and the report both show."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from scorer.compare.results import Accuracy, Candidate, Comparison, FileResult, Flips, ModelResult
from scorer.compare.statistics import Estimate

Cells = dict[str, str]  # by column; a cell's second line, if it has one, is its interval


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, int | None, Cells]]  # a name, and a candidate's index or None
    is_detail: bool  # the terminal leaves it out, and the report folds it

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for *_, cells in self.rows for column in cells))


def scope(comparison: Comparison) -> str:
    """Says what was scored."""
    files, ranges = comparison.files, "Ranges are 95% intervals."
    source = files[0] if len(files) == 1 else f"{len(files)} files"
    scored = f"{comparison.tokens:,} tokens of {source}, in windows of up to"
    return f"{scored} {comparison.longest_window:,}. KL is in nats. {ranges}" if files else ranges


def tables(comparison: Comparison) -> Iterator[Table]:
    reference, candidates = comparison.reference, comparison.candidates

    def table(title: str, ours: Cells, theirs: Iterable[Cells], is_detail: bool = False) -> Table:
        rows = [(candidates[n].name, n, cells) for n, cells in enumerate(theirs) if cells]
        return Table(title, [(reference.name, None, ours), *rows] if ours else [*rows], is_detail)

    title = "Distance from the reference" if comparison.tokens else "Models"
    yield table(title, _size(reference), (_size(c) | _distance(c) for c in candidates))
    if any(candidate.kl for candidate in candidates):
        yield table("KL by token", {}, map(_percentiles, candidates))
    if reference.perplexity:
        ours = {"Perplexity": _cell(reference.perplexity, "{:.3f}".format)}
        yield table("The true token (Δp in percentage points)", ours, map(_true_token, candidates))
    for n, task in enumerate(reference.tasks):
        title = f"{task.task}: {task.metric}, {task.questions:,} questions"
        theirs = (_answers(c.tasks[n]) if c.tasks else {} for c in candidates)
        yield table(title, _answers(task), theirs, is_detail=bool(task.groups))
    files = max((candidate.files for candidate in candidates), key=len, default=[])
    for n, file in enumerate(files if len(files) > 1 else []):
        theirs = (_distance(c.files[n]) if c.files else {} for c in candidates)
        yield table(f"{file.name}: {file.tokens:,} tokens", {}, theirs, is_detail=len(files) > 6)


def nats(value: float) -> str:
    """Rounds to three significant digits."""
    if value < 1e-5:
        return f"{value:.2e}" if value else "0"
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def _points(change: float) -> str:
    return f"{100 * change:+.2f}"


def _cell(estimate: Estimate, spell: Callable[[float], str]) -> str:
    return f"{spell(estimate.value)}\n{' to '.join(map(spell, estimate.interval or ()))}".strip()


def _size(model: ModelResult) -> Cells:
    if (size := model.size_bytes) is None:
        return {"Size": "failed"}
    text = f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return {"Size": text, "Bits/weight": f"{model.bits_per_weight:.2f}"}


def _distance(result: Candidate | FileResult) -> Cells:
    if not ((kl := result.kl) and result.top_agreement and result.perplexity_ratio):
        return {}
    return {
        "Mean KL": _cell(Estimate(kl.mean, kl.interval), nats),
        **({"99% KL": nats(kl.p99)} if isinstance(result, FileResult) else {}),
        "Same top token": _cell(result.top_agreement, "{:.1%}".format),
        "Perplexity ratio": _cell(result.perplexity_ratio, "{:.4f}".format),
    }


def _percentiles(candidate: Candidate) -> Cells:
    columns = {"Median": "median", "90%": "p90", "99%": "p99", "99.9%": "p999", "Maximum": "max"}
    return {c: nats(getattr(candidate.kl, name)) for c, name in columns.items() if candidate.kl}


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


def _answers(result: Accuracy) -> Cells:
    cells = {"Accuracy": _cell(result.accuracy, "{:.1%}".format)}
    if isinstance(result, Flips):
        for name in ("right_to_wrong", "wrong_to_right", "changed"):
            cells[name.replace("_", " ").capitalize()] = str(getattr(result, name))
        cells["p"] = f"{result.p_value:.2g}"
    return cells
