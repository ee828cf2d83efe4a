"""The report's charts, as SVG."""

import io
import itertools
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from scorer.compare.results import Comparison
from scorer.compare.terminal import printable

COLOURS = ("#1762b0", "#d9620f", "#12855c", "#b03a8c", "#7a5cd0", "#9a7b00", "#0d8fa6", "#c23030")
_FAINT, _LINE = "#5d6470", "#e4e2dd"
_LABEL_HEIGHT = 13  # points
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "scoreproxy",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _FAINT,
    "axes.axisbelow": True,
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "grid.color": _LINE,
}

_Label = tuple[int, float, float]  # a candidate's index, and its point


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def size_against_kl(comparison: Comparison) -> str | None:
    """None if no candidate can stand on a logarithmic axis."""

    def draw(axes: Axes) -> list[_Label]:
        is_large = any((c.size_bytes or 0) >= 1e9 for c in comparison.candidates)
        labels = []
        for index, candidate in enumerate(comparison.candidates):
            if (kl := candidate.kl) and kl.mean and candidate.size_bytes:
                size = candidate.size_bytes / (1e9 if is_large else 1e6)
                low, high = kl.interval or (kl.mean, kl.mean)
                errors = [[kl.mean - low], [high - kl.mean]]
                axes.errorbar(size, kl.mean, errors, fmt="o", color=colour(index), capsize=3)
                labels.append((index, size, kl.mean))
        axes.set(xlabel=f"size, {'GB' if is_large else 'MB'}", ylabel="mean KL, nats")
        axes.margins(0.1)
        low, high = axes.get_xlim()
        axes.set_xlim(min(low, 0.97 * high), max(high, 1.03 * low))  # like sizes stay together
        return labels

    return _chart(comparison, draw)


def tails(comparison: Comparison) -> str | None:
    def draw(axes: Axes) -> list[_Label]:
        labels = []
        for index, candidate in enumerate(comparison.candidates):
            if points := [(100 - q, kl) for q, kl in candidate.kl_percentiles if kl]:
                axes.plot(*zip(*points, strict=True), ".-", color=colour(index), markersize=4)
                labels.append((index, *points[-1]))
        axes.set(xscale="log", xlabel="percentile of tokens", ylabel="KL, nats")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda rest, _: f"{100 - rest:g}%"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.invert_xaxis()
        return labels

    return _chart(comparison, draw)


def _chart(comparison: Comparison, draw: Callable[[Axes], list[_Label]]) -> str | None:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure((7.6, 3.5), dpi=72)
        axes = figure.add_subplot(yscale="log")
        if not (labels := draw(axes)):
            return None
        low, high = axes.get_ylim()
        if high / low < 5:  # too narrow for round values on a logarithmic axis
            axes.set_yscale("linear")
        else:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 2e3 else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y")
        _label(axes, labels, short_names([c.name for c in comparison.candidates]))
        svg = io.StringIO()
        unnamed = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata=unnamed)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _label(axes: Axes, labels: list[_Label], names: Sequence[str]) -> None:
    """Right of its point, and moved up until it is clear of the others."""
    axes.autoscale_view()
    placed: list[Bbox] = []
    for index, x, y in sorted(labels, key=lambda label: label[2]):
        label = axes.annotate(
            names[index],
            (x, y),
            (8, 0),
            textcoords="offset points",
            va="center",
            color=colour(index),
        )
        for rise in itertools.count(0, _LABEL_HEIGHT // 4):
            label.set_position((8, rise))
            if not label.get_window_extent().padded(1).count_overlaps(placed):
                break
        placed.append(label.get_window_extent())


def short_names(names: Sequence[str]) -> list[str]:
    """Without the extension, or the words that all start with."""
    names = [printable(name).replace(".gguf", "") for name in names]
    shared = os.path.commonprefix([name.partition(":")[0] for name in names])  # noqa: RUF071
    start = re.match(r".*[-/]|", shared)
    return [name[start.end() if start else 0 :] for name in names]
