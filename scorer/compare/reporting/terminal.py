"""Prints the results. They quote users' files, so nothing is read as markup."""

import rich.box
import rich.console
import rich.table
from rich.text import Text

from scorer.commands.messages import listed, printable
from scorer.compare.reporting import findings, tables
from scorer.compare.results import Comparison


def show(comparison: Comparison) -> None:
    # The width is unlimited, since squeezing a table to fit would cut digits off.
    console = rich.console.Console(width=10_000, highlight=False, markup=False, emoji=False)
    every, alarms = list(tables.tables(comparison)), findings.on_tokenizers(comparison)
    for line in alarms:
        console.print(printable(line), style="bold red")
    console.print("\n" * bool(alarms) + printable(tables.scope(comparison)))
    for table in (table for table in every if not table.is_detail):
        console.print(Text(f"\n{printable(table.title)}", "bold"), _grid(table, comparison))
        if table.kind == "grid" and (legend := tables.legend(comparison)):
            console.print(legend, style="dim")
    console.print()
    for failed in (candidate for candidate in comparison.candidates if candidate.error):
        console.print(printable(f"{failed.name} failed: {failed.error}"), style="red")
    for line in (*comparison.findings, *comparison.notes):  # the alarms may have scrolled away
        console.print(printable(line), style="bold red" if line in alarms else None)
    if kinds := list(dict.fromkeys(table.kind for table in every if table.is_detail)):
        more = listed([f"by {kind.removesuffix('s')}" for kind in kinds])
        console.print(f"--json and --report also hold the results {more}.")


def _grid(table: tables.Table, comparison: Comparison) -> rich.table.Table:
    columns = (rich.table.Column(printable(column), justify="right") for column in table.columns)
    grid = rich.table.Table("", *columns, box=rich.box.SIMPLE_HEAD, collapse_padding=True)
    grid.show_edge = grid.pad_edge = False
    for name, row, cells in table.rows:
        parts = (cells.get(column, "").partition("\n") for column in table.columns)
        texts = (Text.assemble(value, ("".join(interval), "dim")) for value, *interval in parts)
        grid.add_row(printable(name) + " (reference)" * bool(comparison.tokens and not row), *texts)
    return grid
