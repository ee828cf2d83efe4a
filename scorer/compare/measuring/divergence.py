"""Estimates KL divergence from a sketch: 320 tokens of the reference's next-token distribution.

Saving whole rows of logits would take hundreds of kB for each token. A sketch's first slots, its
head, hold the likeliest tokens. The other slots are sampled from the remaining tokens, the tail,
in proportion to probability. A candidate's row is read at the same ids.

If the tails have masses p and q, KL is the sum over the head, plus p log(p / q), plus p times the
KL between the two tails. Only that last term is an estimate.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scorer.compare.results import Array
from scorer.errors import ScorerError
from scorer.scores import Floats, Ids

Sketcher = Callable[[Floats, int, Array], Array]

SLOTS = 320
_LEAST_MASS = 1e-30  # a float32 sum below this has lost its precision, and is taken as zero
_SKETCHES_AT_ONCE = 1024  # bounds the temporary arrays, since a window can be very long

# `logprob` is that of the true token, and `best` is the model's top token.
PREDICTION = np.dtype([("logprob", "<f4"), ("best", "<i4"), ("best_logprob", "<f4")])
_SAMPLE = [("ids", "<i4", (SLOTS,)), ("logprobs", "<f4", (SLOTS,))]
SKETCH = np.dtype([*PREDICTION.descr, ("head", "<i4"), ("tail_mass", "<f4"), *_SAMPLE])


def read_row(
    sketcher: Sketcher, tokens: Ids, given: Sequence[Array], row: int, logits: Floats, total: float
) -> bytes:
    """Sketches one row in the scoring process, so that logits never leave that process.

    `given` holds the sketcher's last argument for each row, and `total` is this row's log-sum-exp.
    """
    if not len(given[row]):  # a token that is not scored, such as the user's in a chat
        return b""
    return sketcher(logits - np.float32(total), tokens[row], given[row]).tobytes()


def sample(logprobs: Floats, token: int, uniforms: Array) -> Array:
    """Sketches the reference's row, once for each random number in [0, 1)."""
    masses = np.exp(logprobs)
    head = _head(masses)
    masses[head] = 0
    ids, tail_mass = np.full((len(uniforms), SLOTS), logprobs.argmax()), masses.sum()
    ids[:, : len(head)] = head
    if tail_mass > _LEAST_MASS:  # systematic sampling: evenly spaced points on the cumulative mass
        cumulative, count = np.cumsum(masses, dtype=np.float64), SLOTS - len(head)
        points = (np.arange(1, count + 1) - uniforms[:, None]) / count * cumulative[-1]
        ids[:, len(head) :] = np.searchsorted(cumulative, points)
    return _sketches(logprobs, token, len(head), tail_mass, ids)


def match(logprobs: Floats, token: int, reference: Array) -> Array:
    """Sketches a candidate's row at the ids that the reference's sketches hold."""
    ids, head = reference["ids"], reference["head"][0]
    if (absent := ids.max() + 1 - len(logprobs)) > 0:  # the reference's vocabulary is padded
        logprobs = np.pad(logprobs, (0, absent), constant_values=-np.inf)
    # The tail is summed, since 1 minus the head's mass is rounding noise where the model is sure.
    masses = np.exp(logprobs)
    masses[ids[0, :head]] = 0
    return _sketches(logprobs, token, head, masses.sum(), ids)


def _sketches(logprobs: Floats, token: int, head: int, tail_mass: float, ids: Array) -> Array:
    best = logprobs.argmax()
    shared = (logprobs[token], best, logprobs[best], head, tail_mass)
    return np.array([(*shared, some, logprobs[some]) for some in ids], SKETCH)


def _head(masses: Floats) -> Array:
    """The tokens that are so likely that sampling with the slots left would surely draw them."""
    count = min(SLOTS, len(masses))
    top = np.argpartition(masses, -count)[-count:]
    top = top[np.lexsort((top, -masses[top]))]
    held = masses[top]
    masses[top] = 0
    remaining = masses.sum() + np.cumsum(held[::-1], dtype=np.float64)[::-1]
    masses[top] = held
    is_uncertain = held * np.arange(SLOTS, SLOTS - count, -1) <= remaining
    is_uncertain[-1] = True  # the tail keeps at least one slot
    return top[: is_uncertain.argmax()]


def divergence(reference: Array, candidate: Array) -> Array:
    """KL(reference || candidate) in nats, for each pair of sketches."""
    if not (np.isfinite(candidate["logprobs"]).all() and np.isfinite(candidate["logprob"]).all()):
        raise ScorerError(
            "it gives zero probability to a token that the reference predicts or that the inputs "
            "hold, so its divergence or perplexity is infinite"
        )
    cuts = range(_SKETCHES_AT_ONCE, len(reference), _SKETCHES_AT_ONCE)
    return np.concatenate([*map(_divergence, np.split(reference, cuts), np.split(candidate, cuts))])


def _divergence(reference: Array, candidate: Array) -> Any:
    """With gap = log q - log p, KL is the mean of -gap under p, and so that of expm1(gap) - gap.

    The second form is never negative, and cancels the rounding error of a log-sum-exp.
    """
    logprobs = reference["logprobs"].astype(np.float64)
    gaps = candidate["logprobs"] - logprobs
    in_head = np.arange(SLOTS) < reference["head"][:, None]
    p, q = (np.maximum(r["tail_mass"].astype(float), _LEAST_MASS) for r in (reference, candidate))
    tail_gap = np.log(q / p)
    head = np.sum(np.exp(logprobs) * (np.expm1(gaps) - gaps), axis=1, where=in_head)
    return head + p * (np.expm1(tail_gap) - tail_gap + _tail(gaps - tail_gap[:, None], ~in_head))


def _tail(gaps: Array, sampled: Array) -> Any:
    """The KL between the tails: the sample's mean of -gap, with expm1(gap) as a control variate.

    That cancels the noise of small gaps but adds noise to large ones, so it gets the weight that
    is best for normally distributed gaps. It is limited to six standard errors, or else one rare
    token that the candidate favours would invent a huge divergence at its position.
    """
    variance = np.var(gaps, axis=1, where=sampled)
    bound = 6 * np.sqrt(variance / sampled.sum(axis=1))
    limited = np.clip(variance, 1e-30, 700)  # the weight would be 0 / 0 below, and overflow above
    control = limited / np.expm1(limited) * np.mean(np.expm1(gaps), axis=1, where=sampled)
    return np.maximum(np.clip(control, -bound, bound) - np.mean(gaps, axis=1, where=sampled), 0)


def predictions(sketches: Array, counts: Ids) -> Array:
    """One for each scored token, where `counts` is the number of sketches that each token has."""
    last_of_each = counts.cumsum()[counts > 0] - 1
    return np.array(sketches[list(PREDICTION.names or ())][last_of_each], PREDICTION)
