"""The tables that the terminal and the report both show."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from scorer.compare.results import Accuracy, Comparison, ModelResult
from scorer.compare.statistics import Estimate, Interval

_FILES_AT_A_GLANCE = 6


class Cell(NamedTuple):
    text: str
    interval: str = ""


class TableRow(NamedTuple):
    name: str
    candidate: int | None  # None for the reference
    cells: list[Cell]


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[TableRow]
    is_detail: bool = False


def nats(value: float) -> str:
    """Three significant digits."""
    if not value:
        return "0"
    if value < 1e-5:
        return f"{value:.2e}"
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def size(count: int | None) -> str:
    count = count or 0
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def tables(comparison: Comparison) -> list[Table]:
    found = [*_of_tokens(comparison), *_of_tasks(comparison), *_of_files(comparison)]
    return [table for table in found if table.rows]


def _cell(value: float, interval: Interval | None, spell: Callable[[float], str]) -> Cell:
    return Cell(spell(value), " to ".join(map(spell, interval or ())))


def _estimate(estimate: Estimate | None, spec: str) -> Cell:
    if estimate is None:
        return Cell("")
    return _cell(estimate.value, estimate.interval, lambda value: format(value, spec))


def _sizes(model: ModelResult) -> list[Cell]:
    return [Cell(size(model.size_bytes)), Cell(f"{model.bits_per_weight:.2f}")]


def _points(change: float) -> str:
    return f"{100 * change:+.2f}"


def _of_tokens(comparison: Comparison) -> Iterator[Table]:
    reference = comparison.reference
    main = [TableRow(reference.name, None, _sizes(reference))]
    tails, truth = [], [TableRow(reference.name, None, [_estimate(reference.perplexity, ".3f")])]
    for index, candidate in enumerate(comparison.candidates):
        name, kl, change = candidate.name, candidate.kl, candidate.true_token_change
        main.append(
            TableRow(name, index, [Cell("failed")] if candidate.error else _sizes(candidate))
        )
        if kl and change:
            agreement = _estimate(candidate.top_agreement, ".1%")
            ratio = _estimate(candidate.perplexity_ratio, ".4f")
            main[-1].cells.extend([_cell(kl.mean, kl.interval, nats), agreement, ratio])
            spread = (kl.median, kl.p90, kl.p99, kl.p999, kl.max)
            tails.append(TableRow(name, index, [Cell(nats(value)) for value in spread]))
            cells = [
                _estimate(candidate.perplexity, ".3f"),
                _cell(change.mean, change.interval, _points),
                Cell(f"{100 * change.rms:.2f}"),
                *(Cell(_points(value)) for value in (change.p1, change.p99)),
            ]
            truth.append(TableRow(name, index, cells))
    if not comparison.tokens:
        yield Table("Models", ["Size", "Bits/weight"], main)
        return
    columns = ["Size", "Bits/weight", "Mean KL", "Same top token", "Perplexity ratio"]
    yield Table("Distance from the reference", columns, main)
    yield Table("KL by token", ["Median", "90%", "99%", "99.9%", "Maximum"], tails)
    columns = ["Perplexity", "Mean Δp", "RMS Δp", "1% Δp", "99% Δp"]
    yield Table("The true token (Δp in percentage points)", columns, truth)


def _of_tasks(comparison: Comparison) -> Iterator[Table]:
    def accuracy(result: Accuracy) -> Cell:
        return _estimate(result.accuracy, ".1%")

    columns = ["Accuracy", "Right to wrong", "Wrong to right", "Changed", "p"]
    for place, task in enumerate(comparison.reference.tasks):
        rows = [TableRow(comparison.reference.name, None, [accuracy(task)])]
        for index, candidate in enumerate(comparison.candidates):
            for flips in candidate.tasks[place : place + 1]:
                counts = (flips.right_to_wrong, flips.wrong_to_right, flips.changed)
                cells = [accuracy(flips), *(Cell(str(count)) for count in counts)]
                rows.append(TableRow(candidate.name, index, [*cells, Cell(f"{flips.p_value:.2g}")]))
        title = f"{task.task}: {task.metric}, {task.questions:,} questions"
        yield Table(title, columns, rows, is_detail=bool(task.groups))


def _of_files(comparison: Comparison) -> Iterator[Table]:
    count = len(comparison.files)
    columns = ["Mean KL", "99% KL", "Same top token", "Perplexity ratio"]
    for place in range(count if count > 1 else 0):
        title, rows = "", []
        for index, candidate in enumerate(comparison.candidates):
            for file in candidate.files[place : place + 1]:
                title = f"{file.name}: {file.tokens:,} tokens"
                cells = [
                    _cell(file.kl.mean, file.kl.interval, nats),
                    Cell(nats(file.kl.p99)),
                    _estimate(file.top_agreement, ".1%"),
                    _estimate(file.perplexity_ratio, ".4f"),
                ]
                rows.append(TableRow(candidate.name, index, cells))
        yield Table(title, columns, rows, is_detail=count > _FILES_AT_A_GLANCE)


def scope(comparison: Comparison) -> str:
    """What was scored, in a sentence or two."""
    parts = []
    if files := comparison.files:
        source = files[0] if len(files) == 1 else f"{len(files)} files"
        parts.append(
            f"{comparison.tokens:,} tokens of {source}, in windows of up to "
            f"{comparison.longest_window:,}. KL is in nats."
        )
    return " ".join([*parts, "Ranges are 95% intervals."])
