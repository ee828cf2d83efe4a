"""A `Span.reader` that turns a whole row of logits into a few numbers.

It runs in the scoring process, beside the row, because a row is far too large to send. A top k is
no substitute: most of a position's entropy can lie beyond its thousand likeliest tokens.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scorer.scores import LOWEST_LOGPROB, Floats, Ids

# Tokens below this add nothing to a sum. Raising them to it avoids 0 * inf for a banned token, and
# denormal floats, which are slow.
_NEGLIGIBLE_LOGPROB = np.float32(-70)


class Statistics(NamedTuple):
    """Of one position's distribution p, in nats. What was not asked for is None."""

    entropy: float | None = None
    variance: float | None = None  # of log p under p itself
    log_mass: float | None = None  # that the token is any of `StatisticsReader.mass_of`


@dataclass(frozen=True, eq=False)
class StatisticsReader:
    moments: bool = False
    mass_of: Ids | None = None

    def __call__(self, index: int, logits: Floats, normaliser: float) -> Statistics:
        entropy, variance = _moments(logits, normaliser) if self.moments else (None, None)
        if self.mass_of is None:
            return Statistics(entropy, variance)
        return Statistics(entropy, variance, _log_mass(logits.take(self.mass_of), normaliser))


def _moments(logits: Floats, normaliser: float) -> tuple[float, float]:
    logprobs = logits - np.float32(normaliser)
    np.maximum(logprobs, _NEGLIGIBLE_LOGPROB, out=logprobs)
    weights = np.exp(logprobs)
    total = float(weights.sum())  # 1, but for the rounding of the normaliser
    # Products are summed by numpy and not by BLAS, whose bits depend on its number of threads.
    scratch = weights * logprobs
    mean = float(scratch.sum()) / total
    # Squaring the distances from the mean cannot give a negative variance, as E[x²] - E[x]² can.
    np.square(np.subtract(logprobs, np.float32(mean), out=scratch), out=scratch)
    variance = float(np.multiply(scratch, weights, out=scratch).sum()) / total
    return max(math.log(total) - mean, 0.0), variance


def _log_mass(chosen: Floats, normaliser: float) -> float:
    if (peak := float(chosen.max(initial=-np.inf))) == -math.inf:
        return LOWEST_LOGPROB
    np.maximum(chosen - np.float32(peak), _NEGLIGIBLE_LOGPROB, out=chosen)
    log_mass = peak + math.log(float(np.exp(chosen, out=chosen).sum())) - normaliser
    return min(max(log_mass, LOWEST_LOGPROB), 0.0)
