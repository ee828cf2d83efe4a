"""A lower bound of KL divergence, for a llama-server, which shows only its likeliest tokens.

Both models' probabilities are known for the true token, and for each token that is in both the
reference's sketch and the server's list. All other tokens are merged into one. Merging outcomes
can only lower a divergence, so the result is a bound, whichever tokens were known.
"""

import numpy as np

from scorer.compare.inputs.corpus import Window
from scorer.compare.measuring.divergence import PREDICTION, SLOTS
from scorer.compare.results import Array
from scorer.scores import Scores
from scorer.work import Span

TOP = SLOTS
_LOWEST = -80.0  # llama-server's log-probabilities are inexact below this
# llama-server normalises in float32, so the mass that its list leaves over can be off by this much.
_SLACK = 1e-3


def spans(window: Window) -> list[Span]:
    """One for each run of scored tokens, since each token costs the server a decode step."""
    edges = np.flatnonzero(np.diff(window.scored, prepend=False, append=False)).reshape(-1, 2)
    return [Span(window.tokens[:stop], first) for first, stop in edges.tolist()]


def predictions(scores: Scores) -> Array:
    best = scores.top_tokens[:, 0], scores.top_logprobs[:, 0]
    return np.array(list(zip(scores.logprobs, *best, strict=True)), PREDICTION)


def divergence(sketches: Array, scores: Scores) -> Array:
    """`sketches` has one of the reference's for each of the scores."""
    bounds = np.empty(len(scores))
    for row, (sketch, token) in enumerate(zip(sketches, scores.tokens, strict=True)):
        is_exact = scores.top_logprobs[row] > _LOWEST
        ids = np.append(token, sketch["ids"]), np.append(token, scores.top_tokens[row, is_exact])
        _, ours, theirs = np.intersect1d(*ids, return_indices=True)
        log_p = np.append(sketch["logprob"], sketch["logprobs"])[ours].astype(float)
        log_q = np.append(scores.logprobs[row], scores.top_logprobs[row, is_exact])[theirs]
        p, q = np.exp(log_p), np.exp(log_q, dtype=float)
        # Each term is at least 0, and the terms q - p add up to 0 over a whole distribution.
        bounds[row] = max(np.sum(p * (log_p - log_q) + q - p), 0) + _rest(1 - p.sum(), 1 - q.sum())
    return bounds


def _rest(p: float, q: float) -> float:
    """The term of the merged tokens, for the server's mass that is kindest within its error."""
    p, q = max(p, 1e-30), max(q, 0)
    q = min(max(p, q - _SLACK), q + _SLACK)
    return float(max(p * np.log(p / q) + q - p, 0))
