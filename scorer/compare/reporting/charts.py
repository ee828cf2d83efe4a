"""The report's charts, as SVG. They are drawn at a phone's width, so their text never shrinks."""

import io
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, NullLocator
from matplotlib.transforms import Bbox

from scorer.commands.messages import printable
from scorer.compare.reporting import tables
from scorer.compare.results import Candidate, Comparison, Estimate, GridColumn, ModelResult

COLOURS = 8

_SIZE = (4.4, 3.7)  # inches, at 72 pixels each
_LONGEST_LABEL = 8  # characters; a longer name is shown by its number
_LONGEST_TITLE = 28
# The page's colours depend on its theme. These stand in for them until the SVG is written.
_VARIABLES = ["faint", "line", *(f"series-{n}" for n in range(COLOURS))]
_STAND_INS = {name: f"#0102{n:02x}" for n, name in enumerate(_VARIABLES)}
_FAINT = _STAND_INS["faint"]
_LABEL: dict[str, Any] = {"xytext": (7, 0), "textcoords": "offset points", "va": "center"}
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "scoreproxy",  # the same results then give the same page
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 11,
    "grid.color": _STAND_INS["line"],
    "axes.axisbelow": True,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _FAINT),
}


class _Series(NamedTuple):
    model: ModelResult
    label: str
    colour: str

    @property
    def candidate(self) -> Candidate:
        """The reference has no KL."""
        return self.model if isinstance(self.model, Candidate) else Candidate(self.model.name)


_Plot = Callable[[Axes, list[_Series]], None]


def draw(comparison: Comparison, ranks: Mapping[int, int]) -> dict[str, str | None]:
    """By name. None stands for an empty chart."""
    models, grid = comparison.models, comparison.grid
    colours = (_STAND_INS[f"series-{n % COLOURS}"] for n in range(len(models)))
    series = list(map(_Series, models, _labels(comparison, ranks), colours))
    floor = comparison.noise_floor.kl if comparison.noise_floor else 0

    def against_size(*kinds: str) -> _Plot:
        for n, column in (
            (n, c) for kind in kinds for n, c in enumerate(grid.columns) if c.kind == kind
        ):
            return partial(_against_size, column, [row.cells[n] for row in grid.rows])
        return lambda axes, series: None

    plots: dict[str, tuple[_Plot, float | None]] = {
        "score": (against_size("mean", "task"), None),
        "distance": (against_size("kl"), floor),
        "positions": (_kl_by_position, floor),
        "percentiles": (_kl_by_percentile, 0),
    }
    found = {}
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        for name, (plot, line) in plots.items():
            axes = Figure(_SIZE, dpi=72, layout="constrained").add_subplot(ymargin=0.1)
            plot(axes, series)
            found[name] = _svg(axes, line) if axes.texts else None
    return found


def _labels(comparison: Comparison, ranks: Mapping[int, int]) -> list[str]:
    """Leaves out ".gguf", and the words that all names start with, such as "Llama-3-8B-"."""
    names = [printable(model.name).replace(".gguf", "") for model in comparison.models]
    shared = os.path.commonprefix([names[row].partition("=")[0] for row in ranks])  # noqa: RUF071
    labels = [name.removeprefix(re.sub(r"[^-/:]*$", "", shared)) for name in names]
    return [
        f"#{ranks[row]}"
        if row in ranks and (len(label) > _LONGEST_LABEL or labels.count(label) > 1)
        else label[-_LONGEST_LABEL:]
        for row, label in enumerate(labels)
    ]


