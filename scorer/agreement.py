"""Tells whether two runs are of the same model, by their distance in units of its own rounding.

That rounding noise is the distance between two runs on one device, of which one has another type
of KV cache and other batches. So no tolerance depends on the model's size or quantisation.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scorer.errors import LoadError
from scorer.model import Model
from scorer.options import DEFAULT_CACHE_TYPE
from scorer.work import Scored, Trial

TEXT = (
    "The lighthouse keeper counted 47 ships in March, 112 in April and only 9 in May. She wrote "
    "each name in a green ledger: Albatross, Marigold, Quince, Tern. Her brother Osric, who mended "
    "nets in the village of Pellworth, thought the habit a waste of ink.\n\n"
    "def total(ships):\n    return sum(month.count for month in ships if month.open)\n\n"
    "In the autumn a storm took the roof off the oil store, and the ledger lay in salt water for "
    "three days. She dried it page by page above the stove. Half of the ink had run, so she asked "
    "the pilots, the harbour master and even Osric what they remembered, and each told her "
    "something else. Der Winter war lang, und niemand kam.\n\n"
    "When the inspector came, he asked how many ships had passed in April, what the first of them "
    "was called, and where her brother lived. She answered that"
)

LEAST_NOISE = 0.01  # nats; what two builds may differ by, however exact the weights
# A GPU rounds in other places than the CPU does, which the noise of one device does not show.
MOST_NOISES_ACROSS_DEVICES = 2.0


async def rounded_otherwise(model: Model, trial: Trial, quantises_cache: bool) -> list[Scored]:
    """With another type of KV cache and smaller batches, which only change the rounding."""
    kind, trial = DEFAULT_CACHE_TYPE if quantises_cache else "q8_0", trial._replace(batch_size=32)
    changes = trial.changes | {"cache_type_k": kind, "cache_type_v": kind}
    try:
        return await model.score(trial._replace(changes=changes))
    except LoadError:  # not every model takes a quantised cache
        return await model.score(trial)


def distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Each has a row for each position, with the log-probabilities of the same few tokens.

    It is the median over positions, since one expert that flips moves a single position far.
    """
    return float(np.median(np.abs(first - second).mean(axis=1)))
