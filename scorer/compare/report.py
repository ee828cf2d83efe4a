"""The report: one HTML page that loads nothing and runs nothing."""

import jinja2

from scorer.compare import charts, tables
from scorer.compare.results import Comparison
from scorer.compare.terminal import printable


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("scorer.compare", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"nats": tables.nats, "visible": _visible, "percent": _percent}
    return environment.get_template("report.html").render(
        comparison=comparison,
        scope=tables.scope(comparison),
        tables=tables.tables(comparison),
        colour=charts.colour,
        size_chart=charts.size_against_kl(comparison),
        tail_chart=charts.tails(comparison),
    )


def _visible(text: str) -> str:
    return printable(text.replace("\n", "↵"))


def _percent(share: float) -> str:
    return "<0.1%" if share < 0.0005 else f"{share:.1%}"