def _against_size(
    column: GridColumn, cells: Sequence[Estimate | None], axes: Axes, series: list[_Series]
) -> None:
    is_large = any((model.size_bytes or 0) >= 1e9 for model, *_ in series)
    unit, scale = ("GB", 1e9) if is_large else ("MB", 1e6)
    is_kl, factor = column.kind == "kl", 100 if column.is_percent else 1
    name = printable(tables.heading(column))[-_LONGEST_TITLE:] + ", %" * column.is_percent
    axes.set(xlabel=f"size, {unit}", ylabel="mean KL, nats" if is_kl else name, xmargin=0.1)
    for one, cell in zip(series, cells, strict=True):
        if cell and (cell.value or not is_kl) and one.model.size_bytes:
            point = one.model.size_bytes / scale, factor * cell.value
            is_bound = is_kl and one.candidate.kl_is_lower_bound
            errors = [[factor * abs(end - cell.value)] for end in cell.interval or [cell.value] * 2]
            axes.errorbar(*point, errors, fmt="^" if is_bound else "o", color=one.colour, capsize=3)
            axes.annotate("≥" * is_bound + one.label, point, color=one.colour, **_LABEL)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, 0.97 * high), max(high, 1.03 * low))  # do not magnify a tiny difference
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _kl_by_position(axes: Axes, series: list[_Series]) -> None:
    axes.set(xlabel="tokens of context", ylabel="mean KL, nats")
    axes.set_xscale("log", base=2)
    for one in series:
        ranges = one.candidate.kl_by_position
        _line(axes, one, [((r.first * r.last) ** 0.5, r.kl.value) for r in ranges])
    axes.xaxis.set(major_locator=LogLocator(2, numticks=5), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")


def _kl_by_percentile(axes: Axes, series: list[_Series]) -> None:
    axes.set(xscale="log", xlabel="percentile of tokens", ylabel="KL, nats")
    for one in series:
        _line(axes, one, [(100 - q, kl) for q, kl in one.candidate.kl_percentiles])
    axes.set_xticks([rest for rest in (50, 10, 1, 0.1, 0.01) if rest >= axes.get_xlim()[0]])
    axes.xaxis.set(major_formatter=lambda rest, _: f"{100 - rest:g}%", inverted=True)
    axes.xaxis.set_minor_formatter(NullFormatter())


def _line(axes: Axes, one: _Series, points: list[tuple[float, float]]) -> None:
    """A KL of zero cannot be drawn on a logarithmic axis."""
    if points := [point for point in points if point[1]]:
        style = ".--" if one.candidate.kl_is_lower_bound else ".-"
        axes.plot(*zip(*points, strict=True), style, color=one.colour, markersize=5)
        axes.annotate(
            "≥" * one.candidate.kl_is_lower_bound + one.label,
            points[-1],
            color=one.colour,
            **_LABEL,
        )


def _scale_kl(axes: Any, floor: float) -> None:
    low, high = axes.dataLim.intervaly
    if floor > low / 100:  # one far below the data would only squeeze it
        axes.axhline(floor, color=_FAINT, linestyle=":", linewidth=1)
        place = {"xycoords": ("axes fraction", "data"), "va": "bottom", "color": _FAINT}
        axes.annotate("noise floor", (0.03, floor), **place)
        low, high = min(low, floor), max(high, floor)
    if high > 5 * low:  # a narrower logarithmic axis would have too few round values
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    else:
        axes.set_ylim(0, high * 1.1)


def _svg(axes: Any, floor: float | None) -> str:
    """`floor` is None unless the chart shows KL."""
    labels = list(axes.texts)
    if floor is not None:
        _scale_kl(axes, floor)
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(axis="y")
    axes.figure.draw_without_rendering()
    placed: list[Bbox] = []
    for label in sorted(labels, key=lambda label: label.xy[1]):
        while label.get_window_extent().padded(1).count_overlaps(placed):  # move it up until clear
            label.set_y(label.get_position()[1] + 3)
        placed.append(label.get_window_extent())
    svg, no_metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    text = svg.getvalue()[svg.getvalue().index("<svg") :]
    for name, stand_in in _STAND_INS.items():
        text = text.replace(f": {stand_in}", f": var(--{name})")
    return text
