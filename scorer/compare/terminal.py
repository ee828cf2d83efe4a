"""Prints results and messages. They quote users' files, so nothing is read as markup."""

import sys

import rich.box
import rich.console
import rich.table
from rich.text import Text

from scorer.compare import tables
from scorer.compare.results import Comparison


def printable(text: str) -> str:
    """Spells out control characters, so that a file's content cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(comparison: Comparison) -> None:
    # The width is unlimited, since squeezing a table to fit would cut digits off.
    console = rich.console.Console(width=10_000, highlight=False, markup=False, emoji=False)
    every = list(tables.tables(comparison))
    console.print(printable(tables.scope(comparison)))
    for table in (table for table in every if not table.is_detail):
        columns = (rich.table.Column(column, justify="right") for column in table.columns)
        grid = rich.table.Table("", *columns, box=rich.box.SIMPLE_HEAD, collapse_padding=True)
        grid.show_edge = grid.pad_edge = False
        for name, candidate, cells in table.rows:
            parts = (cell.partition("\n") for cell in cells.values())
            texts = (Text.assemble(value, ("".join(interval), "dim")) for value, *interval in parts)
            grid.add_row(printable(name) + (" (reference)" if candidate is None else ""), *texts)
        console.print(Text(f"\n{printable(table.title)}", "bold"), grid)
    console.print()
    for failed in (candidate for candidate in comparison.candidates if candidate.error):
        console.print(printable(f"{failed.name} failed: {failed.error}"), style="red")
    for line in (*comparison.findings, *comparison.notes):
        console.print(printable(line))
    if hidden := sum(table.is_detail for table in every):
        console.print(f"--json and --report hold {hidden} more tables, by file or by task.")
