"""The noise floor: the KL of the reference against itself, when only its rounding changes.

Kernels, batch sizes and hardware each round differently, and a quantised model amplifies that. A
candidate that is about this close is as good as the reference.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from scorer.compare import sketching, terminal
from scorer.compare.corpus import Window
from scorer.compare.questions import Strict
from scorer.errors import ScorerError
from scorer.library.bulk import BulkScorer

_TOKENS, _TOKENS_PER_WINDOW, _MOST_WINDOWS = 1000, 512, 16
_BATCH = 32  # on a CPU, batches this small have kernels of their own
_OTHER_WIDTH = {"f16": "f32", "bf16": "f32", "f32": "f16"}


class Noise(Strict):
    kl: NonNegativeFloat
    tokens: PositiveInt


def measure(scorer: BulkScorer, windows: Sequence[Window]) -> Noise | None:
    """None if there are no windows, or if it fails. That must not lose the reference's scores."""
    kinds = zip(("cache_type_k", "cache_type_v"), scorer.options.settings.cache_types, strict=True)
    changes: dict[str, object] = {name: _OTHER_WIDTH.get(kind, kind) for name, kind in kinds}
    if not (chosen := _chosen(windows)):
        return None
    try:
        (results,) = scorer.read([list(map(sketching.reference_span, chosen))])
        found = []
        for window, ours in zip(chosen, map(sketching.sketches_in, results), strict=True):
            (theirs,) = scorer.try_out([sketching.candidate_span(window, ours)], changes, _BATCH)
            found.append(sketching.kl_by_token(window, ours, sketching.sketches_in(theirs)))
    except ScorerError as error:
        terminal.say(f"The noise floor could not be measured: {error}")
        return None
    kl = np.concatenate(found)
    return Noise(kl=float(kl.mean()), tokens=len(kl))


def _chosen(windows: Sequence[Window]) -> list[Window]:
    """The starts of a few windows, from all over the corpus."""
    chosen, count = [], 0
    for index in np.random.default_rng(0).permutation(len(windows))[:_MOST_WINDOWS]:
        window = windows[index]
        stop = np.flatnonzero(window.scored)[:_TOKENS_PER_WINDOW][-1] + 1
        chosen.append(Window(window.tokens[:stop], window.scored[:stop]))
        if (count := count + stop) >= _TOKENS:
            break
    return chosen
