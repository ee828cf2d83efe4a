"""The engine's work and memory grow only with what is asked, and short requests do not wait."""

import sys

import numpy as np
import pytest

from scorer.engine.decoder import Rows
from scorer.engine.engine import Engine
from scorer.engine.shapes import PAGE, Shape, Shapes
from scorer.work import Work
from support.engines import assert_right, drain, engine_on, span
from support.hash_decoder import VOCABULARY, HashDecoder
from support.texts import distinct_prefixes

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

    def rows(self):
        return Rows(np.tile(super().rows().logits, 350))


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


@pytest.mark.parametrize(("count", "is_one_request"), [(400, True), (100, False)])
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


def few_shot(subjects, questions):
    """Each subject has a preamble of 130 tokens, and each question three answers."""
    generator = np.random.default_rng(0)

    def text(least, most):
        return generator.integers(40, size=generator.integers(least, most)).tolist()

    contexts = [
        [n, *CONTEXT[:129], *text(15, 40)] for n in range(subjects) for _ in range(questions)
    ]
    return [span(c + text(3, 15), len(c)) for c in contexts for _ in range(3)]


def device(**traits):
    decoder = HashDecoder(batch_size=256, sequences=32, is_device=True, normalises=True, **traits)
    decoder.cells = 1500
    return decoder


@pytest.mark.parametrize("window", [0, 20])
def test_on_a_device_bulk_work_copies_only_its_preamble_and_decodes_nothing_twice(window):
    decoder, spans = device(window=window), few_shot(1, 40)
    engine = engine_on(decoder)
    for half in (spans[:60], spans[60:]):
        assert_right(work := Work(half, bulk=True, ranks=False), engine.run(work))
    distinct = distinct_prefixes([one.tokens[:-1].tolist() for one in spans])
    assert 130 <= decoder.cells_saved < 140
    assert 1.01 * distinct > engine.tokens_decoded > 0.6 * 256 * len(decoder.batches)


@pytest.mark.parametrize("has_attention", [True, False])
def test_a_recurrent_model_on_a_device_takes_few_passes_and_forks_there(has_attention):
    decoder, spans = device(recurrent=True, has_attention=has_attention), few_shot(2, 25)
    assert_right(work := Work(spans, bulk=True, ranks=False), engine_on(decoder).run(work))
    distinct = distinct_prefixes([one.tokens[:-1].tolist() for one in spans])
    assert len(decoder.batches) < distinct / 80  # the decoder asserts that each is one pass
    assert sum(map(len, decoder.batches)) < 1.6 * distinct
    assert decoder.cells_saved <= 2 * 130


def test_a_recurrent_model_on_a_device_finds_the_preamble_that_echo_requests_share():
    decoder, spans = device(recurrent=True), few_shot(1, 10)
    engine = engine_on(decoder)
    for one in spans:
        engine.run(Work([one._replace(first=1)]))
    without_preamble = sum(len(one.tokens) - 130 for one in spans)
    assert engine.tokens_decoded < 3 * 130 + without_preamble


def test_on_a_device_no_batch_depends_on_when_exclusive_work_arrives():
    def batches(steps_between):
        engine, spans = engine_on(decoder := device()), few_shot(1, 12)
        engine.submit(1, Work(spans[:18], bulk=True, ranks=False, exclusive=True))
        for _ in range(steps_between):
            engine.step()
        engine.submit(2, Work(spans[18:], bulk=True, ranks=False, exclusive=True))
        drain(engine)
        return decoder.batches

    assert batches(0) == batches(2) == batches(20)


def test_a_device_gets_its_next_batch_before_the_host_reads_whole_rows():
    decoder, seen = device(), []
    one = span(CONTEXT[:300])._replace(reader=lambda *_: seen.append(decoder.running is not None))
    engine_on(decoder).run(Work([one]))
    assert seen == [True] * 256 + [False] * 43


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
