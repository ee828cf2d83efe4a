"""95% intervals and paired tests for values that are correlated within a window.

The sample is the blocks, and not the tokens. A block is one window or chat, or, where there are
many, a run of neighbours, since those often come from one document.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from scorer.compare.divergence import Records

LEVEL = 0.05
FEWEST_BLOCKS = 5
_MOST_BLOCKS = 64  # more would hardly narrow an interval
_Z = float(special.ndtri(1 - LEVEL / 2))

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None where there is too little data for one

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value, *ends = np.exp([self.value, *(self.interval or ())]).tolist()
        return Estimate(value, (ends[0], ends[1]) if ends else None)


class Blocks:
    """`units` gives the window or chat of each value."""

    def __init__(self, units: Records) -> None:
        distinct, ranks = np.unique(units, return_inverse=True)
        self._block = ranks * min(len(distinct), _MOST_BLOCKS) // len(distinct)
        self._sizes = np.bincount(self._block).astype(float)
        # Kish's count: a short last window, or a short chat, is less than a whole block.
        self.effective = float(self._sizes.sum() ** 2 / np.square(self._sizes).sum())
        self.suffice = round(self.effective) >= FEWEST_BLOCKS
        self._t = float(special.stdtrit(self.effective - 1, 1 - LEVEL / 2))

    def mean(self, values: Records) -> Estimate:
        mean, error = self._mean_and_error(values)
        margin = self._t * error
        return Estimate(mean, (mean - margin, mean + margin) if self.suffice else None)

    def positive_mean(self, values: Records) -> Estimate:
        """On the log scale, which suits values with a long upper tail."""
        mean, error = self._mean_and_error(values)
        if not self.suffice:
            return Estimate(mean, None)
        factor = math.exp(self._t * error / mean) if mean else 1
        return Estimate(mean, (mean / factor, mean * factor))

    def share(self, hits: Records) -> Estimate:
        """Wilson's interval, for as many independent tokens as would give the blocks' error."""
        share, error = self._mean_and_error(hits)
        if not self.suffice:
            return Estimate(share, None)
        count = min(len(hits), share * (1 - share) / error**2 if error else math.inf)
        return wilson(share, count * (_Z / self._t) ** 2)

    def p_value(self, differences: Records) -> float | None:
        """Two-sided, for a mean of 0."""
        mean, error = self._mean_and_error(differences)
        if not self.suffice:
            return None
        if not error:
            return float(not mean)
        return float(2 * special.stdtr(self.effective - 1, -abs(mean) / error))

    def _mean_and_error(self, values: Records) -> tuple[float, float]:
        """The jackknife's standard error, which holds up when blocks differ in size."""
        sums, count = np.bincount(self._block, values), len(self._sizes)
        mean = float(sums.sum() / len(values))
        if count == 1:
            return mean, math.nan
        without_each = (sums.sum() - sums) / (len(values) - self._sizes)
        return mean, math.sqrt((count - 1) * without_each.var())


def wilson(share: float, count: float) -> Estimate:
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(
        share, (max(min(centre - margin, share), 0), min(max(centre + margin, share), 1))
    )


def mcnemar(lost: int, gained: int) -> float:
    """The exact two-sided test: is either way of flipping likelier than the other?"""
    return min(1.0, 2 * float(special.bdtr(min(lost, gained), lost + gained, 0.5)))


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant, such that the chance of any false claim is within the level."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] > LEVEL / (len(p_values) - rank):
            break
        significant[index] = True
    return significant
