"""Finds out at load in which shapes of batch this model, on this hardware, gives the same bits.

That depends on the build, the processor and the quantisation, so each shape is tried: a text is
scored in one full batch, and then in pieces that take every path of that shape.
"""

import zlib

import numpy as np

from scorer.engine.decoder import Decoder
from scorer.engine.engine import Engine
from scorer.engine.shapes import PAGE, SMALL_BATCH, Shape, Shapes
from scorer.scores import Floats
from scorer.work import Span, Work

# Cheapest first. A lone token takes other kernels at long contexts, which a short check would miss.
_MULTIPLES = (2, 8)
# (first scored index, length) of growing prefixes: small and odd numbers of tokens and of rows.
_SMALL_PIECES = ((1, 2), (2, 4), (6, 7), (7, 11), (13, 16), (16, 22), (25, 30), (56, 57))
# The second has one full page to share, and one to copy.
_TILED_PIECES = ((PAGE + 4, PAGE + 7), (PAGE + 7, PAGE + 26))
# An expert's kernel changes with its number of tokens. One token, repeated, gives a few many.
_SAME_EXPERTS = slice(6, 25)


def find_shapes(decoder: Decoder, threads: int, has_tiled_kernel: bool) -> Shapes | None:
    """None if no shape repeats."""
    # With recurrent state each sequence is a batch of its own, so padding cannot join it.
    multiples = _MULTIPLES if decoder.rewinds else (1,)
    small = (Shape(min(SMALL_BATCH, decoder.batch_size), multiple) for multiple in multiples)
    usual = next((shape for shape in small if _repeats(decoder, threads, shape)), None)
    if usual is None:
        return None
    if not (has_tiled_kernel and decoder.rewinds and decoder.batch_size >= 2 * PAGE):
        return Shapes(usual, repeatable=True)
    # The copy of a page would lack the cells that have left a sliding window.
    pagings = (False,) if decoder.window else (True, False)
    tiled = (Shape(decoder.batch_size, max(_MULTIPLES), True, paged) for paged in pagings)
    large = next((shape for shape in tiled if _repeats(decoder, threads, shape)), None)
    return Shapes(usual, large, repeatable=True)


def _repeats(decoder: Decoder, threads: int, shape: Shape) -> bool:
    size = 2, max(shape.size, SMALL_BATCH + 1)
    texts = np.random.default_rng(0).integers(decoder.vocabulary, size=size, dtype=np.int32)
    texts[:, _SAME_EXPERTS] = texts[:, _SAME_EXPERTS.start, None]
    tokens, stranger = sorted(texts, key=np.ndarray.tobytes)  # in the scheduler's order
    engine = Engine(decoder, 2**40, threads, Shapes(shape, repeatable=True))
    whole = engine.run(Work([Span(tokens, 1, reader=_checksum)], use_cache=False))[0].row_values
    for first, length in _TILED_PIECES if shape.tiled else _SMALL_PIECES:
        spans = [Span(tokens[:length], first, reader=_checksum)]
        if length > 20 and (shape.paged or not shape.tiled):
            # A second sequence in the batch, and other cells between this sequence's own.
            spans.append(Span(stranger[: length // 7], 1))
        if engine.run(Work(spans))[0].row_values != whole[first - 1 : length - 1]:
            return False
    return True


def _checksum(index: int, logits: Floats, normaliser: float) -> int:
    """Of the whole row, since a last bit of a logit is mostly lost in a score."""
    return zlib.crc32(logits.data)
