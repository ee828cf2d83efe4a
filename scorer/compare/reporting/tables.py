"""The tables that the terminal, the report and the Markdown show."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from scorer.compare.results import (
    Accuracy,
    Candidate,
    Comparison,
    Estimate,
    FileResult,
    Flips,
    GridColumn,
    Measure,
    ModelResult,
    TaskResult,
)

Cells = dict[str, str]  # by column; a cell's second line, if it has one, is its interval

MARKS = {"best": "★", "tied": "☆", None: ""}

_MOST_FILES_SHOWN = 6


class Table(NamedTuple):
    kind: str  # "grid", "percentiles", "positions", "true token", "task" or "file"
    title: str
    rows: list[tuple[str, int, Cells]]  # a name, and the model's row in the grid
    is_detail: bool  # the terminal leaves it out, and the report folds it
    columns: list[str]


def title(comparison: Comparison) -> str:
    if comparison.tokens:
        return f"Compared with {comparison.reference.name}"
    return (
        f"{len(comparison.models)} models compared"
        if comparison.candidates
        else comparison.reference.name
    )


def scope(comparison: Comparison) -> str:
    """Says what was scored."""
    files, grid, sentences = comparison.files, comparison.grid, []
    if files:
        source = files[0] if len(files) == 1 else f"{len(files)} files"
        scored = f"{comparison.tokens:,} tokens of {source}, in windows of up to"
        sentences += [f"{scored} {comparison.longest_window:,}.", "KL is in nats."]
    if comparison.noise_floor:
        sentences.append("The noise floor is the reference's KL from itself, with other rounding.")
    tasks = (column for column in grid.columns if column.kind == "task")
    if asked := [_about_task(column) for column in tasks]:
        sentences.append(f"{'; '.join(asked)}.")
    if any(cell and cell.interval for row in grid.rows for cell in row.cells):
        sentences.append("Ranges are 95% intervals.")
    return " ".join(sentences)


def _about_task(column: GridColumn) -> str:
    unit = "stretches" if " " in column.name else "questions"
    shots = f", {column.shots}-shot" if column.shots else ""
    return f"{column.name}: {column.metric} on {column.questions:,} {unit}{shots}"


def legend(comparison: Comparison) -> str:
    count = comparison.grid.comparisons
    return bool(count) * (
        f"{MARKS['best']} is the best of its column. A paired test cannot tell {MARKS['tied']} "
        f"from it, at 5% for all {count:,} comparison{'s' * (count > 1)} together."
    )


def heading(column: GridColumn) -> str:
    return (
        f"{column.name}, {column.metric}"
        if column.metric and not column.is_percent
        else column.name
    )


def spelling(column: GridColumn, model: ModelResult) -> Callable[[float], str]:
    if column.kind == "kl" and isinstance(model, Candidate):
        return kl_of(model)
    return "{:.1%}".format if column.is_percent else "{:.3f}".format


def tables(comparison: Comparison) -> Iterator[Table]:
    reference, candidates = comparison.reference, comparison.candidates

    def table(
        kind: str, title: str, ours: Cells, theirs: Iterable[Cells], folds: object = 0
    ) -> Table:
        named = zip(comparison.models, (ours, *theirs), strict=True)
        rows = [(model.name, row, cells) for row, (model, cells) in enumerate(named) if cells]
        widest_first = sorted((cells for *_, cells in rows), key=len, reverse=True)
        columns = dict.fromkeys(column for cells in widest_first for column in cells)
        return Table(kind, title, rows, bool(folds), [*columns])

    yield _grid(comparison)
    if any(candidate.kl for candidate in candidates):
        yield table("percentiles", "KL by token", {}, map(_percentiles, candidates))
        yield table(
            "positions", "KL by position in the context", {}, map(_positions, candidates), 1
        )
    if any(candidate.true_token_change for candidate in candidates):
        title = "The true token (Δp in percentage points)"
        yield table("true token", title, {}, map(_true_token, candidates))
    for n, task in enumerate(reference.tasks):
        theirs = (_answers(c.tasks[n]) if c.tasks else {} for c in candidates)
        yield table("task", _title(task), _answers(task), theirs, True)
    for n, measure in enumerate(reference.task_metrics):
        theirs = (_measure(c.task_metrics[n]) if c.task_metrics[n:] else {} for c in candidates)
        yield table("task", _title(measure), _measure(measure), theirs, True)
    files = max((candidate.files for candidate in candidates), key=len, default=[])
    for n, file in enumerate(files if len(files) > 1 else []):
        theirs = (_distance(c.files[n], kl_of(c)) if c.files else {} for c in candidates)
        title = f"{file.name}: {file.tokens:,} tokens"
        yield table("file", title, {}, theirs, len(files) > _MOST_FILES_SHOWN)


def _grid(comparison: Comparison) -> Table:
    grid, rows = comparison.grid, []
    for row, model in enumerate(comparison.models):
        kl = model.kl if isinstance(model, Candidate) else None
        cells = {"Size": "failed" if model.error else size(model), "Bits/weight": ""}
        if comparison.tokens and model.bits_per_weight:
            cells["Bits/weight"] = f"{model.bits_per_weight:.2f}"
        for column, cell in zip(grid.columns, grid.rows[row].cells, strict=True):
            spell = spelling(column, model)
            cells[heading(column)] = (
                f"{MARKS[cell.mark]} {_cell(cell, spell)}".strip() if cell else ""
            )
            if column.kind == "kl":
                cells["99% KL"] = spell(kl.p99) if kl else ""
        if (floor := comparison.noise_floor) and not row:
            cells["Mean KL"] = f"{'≤' * floor.is_upper_bound}{nats(floor.kl)}\nnoise floor"
        cells["Chat template"] = {None: "", True: "yes", False: "none"}[model.has_chat_template]
        cells["Tokenizer"] = _tokenizer(model) if comparison.tokens else ""
        rows.append((model.name, row, cells))
    columns = [name for name in rows[0][2] if any(cells.get(name) for *_, cells in rows)]
    return Table("grid", "All models", rows, False, columns)


def nats(value: float) -> str:
    """Rounds to three significant digits."""
    if value < 1e-5:
        return f"{value:.2e}" if value else "0"
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def kl_of(candidate: Candidate) -> Callable[[float], str]:
    """Spells this candidate's KL, so that a bound never looks like a value."""
    return (lambda value: f"≥{nats(value)}") if candidate.kl_is_lower_bound else nats


