"""Finds out at load whether this model, on this hardware, gives the same bits in any batch.

CPU flash attention changes kernel at 64 queries, and matrix kernels change at small sizes. Under
64 tokens, with the right padding and the workspace's cell order, a token always meets the same
arithmetic. That depends on the build, the processor and the quantisation, so it is tried here.
"""

import numpy as np

from scorer.engine.backend import Backend
from scorer.engine.engine import Engine
from scorer.work import Span, Work

BATCH_SIZE = 56
# Cheapest first. A lone token takes other kernels at long contexts, which a short check would miss.
_MULTIPLES = (2, 8)
# (first scored index, length) of growing prefixes: small and odd numbers of tokens and of rows.
_PIECES = ((1, 2), (2, 4), (6, 7), (7, 11), (13, 16), (16, 22), (25, 30), (56, 57))
_LENGTH = BATCH_SIZE + 1


def find_multiple(backend: Backend, threads: int) -> int | None:
    """What batches must be padded to for repeatable scores; None if nothing gives them."""
    # With recurrent state each sequence is a batch of its own, so padding cannot join it.
    multiples = _MULTIPLES if backend.rewinds else (1,)
    return next((m for m in multiples if _repeats(backend, threads, m)), None)


def _repeats(backend: Backend, threads: int, multiple: int) -> bool:
    random = np.random.default_rng(0)
    tokens, stranger = random.integers(backend.vocabulary, size=(2, _LENGTH), dtype=np.int32)
    engine = Engine(backend, 2**40, threads, multiple)
    whole = engine.run(Work([Span(tokens, 1)], use_cache=False))[0].scores.logprobs
    for first, length in _PIECES:
        spans = [Span(tokens[:length], first)]
        if (
            length > 20
        ):  # a second sequence in the batch, and other cells between this sequence's own
            spans.append(Span(np.roll(stranger, length)[:4], 1))
        piece = engine.run(Work(spans))[0].scores.logprobs
        if not np.array_equal(piece, whole[first - 1 : length - 1]):
            return False
    return True
