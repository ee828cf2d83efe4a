"""Sends windows to a model in batches, and gets a sketch of each scored token's row back."""

import zlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import cast

import numpy as np

from scorer.commands.messages import progress_bar
from scorer.compare.inputs.corpus import Window
from scorer.compare.measuring import divergence
from scorer.compare.measuring.divergence import SKETCH, Sketcher
from scorer.compare.results import Array
from scorer.library import bulk
from scorer.library.scorer import Scorer
from scorer.work import Scored, Span

Batches = Generator[list[Array], None, None]  # each has the sketches of some windows
Spanner = Callable[[Window], Span]

_TOKENS_ON_A_CPU = 512
_DECODES_ON_A_DEVICE = 8  # a device idles at the end of each of our batches, so it gets large ones


def tokens_per_batch(scorer: Scorer) -> int:
    on_device = _DECODES_ON_A_DEVICE * scorer.options.settings.least_batch
    return _TOKENS_ON_A_CPU if scorer.repeatable else on_device


def batches(scorer: Scorer, windows: Sequence[Window]) -> list[list[Window]]:
    """They depend only on the windows and the settings, since their shapes can change scores."""
    found: list[list[Window]] = []
    room = 0
    for window in windows:
        if room <= 0:
            found.append([])
            room = tokens_per_batch(scorer)
        found[-1].append(window)
        room -= len(window.tokens)
    return found


def reference_span(window: Window) -> Span:
    # Seeded by the window's tokens, so it has the same sample in any corpus and after a resume.
    random = np.random.default_rng(zlib.crc32(window.tokens.tobytes()))
    return _span(window, divergence.sample, random.random(int(window.sketch_counts().sum())))


def candidate_span(window: Window, reference: Array) -> Span:
    return _span(window, divergence.match, reference)


def sketches_in(result: Scored) -> Array:
    return np.frombuffer(b"".join(cast(list[bytes], result.row_values)), SKETCH)


def kl_by_token(window: Window, reference: Array, candidate: Array) -> Array:
    """The mean over each scored token's sketches."""
    counts = window.sketch_counts()[window.scored]
    sums = np.add.reduceat(divergence.divergence(reference, candidate), counts.cumsum() - counts)
    return np.asarray(sums / counts)


def _span(window: Window, sketcher: Sketcher, given: Array) -> Span:
    """`given` has one value for each sketch, which `sketcher` gets with the row of logits."""
    tokens, first = window.tokens, int(window.scored.argmax())
    by_row = np.split(given, window.sketch_counts()[first:-1].cumsum())
    reader = partial(divergence.read_row, sketcher, tokens[first:], by_row)
    return Span(tokens, first, reader=reader)


def read(
    label: str, scorer: Scorer, windows: Sequence[Window], span: Spanner, done: int
) -> Batches:
    """Skips the first `done` batches."""
    every = batches(scorer, windows)
    sizes = [sum(int(window.scored.sum()) for window in batch) for batch in every]
    with progress_bar(label, "token", sum(sizes), sum(sizes[:done])) as progress:
        scored = bulk.read(scorer, (list(map(span, batch)) for batch in every[done:]))
        for size, results in zip(sizes[done:], scored, strict=True):
            yield list(map(sketches_in, results))
            progress.update(size)