def _points(change: float) -> str:
    return f"{100 * change:+.2f}"


def _cell(estimate: Estimate, spell: Callable[[float], str]) -> str:
    if math.isnan(estimate.value):
        return "undefined"
    return f"{spell(estimate.value)}\n{' to '.join(map(spell, estimate.interval or ()))}".strip()


def size(model: ModelResult) -> str:
    if (count := model.size_bytes) is None:
        return ""
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _distance(result: FileResult, spell: Callable[[float], str]) -> Cells:
    if not (kl := result.kl):
        return {}
    return {
        "Mean KL": _cell(Estimate(kl.mean, kl.interval), spell),
        "99% KL": spell(kl.p99),
        "Same top token": _cell(result.top_agreement, "{:.1%}".format),
        "Perplexity ratio": _cell(result.perplexity_ratio, "{:.4f}".format),
    }


def _tokenizer(model: ModelResult) -> str:
    if not (check := isinstance(model, Candidate) and model.tokenizer):
        return ""
    kinds = ", ".join(d.kind for d in check.differences) or ", ".join(check.checked)
    verdict = "differs" if check.differences else "same" if check.checked else "not checked"
    return f"{verdict}\n{kinds}".strip()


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
    if not ((change := candidate.true_token_change) and candidate.perplexity_ratio):
        return {}
    return {
        "Perplexity ratio": _cell(candidate.perplexity_ratio, "{:.4f}".format),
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
