"""Finds a table's header, and names each row's cells by it. Text and workbooks share this."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from scorer.errors import InputError
from scorer.reader import fields

Cells = Sequence[Any]

MOST_ABOVE = 30  # rows of titles, comments and empty lines


def filled(cells: Cells) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def wanted_among(rows: Sequence[Cells], named: tuple[str, ...]) -> int | None:
    """The index of the first row that names a column to score, if no row above it may be data.

    Above a header stand only comments, rows with fewer cells, and titles set off by an empty row.
    """
    for index, cells in enumerate(rows[:MOST_ABOVE]):
        if any(fields.is_wanted(cell, named) for cell in cells) and not _is_comment(cells):
            above = [row for row in rows[:index] if filled(row) and not _is_comment(row)]
            is_set_off = len(above) <= 2 and not filled(rows[index - 1])
            if is_set_off or all(filled(row) < filled(cells) for row in above):
                return index
    return None


def first_among(rows: Sequence[Cells]) -> int:
    """Where no row names a column to score, the error should list the likeliest header."""
    counts = [0 if _is_comment(row) else min(filled(row), 2) for row in rows[:MOST_ABOVE]]
    return counts.index(max(counts)) if counts else 0


def _is_comment(cells: Cells) -> bool:
    """A header may start with a column that is named "#"."""
    first = str(cells[0]).strip() if cells else ""
    return first.startswith(("# ", "//", "```")) or (first[:1] == "#" and filled(cells) == 1)


def names_in(cells: Cells, place: str) -> list[str]:
    names = ["" if cell is None else str(cell).strip() for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(
                f'{place}: {count} columns are named "{name[:40]}"; rename one, or pass '
                "--no-header if this row holds no names"
            )
    return names


def record(names: list[str], cells: Cells) -> dict[str, Any] | InputError:
    if filled(cells[len(names) :]):
        return InputError(f"it has {len(cells)} cells, and the header has {len(names)}")
    # A column with no name gets the one that pandas gives it, in the rows where it has a value.
    named = enumerate(zip(names, [*cells, *[""] * len(names)], strict=False))
    return {name or f"Unnamed: {n}": cell for n, (name, cell) in named if name or filled([cell])}
