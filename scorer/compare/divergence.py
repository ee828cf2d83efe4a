"""KL divergence from a small sample of the reference's distribution.

A sketch has a fixed number of slots. The likeliest tokens, its head, are kept for certain. The
other slots are drawn from the tail, in proportion to probability. The head ends where a token is
no longer sure to be drawn, so the split follows each distribution and suits any vocabulary.

With tail masses p and q, the divergence is the head's sum, plus p log(p / q), plus p times the
divergence between the two tails. Only that last term is estimated.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scorer.errors import ScorerError
from scorer.scores import Floats, Ids

Records = NDArray[Any]
Doubles = NDArray[np.float64]

SLOTS = 320
_LEAST_MASS = 1e-30  # a float32 sum below this has lost its precision, and counts for nothing
_STANDARD_ERRORS = 6
_ROWS_AT_ONCE = 1024  # a window can be very long

# What one model says at one position: of the true token, and of the token that it would pick.
PREDICTION = np.dtype([("logprob", "<f4"), ("best", "<i4"), ("best_logprob", "<f4")])
SKETCH = np.dtype(
    [
        *PREDICTION.descr,
        ("head", "<i4"),
        ("tail_mass", "<f4"),
        ("ids", "<i4", (SLOTS,)),
        ("logprobs", "<f4", (SLOTS,)),
    ]
)


@dataclass(frozen=True)
class Sketcher:
    """Reads the reference's rows of one window. Row n gets the sketches from `bounds[n]` on."""

    bounds: Ids
    tokens: Ids  # the true one, for each row
    uniforms: Doubles  # for each sketch

    def __call__(self, index: int, logits: Floats, normaliser: float) -> bytes:
        uniforms = self.uniforms[self.bounds[index] : self.bounds[index + 1]]
        if not len(uniforms):
            return b""
        logprobs = logits - np.float32(normaliser)
        masses = np.exp(logprobs)
        head = _head(masses)
        masses[head] = 0
        tail_mass = masses.sum()
        ids = np.full((len(uniforms), SLOTS), logprobs.argmax())
        ids[:, : len(head)] = head
        if tail_mass > _LEAST_MASS:
            ids[:, len(head) :] = _draw(masses, SLOTS - len(head), uniforms)
        return _records(logprobs, self.tokens[index], len(head), tail_mass, ids)


@dataclass(frozen=True)
class Matcher:
    """Reads a candidate's rows at the ids that the reference's sketches hold."""

    bounds: Ids
    tokens: Ids
    heads: Ids
    ids: Ids

    def __call__(self, index: int, logits: Floats, normaliser: float) -> bytes:
        ids = self.ids[self.bounds[index] : self.bounds[index + 1]]
        if not len(ids):
            return b""
        logprobs, head = logits - np.float32(normaliser), self.heads[self.bounds[index]]
        if (absent := ids.max() + 1 - len(logprobs)) > 0:  # the reference's vocabulary is padded
            logprobs = np.pad(logprobs, (0, absent), constant_values=-np.inf)
        # One minus the head's mass would be rounding noise wherever the model is sure.
        masses = np.exp(logprobs)
        masses[ids[0, :head]] = 0
        return _records(logprobs, self.tokens[index], head, masses.sum(), ids)


def _records(logprobs: Floats, token: int, head: int, tail_mass: float, ids: Records) -> bytes:
    best = logprobs.argmax()
    shared = (logprobs[token], best, logprobs[best], head, tail_mass)
    return np.array([(*shared, some, logprobs[some]) for some in ids], SKETCH).tobytes()


def _head(masses: Floats) -> NDArray[np.intp]:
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


def _draw(masses: Floats, count: int, uniforms: Doubles) -> NDArray[np.intp]:
    """Systematic sampling: evenly spaced points on the cumulative mass."""
    cumulative = np.cumsum(masses, dtype=np.float64)
    points = (np.arange(1, count + 1) - uniforms[:, None]) / count * cumulative[-1]
    return np.asarray(np.searchsorted(cumulative, points))


def divergence(reference: Records, candidate: Records) -> Doubles:
    """KL(reference || candidate) in nats, for each pair of sketches."""
    if not (np.isfinite(candidate["logprobs"]).all() and np.isfinite(candidate["logprob"]).all()):
        raise ScorerError(
            "it gives no probability at all to a token that the reference predicts or that the "
            "inputs hold, so its divergence or perplexity is infinite"
        )
    parts = (slice(n, n + _ROWS_AT_ONCE) for n in range(0, len(reference), _ROWS_AT_ONCE))
    return np.concatenate([_divergence(reference[part], candidate[part]) for part in parts])


def _divergence(reference: Records, candidate: Records) -> Doubles:
    logprobs = reference["logprobs"].astype(np.float64)
    gaps = candidate["logprobs"] - logprobs
    in_head = np.arange(SLOTS) < reference["head"][:, None]
    p, q = (np.maximum(r["tail_mass"].astype(float), _LEAST_MASS) for r in (reference, candidate))
    tail_gap = np.log(q / p)
    head = np.sum(np.exp(logprobs) * _excess(gaps), axis=1, where=in_head)
    return np.asarray(head + p * (_excess(tail_gap) + _tail(gaps - tail_gap[:, None], ~in_head)))


def _excess(gaps: Doubles) -> Doubles:
    """Has the mean of `-gaps`, but is never negative, and cancels a normaliser's rounding."""
    return np.expm1(gaps) - gaps


def _tail(gaps: Doubles, drawn: NDArray[np.bool_]) -> Doubles:
    """The mean of `-gaps` is unbiased, and noisy. That of `expm1(gaps)` is 0: a control variate.

    It has the same noise where gaps are small, and its own where they are large, so it gets the
    weight that is best for normal gaps. It corrects by no more than the noise can be: unbounded,
    one rare token that the candidate likes would invent a huge divergence at its position.
    """
    variance = np.var(gaps, axis=1, where=drawn)
    bound = _STANDARD_ERRORS * np.sqrt(variance / drawn.sum(axis=1))
    limited = np.clip(variance, 1e-30, 700)  # so that the weight is a number
    control = limited / np.expm1(limited) * np.mean(np.expm1(gaps), axis=1, where=drawn)
    estimate = np.clip(control, -bound, bound) - np.mean(gaps, axis=1, where=drawn)
    return np.asarray(np.maximum(estimate, 0))
