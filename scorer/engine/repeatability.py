"""Finds out, at load, in which shapes of batch this model's scores repeat to the bit.

That depends on the build, the processor and the quantisation, so each shape is tried. A random text
is scored in one full batch and again in small pieces, and every row of logits must be identical.
"""

import zlib

import numpy as np

from scorer.engine.decoder import Decoder
from scorer.engine.engine import Engine
from scorer.engine.shapes import PAGE, SMALL_BATCH, Shape, Shapes
from scorer.scores import Floats
from scorer.work import Span, Work

# The paddings to try, cheapest first. 1 is left out: a batch of one token switches kernels in a
# long sequence, which this short check would miss.
_MULTIPLES = (2, 8)
# A piece is a prefix of the text, as (first scored index, length). Each extends the last, so that
# the batches have small and odd numbers of tokens and of rows.
_SMALL_PIECES = ((1, 2), (2, 4), (6, 7), (7, 11), (13, 16), (16, 22), (25, 30), (56, 57))
# The second tiled piece shares one full page with the first, and needs a copy of the next page.
_TILED_PIECES = ((PAGE + 4, PAGE + 7), (PAGE + 7, PAGE + 26))
# In a mixture of experts, an expert's kernel depends on how many tokens it gets. This part of the
# text repeats one token, which sends many tokens to the same few experts.
_SAME_EXPERTS = slice(6, 25)


def find_shapes(decoder: Decoder, threads: int, has_tiled_kernel: bool) -> Shapes | None:
    """Returns None if no shape repeats."""
    # libllama splits a recurrent model's batch by sequence, so padding would have no effect.
    multiples = (1,) if decoder.is_recurrent else _MULTIPLES
    small = (Shape(min(SMALL_BATCH, decoder.batch_size), multiple) for multiple in multiples)
    usual = next((shape for shape in small if _repeats(decoder, threads, shape)), None)
    if usual is None:
        return None
    if decoder.is_recurrent or decoder.batch_size < 2 * PAGE:
        return Shapes(usual, repeatable=True)
    if not has_tiled_kernel:
        # The small kernel then serves a batch of any size, and a larger one reads the weights less.
        full = usual._replace(size=decoder.batch_size)
        return Shapes(full if _repeats(decoder, threads, full) else usual, repeatable=True)
    # Paging copies cells through the host, which loses those that have left a sliding window.
    pagings = (False,) if decoder.window else (True, False)
    tiled = (Shape(decoder.batch_size, max(_MULTIPLES), True, paged) for paged in pagings)
    large = next((shape for shape in tiled if _repeats(decoder, threads, shape)), None)
    return Shapes(usual, large, repeatable=True)


def _repeats(decoder: Decoder, threads: int, shape: Shape) -> bool:
    size = 2, max(shape.size, SMALL_BATCH + 1)
    texts = np.random.default_rng(0).integers(decoder.vocabulary, size=size, dtype=np.int32)
    texts[:, _SAME_EXPERTS] = texts[:, _SAME_EXPERTS.start, None]
    tokens, other_text = sorted(texts, key=np.ndarray.tobytes)  # in the scheduler's order
    engine = Engine(decoder, 2**40, threads, Shapes(shape, repeatable=True))
    whole = engine.run(Work([Span(tokens, 1, reader=_checksum)], use_cache=False))[0].row_values
    for first, length in _TILED_PIECES if shape.tiled else _SMALL_PIECES:
        spans = [Span(tokens[:length], first, reader=_checksum)]
        if length > 20 and (shape.paged or not shape.tiled):
            # This adds a second sequence to the batch, whose cells lie between those of the first.
            spans.append(Span(other_text[: length // 7], 1))
        if engine.run(Work(spans))[0].row_values != whole[first - 1 : length - 1]:
            return False
    return True


def _checksum(index: int, logits: Floats, normaliser: float) -> int:
    """Covers the whole row, because a change in one logit's last bit rarely shows in a score."""
    return zlib.crc32(logits.data)
