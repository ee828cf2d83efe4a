"""The results as text. Names and messages come from users' files, so none is read as markup."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from scorer.compare import tables
from scorer.compare.results import Comparison
from scorer.compare.tables import Table

_UNLIMITED = 10_000  # columns; a table that is squeezed to fit would lose digits


def printable(text: str) -> str:
    """Control characters are spelled out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(comparison: Comparison) -> None:
    console = Console(width=_UNLIMITED, highlight=False)
    every = tables.tables(comparison)
    console.print(Text(printable(tables.scope(comparison))))
    for table in every:
        if not table.is_detail:
            console.print(Text(f"\n{printable(table.title)}", "bold"))
            console.print(_grid(table))
    console.print()
    for candidate in comparison.candidates:
        if candidate.error:
            console.print(Text(printable(f"{candidate.name} failed: {candidate.error}"), "red"))
    for line in (*comparison.findings, *comparison.notes):
        console.print(Text(printable(line)))
    if hidden := sum(table.is_detail for table in every):
        console.print(f"--json and --report hold {hidden} more tables, by file or by task.")


def _grid(table: Table) -> Grid:
    grid = Grid("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        grid.add_column(Text(column), justify="right")
    for name, candidate, cells in table.rows:
        label = printable(name) + (" (reference)" if candidate is None else "")
        texts = (Text.assemble(text, (ends and f"\n{ends}", "dim")) for text, ends in cells)
        grid.add_row(Text(label), *texts)
    return grid
