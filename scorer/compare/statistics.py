"""95% intervals and paired tests for values that are correlated within a window.

Tokens are not independent samples, so errors are estimated over blocks of them. A block is one
window or one chat. With more than 64 of those, neighbours are joined into 64 blocks, since they
often come from the same document.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from scorer.compare.results import Array, Estimate

_LEVEL = 0.05
FEWEST_BLOCKS = 5
MOST_BLOCKS = 64  # more would hardly narrow an interval
_Z = float(special.ndtri(1 - _LEVEL / 2))


class Blocks:
    """Groups tokens into blocks. `units` gives the number of each token's window or chat."""

    def __init__(self, units: Array) -> None:
        distinct, ranks = np.unique(units, return_inverse=True)
        self._block = ranks * min(len(distinct), MOST_BLOCKS) // len(distinct)
        self._sizes = np.bincount(self._block).astype(float)
        # Kish's effective sample size: a short window or chat counts as less than a whole block.
        self.effective = float(self._sizes.sum() ** 2 / np.square(self._sizes).sum())
        self.suffice = round(self.effective) >= FEWEST_BLOCKS
        self._t = float(special.stdtrit(self.effective - 1, 1 - _LEVEL / 2))

    def mean(self, values: Array) -> Estimate:
        mean, error = self._mean_and_error(values)
        margin = self._t * error
        return Estimate(mean, (mean - margin, mean + margin) if self.suffice else None)

    def positive_mean(self, values: Array) -> Estimate:
        """The interval is symmetric on the log scale, which suits a long upper tail like KL's."""
        mean, error = self._mean_and_error(values)
        factor = math.exp(self._t * error / mean) if mean and self.suffice else 1
        return Estimate(mean, (mean / factor, mean * factor) if self.suffice else None)

    def share(self, hits: Array) -> Estimate:
        """Wilson's interval, for as many independent tokens as would give the blocks' error."""
        share, error = self._mean_and_error(hits)
        if not self.suffice:
            return Estimate(share, None)
        count = min(len(hits), share * (1 - share) / error**2 if error else math.inf)
        return wilson(share, count * (_Z / self._t) ** 2)

    def p_value(self, differences: Array) -> float | None:
        """A two-sided t-test of whether the mean difference is zero."""
        mean, error = self._mean_and_error(differences)
        if not self.suffice:
            return None
        if not error:
            return float(not mean)
        return float(2 * special.stdtr(self.effective - 1, -abs(mean) / error))

    def _mean_and_error(self, values: Array) -> tuple[float, float]:
        """The standard error is the jackknife's, which holds up when blocks differ in size."""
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
    low, high = max(centre - margin, 0), min(centre + margin, 1)
    return Estimate(share, (min(low, share), max(high, share)))


def mcnemar(lost: int, gained: int) -> float:
    """The p-value of the exact two-sided test that answers flip either way equally often."""
    return min(1.0, 2 * float(special.bdtr(min(lost, gained), lost + gained, 0.5)))


def jackknife(
    value: float, parts: Sequence[Array], weights: Array
) -> tuple[Estimate, float | None]:
    """The interval of a weighted sum of independent parts, and the p-value that it is zero.

    Each part is given as its values without each of its blocks in turn.
    """
    freedoms = np.array([len(part) - 1 for part in parts])
    with np.errstate(all="ignore"):
        variances = np.square(weights) * freedoms * [part.var() for part in parts]
        error = np.sqrt(variances.sum())
        freedom = variances.sum() ** 2 / np.sum(variances**2 / freedoms)  # Welch's rule
    has_spread = np.isfinite(freedom) and error > 1e-12 * abs(value)
    if not (has_spread and freedoms.sum() + 1 >= FEWEST_BLOCKS):
        return Estimate(value, None), None
    margin = float(special.stdtrit(freedom, 1 - _LEVEL / 2) * error)
    p_value = float(2 * special.stdtr(freedom, -abs(value) / error))
    return Estimate(value, (value - margin, value + margin)), p_value


def holm(p_values: Sequence[float | None]) -> list[bool]:
    """Which tests are significant, such that the chance of any false claim is at most 5%."""
    given = [1 if p is None else p for p in p_values]
    failing = (p for rank, p in enumerate(sorted(given)) if p > _LEVEL / (len(given) - rank))
    least_failing = next(failing, math.inf)
    return [p < least_failing for p in given]
