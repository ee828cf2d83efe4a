"""The engine's work and memory grow only with what is asked, and short requests do not wait."""

import sys

import numpy as np
import pytest

from scorer.engine.engine import Engine
from scorer.engine.shapes import PAGE, Shape, Shapes
from scorer.work import Work
from support.engines import assert_right, drain, engine_on, span
from support.hash_decoder import VOCABULARY, HashDecoder

pytestmark = pytest.mark.quick

CONTEXT = [n % 43 for n in range(3500)]


def batches_until(engine, decoder, id):
    before = len(decoder.batches)
    while id not in dict(engine.step()):
        pass
    return len(decoder.batches) - before


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["two sharers", "sent again"])
def test_a_short_request_waits_for_no_shared_or_repeated_prompt(is_cancelled):
    decoder = HashDecoder(batch_size=56, sequences=8)
    engine = engine_on(decoder)
    engine.submit(1, Work([span([*CONTEXT, 1, 1], 3500)]))
    engine.step()
    if is_cancelled:
        engine.cancel(1)
    engine.submit(2, Work([span([*CONTEXT, 2 - is_cancelled, 1], 3500)]))
    engine.step()
    engine.submit(3, Work([span([44] * 30)]))
    assert batches_until(engine, decoder, 3) <= 2


def test_a_cancelled_echo_leaves_no_rows_to_compute():
    decoder = HashDecoder()
    engine = engine_on(decoder)
    engine.submit(1, Work([span(CONTEXT[:600])]))
    engine.step()
    engine.cancel(1)
    decoder.batches.clear()
    engine.run(Work([span([*CONTEXT[:600], 5], 600)]))
    assert sum(entry.wants_row for batch in decoder.batches for entry in batch) == 1


class Wide(HashDecoder):
    vocabulary = 350 * VOCABULARY

    def decode(self, batch):
        return np.tile(super().decode(batch), 350)


def lines_run(function):
    """Counts the lines that the engine executes, which measures its work on any machine."""
    count = 0

    def count_line(frame, event, argument):
        nonlocal count
        count += 1
        return count_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count_line if "/engine/" in frame.f_code.co_filename else None)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(("count", "is_one_request"), [(1638, True), (100, False)])
def test_ten_times_the_continuations_of_a_context_take_ten_times_the_work(count, is_one_request):
    def cost(count):
        engine = engine_on(Wide())
        spans = [span([*CONTEXT[:20], 100 + n], 20) for n in range(count)]
        works = [Work(spans)] if is_one_request else [Work([one]) for one in spans]
        lines = lines_run(lambda: list(map(engine.run, works)))
        assert engine.tokens_decoded <= 20 + (count // 200 if is_one_request else count)
        return lines, engine.tree.bytes

    for small, large in zip(cost(count), cost(10 * count), strict=True):
        assert large <= 13 * small


@pytest.mark.parametrize("is_device", [False, True])
def test_kv_that_will_not_be_kept_is_not_copied_to_the_host(is_device):
    decoder = HashDecoder(batch_size=56, is_device=is_device)
    engine = engine_on(decoder, cache=0)
    for start in range(3):
        work = Work([span(CONTEXT[start : start + 1000], 990)])
        assert_right(work, engine.run(work))
    assert (decoder.cells_saved, engine.tree.bytes, engine.tokens_decoded) == (0, 0, 3 * 999)


def test_bulk_work_copies_its_contexts_only():
    decoder = HashDecoder(batch_size=56)
    engine = engine_on(decoder)
    for start in range(3):
        engine.run(Work([span(CONTEXT[start : start + 500], 10)], bulk=True))
    assert decoder.cells_saved == 2 * 10


def test_on_a_device_bulk_work_copies_only_what_its_contexts_share():
    decoder = HashDecoder(batch_size=56, is_device=True)
    engine = engine_on(decoder)
    for half in (range(10), range(10, 20)):
        contexts = [CONTEXT[:30] + [n] * 40 for n in half]
        engine.run(Work([span([*c, n, 1], 70) for c in contexts for n in (1, 2)], bulk=True))
    assert decoder.cells_saved < 20 * 40 / 2
    assert engine.tokens_decoded == 30 + 20 * 42


def test_a_long_prompt_stays_in_the_decoder_while_short_ones_pass():
    decoder = HashDecoder(batch_size=56, sequences=5)
    engine, long = engine_on(decoder, cache=0), Work([span(CONTEXT[:2000], 1990)])
    engine.submit(0, long)
    replies = {}
    for id in range(1, 25):
        replies.update(engine.step())
        engine.submit(id, Work([span([44, id, 1, 2, 3])]))
    assert_right(long, (replies | drain(engine))[0])
    assert decoder.cells_saved <= 2000


def test_a_lone_prompt_on_a_hybrid_model_leaves_no_checkpoints():
    decoder = HashDecoder(batch_size=56, recurrent=True)
    engine_on(decoder).run(Work([span(CONTEXT[:2000], 1990)]))
    assert decoder.cells_saved == 0


def sliding_engine(window):
    decoder = HashDecoder(batch_size=128, sequences=8, window=window)
    shapes = Shapes(Shape(56, 2), Shape(128, 8, tiled=True), repeatable=True)
    return Engine(decoder, 10**9, 1, shapes), decoder


@pytest.mark.parametrize("window", [40, 2 * PAGE])
def test_a_lone_long_prompt_gets_a_cache_of_a_few_windows_and_gives_it_back(window):
    engine, decoder = sliding_engine(window)
    work = Work([span([*CONTEXT[:2100], ending], 2090) for ending in (1, 2, 3)])
    for _ in range(2):
        assert_right(work, engine.run(work))
    (small,) = decoder.small_decoders
    assert small.is_closed and not (small.has_wrapped or small.misaligned or decoder.misaligned)
    assert (decoder.cells, engine.tokens_decoded) == (256, 2100)


def test_a_long_context_with_forks_gets_the_full_cache_and_is_decoded_once():
    engine, decoder = sliding_engine(40)
    work = Work([span([*CONTEXT[:2100], ending, 1], 2100) for ending in (1, 2, 3)])
    assert_right(work, engine.run(work))
    assert (decoder.small_decoders, engine.tokens_decoded) == ([], 2103)
