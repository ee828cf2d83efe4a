"""The grid as CSV, with each number in a column of its own."""

import csv
import io

from scorer.compare.results import Comparison, GridCell, GridColumn
from scorer.reader.spreadsheets import guarded

_PARTS = ("", " low", " high", " mark")


def render(comparison: Comparison) -> str:
    grid, text = comparison.grid, io.StringIO()
    names = (f"{c.name} {c.metric}" if c.kind == "task" else c.name for c in grid.columns)
    header = ["model", "size_bytes", *(name + part for name in names for part in _PARTS)]
    table = csv.writer(text)
    table.writerow(map(guarded, [*header, "remark", "checksum"]))
    for model, row in zip(comparison.models, grid.rows, strict=True):
        cells = (
            part for pair in zip(grid.columns, row.cells, strict=True) for part in _parts(*pair)
        )
        remarks = {
            "failed": model.error,
            "no chat template": model.has_chat_template is False,
            "KL is a lower bound": getattr(model, "kl", None) and model.is_served,
        }
        remark = "; ".join(filter(remarks.get, remarks))
        table.writerow([guarded(row.name), row.size_bytes, *cells, remark, comparison.checksum])
    return f"\ufeff{text.getvalue()}"  # without this mark, Excel reads UTF-8 as the local code page


def _parts(column: GridColumn, cell: GridCell | None) -> list[str | None]:
    if cell is None:
        return [None] * len(_PARTS)
    value, *ends = (
        f"{100 * number:.1f}" if column.is_percent else f"{number:.6g}"
        for number in (cell.value, *(cell.interval or ()))
    )
    return [value, *(ends or ["", ""]), cell.mark]
