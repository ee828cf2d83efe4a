"""The report: one HTML page with inline SVG charts, which loads nothing and runs no script."""

import jinja2

from scorer.commands.messages import printable
from scorer.compare.reporting import charts, findings, tables
from scorer.compare.results import Comparison


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("scorer.compare.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "nats": tables.nats,
        "kl_of": lambda value, candidate: tables.kl_of(candidate)(value),
        "size": tables.size,
        "heading": tables.heading,
        "mark": lambda cell: tables.MARKS[cell.mark],
        "spelt": lambda value, column, model: tables.spelling(column, model)(value),
        "visible": lambda text: printable(text.replace("\n", "↵")),
        "percent": lambda share: "<0.1%" if share < 0.0005 else f"{share:.1%}",
    }
    return environment.get_template("report.html").render(
        comparison=comparison,
        scope=tables.scope(comparison),
        tables=list(tables.tables(comparison)),
        alarms=findings.on_tokenizers(comparison),
        title=tables.title(comparison),
        legend=tables.legend(comparison),
        ranks=(ranks := findings.ranks(comparison)),
        headline=findings.headline(comparison),
        closest_label=findings.closest_label(comparison),
        charts=charts.draw(comparison, ranks),
        colours=charts.COLOURS,
    )
