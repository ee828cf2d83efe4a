"""The noise floor: the KL of the reference against itself, when only its rounding changes.

Kernels, batch sizes and hardware each round differently, and a quantised model amplifies that. A
candidate that is about this close is as good as the reference.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from scorer.commands.messages import say
from scorer.compare.inputs.corpus import Window
from scorer.compare.inputs.questions import Strict
from scorer.compare.measuring import sketching
from scorer.compare.results import Array
from scorer.errors import ScorerError
from scorer.library import bulk
from scorer.library.scorer import Scorer

_TOKENS, _TOKENS_PER_WINDOW, _MOST_WINDOWS = 1000, 512, 16
# Small and large batches have different kernels. A window that gets the same bits in a small batch
# was scored with that kernel the first time too, so it is tried in a large one.
_BATCHES = (32, 512)


class Noise(Strict):
    kl: NonNegativeFloat
    tokens: PositiveInt


def measure(scorer: Scorer, windows: Sequence[Window]) -> Noise | None:
    """None if no other rounding can be had. A failure here must not lose the reference's scores."""
    if not (chosen := _chosen(windows)):
        return None
    found: list[Array] = []
    try:
        (results,) = bulk.read(scorer, [list(map(sketching.reference_span, chosen))])
        left = list(zip(chosen, map(sketching.sketches_in, results), strict=True))
        for batch in _BATCHES:
            spans = [sketching.candidate_span(*pair) for pair in left]
            again = map(sketching.sketches_in, bulk.try_out(scorer, spans, batch) if spans else ())
            kls = [
                sketching.kl_by_token(window, ours, theirs)[window.counted]
                for (window, ours), theirs in zip(left, again, strict=True)
            ]
            found += [kl for kl in kls if kl.any()]
            left = [pair for pair, kl in zip(left, kls, strict=True) if not kl.any()]
    except ScorerError as error:
        say(f"The noise floor could not be measured: {error}")
        return None
    kl = np.concatenate([np.empty(0), *found])
    return Noise(kl=float(kl.mean()), tokens=len(kl)) if found else None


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
