"""The report: one HTML page with inline SVG charts, which loads nothing and runs no script."""

import io
import os
import re
import warnings
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from scorer.compare import tables
from scorer.compare.results import Candidate, Comparison
from scorer.compare.terminal import printable

_COLOURS = ("#1762b0", "#d9620f", "#12855c", "#b03a8c", "#7a5cd0", "#9a7b00", "#0d8fa6", "#c23030")
_LABEL: dict[str, Any] = {"xytext": (8, 0), "textcoords": "offset points", "va": "center"}
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "scoreproxy",  # the same results then give the same page
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "grid.color": "#e4e2dd",
    "axes.axisbelow": True,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), "#5d6470"),
}

_Series = list[tuple[Candidate, str, str]]  # each candidate with its label and its colour


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("scorer.compare", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "nats": tables.nats,
        "visible": lambda text: printable(text.replace("\n", "↵")),
        "percent": lambda share: "<0.1%" if share < 0.0005 else f"{share:.1%}",
    }
    # A label leaves out ".gguf", and the words that all names start with, such as "Llama-3-8B-".
    names = [printable(candidate.name).replace(".gguf", "") for candidate in comparison.candidates]
    shared = os.path.commonprefix([name.partition(":")[0] for name in names])  # noqa: RUF071
    labels = [name.removeprefix(re.sub(r"[^-/]*$", "", shared)) for name in names]
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(names))]
    series = list(zip(comparison.candidates, labels, colours, strict=True))
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        return environment.get_template("report.html").render(
            comparison=comparison,
            scope=tables.scope(comparison),
            tables=list(tables.tables(comparison)),
            colours=colours,
            size_chart=_svg(_size_against_kl(series)),
            tail_chart=_svg(_kl_by_percentile(series)),
        )


def _axes(**properties: Any) -> Axes:
    axes: Axes = Figure((7.6, 3.5), dpi=72).add_subplot(yscale="log", **properties)
    return axes


def _size_against_kl(series: _Series) -> Axes:
    is_large = any((candidate.size_bytes or 0) >= 1e9 for candidate, *_ in series)
    unit, scale = ("GB", 1e9) if is_large else ("MB", 1e6)
    axes = _axes(xlabel=f"size, {unit}", ylabel="mean KL, nats", xmargin=0.1, ymargin=0.1)
    for candidate, label, colour in series:
        if (kl := candidate.kl) and kl.mean and candidate.size_bytes:
            point = candidate.size_bytes / scale, kl.mean
            errors = [[abs(end - kl.mean)] for end in kl.interval or (kl.mean, kl.mean)]
            axes.errorbar(*point, errors, fmt="o", color=colour, capsize=3)
            axes.annotate(label, point, color=colour, **_LABEL)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, 0.97 * high), max(high, 1.03 * low))  # do not magnify a tiny difference
    return axes


def _kl_by_percentile(series: _Series) -> Axes:
    axes = _axes(xscale="log", xlabel="percentile of tokens", ylabel="KL, nats")
    for candidate, label, colour in series:
        if points := [(100 - q, kl) for q, kl in candidate.kl_percentiles if kl]:
            axes.plot(*zip(*points, strict=True), ".-", color=colour, markersize=4)
            axes.annotate(label, points[-1], color=colour, **_LABEL)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set(major_formatter=lambda rest, _: f"{100 - rest:g}%", inverted=True)
    return axes


def _svg(axes: Any) -> str | None:
    """Returns None for an empty chart. A KL of zero cannot be drawn on a logarithmic axis."""
    if not axes.texts:
        return None
    low, high = axes.get_ylim()
    if high / low < 5:  # a logarithmic axis this narrow would have too few round values
        axes.set_yscale("linear")
    else:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 2e3 else (1,)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(axis="y")
    axes.autoscale_view()
    placed: list[Bbox] = []
    for label in sorted(axes.texts, key=lambda label: label.xy[1]):
        while label.get_window_extent().padded(1).count_overlaps(placed):  # move it up until clear
            label.set_y(label.get_position()[1] + 3)
        placed.append(label.get_window_extent())
    svg, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.savefig(svg, format="svg", bbox_inches="tight", metadata=no_metadata)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
