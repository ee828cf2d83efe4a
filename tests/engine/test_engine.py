"""The planner, tree, scheduler and workspace, on a decoder that exposes any wrong sharing."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorer.engine import repeatability
from scorer.engine.engine import Engine
from scorer.engine.jobs import Job, Request
from scorer.engine.shapes import PAGE, Shape, Shapes
from scorer.engine.tree import Node
from scorer.errors import LoadError, ScorerError
from scorer.identity import Adapter, FileVersion
from scorer.work import Draws, Work
from support.engines import assert_right, drain, engine_on, span
from support.hash_decoder import POISON, VOCABULARY, HashDecoder, logits_after

pytestmark = pytest.mark.quick

ADAPTER = (Adapter(FileVersion("lora", 0, 0, 0), 0.5),)


def assert_nothing_pinned(engine):
    engine.tree.budget = 0
    engine.tree.evict()
    assert engine.tree.bytes == 0


@contextmanager
def no_reference_cycles():
    """The scoring process never collects old cycles, so a node or a job in one would leak."""
    gc.collect(0)
    gc.disable()  # everything made from here on stays in the youngest generation
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        assert not {Node, Job, Request} & set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def read_row(index, logits, normaliser):
    return index, logits - normaliser


DRAWS = [Draws(0, (0.5,)), Draws(1, (0.1, 0.9)), Draws(2, (0.3,)), Draws(0, (0.5,), (*range(40),))]


@st.composite
def spans(draw, stems):
    stem = [7] * draw(st.sampled_from(stems))
    tokens = stem + draw(st.lists(st.sampled_from([0, 1, 2, 40]), min_size=1, max_size=12))
    first = draw(st.sampled_from([1, max(len(stem), 1), draw(st.integers(1, len(tokens)))]))
    draws, reader = draw(st.sampled_from([None, *DRAWS])), draw(st.sampled_from([None, read_row]))
    named = np.arange(3 * (len(tokens) - first)).reshape(-1, 3) * 5 % 35 - 1
    named = draw(st.sampled_from([None, None, named]))
    return span(tokens, first, draws)._replace(reader=reader, named=named)


def histories(stems):
    works = st.builds(
        Work,
        spans=st.lists(spans(stems), min_size=1, max_size=6),
        top=st.sampled_from([0, 1, 40]),
        use_cache=st.sampled_from([True, True, True, False]),
        adapters=st.sampled_from([(), (), ADAPTER]),
        bulk=st.booleans(),
        ranks=st.booleans(),
    )
    others = st.sampled_from(["step", "step", "drain", "cancel", "fail"])
    return st.lists(works | others, max_size=16)


def was_in_a_failed_batch(work, decoder):
    texts = [tuple(span.tokens.tolist()) for span in work.spans]
    return any(text[: len(failed)] == failed for text in texts for failed in decoder.failed)


@no_reference_cycles()
def play_and_check(events, engine, decoder):
    submitted, replies = {}, {}
    for id, event in enumerate([*events, "drain"]):
        if isinstance(event, Work):
            submitted[id] = event
            engine.submit(id, event)
        elif event == "cancel" and (open_ids := submitted.keys() - replies.keys()):
            engine.cancel(min(open_ids))
            del submitted[min(open_ids)]
        elif event == "fail":
            decoder.fail_next_decode = True
        else:
            replies.update(drain(engine) if event == "drain" else engine.step())
    for id, work in submitted.items():
        if isinstance(replies[id], ScorerError):
            assert was_in_a_failed_batch(work, decoder) and str(replies[id]) == "decode failed"
        else:
            assert_right(work, replies[id])
    assert engine.tree.bytes <= engine.tree.budget
    assert all(small.is_closed for small in decoder.small_decoders)
    assert_nothing_pinned(engine)


def decoders(**traits):
    return st.builds(
        HashDecoder,
        batch_size=st.sampled_from([4, 8, 32]),
        sequences=st.sampled_from([2, 3, 16]),
        recurrent=st.booleans(),
        window=st.sampled_from([0, 5]),
        **traits,
    )


caches = st.sampled_from([0, 20_000, 10**9])


@settings(max_examples=80)
@given(decoders(), caches, st.sampled_from([None, 1, 4]), histories([0, 3, 11, 20, 40]))
def test_any_history_gives_right_scores_and_leaves_nothing_pinned(decoder, cache, multiple, events):
    play_and_check(events, engine_on(decoder, cache, multiple), decoder)
    for batch in decoder.batches:
        assert len(batch) % (multiple or 1) == 0
        assert sum(entry.wants_row for entry in batch) % (multiple or 1) == 0


devices = decoders(is_device=st.just(True), has_attention=st.booleans(), normalises=st.booleans())


@settings(max_examples=100)
@given(devices, caches, histories([0, 3, 11, 20, 40, 140]))
def test_any_history_on_a_device(decoder, cache, events):
    play_and_check(events, engine_on(decoder, cache), decoder)


class ByLength(Shapes):
    """Gives the large shape to spans so short that a test of both shapes is quick."""

    def of(self, span, bulk):
        return self.large if len(span.tokens) > 8 else self.usual


@settings(max_examples=40)
@given(st.data(), st.booleans(), caches, histories([0, 20, PAGE - 4, PAGE, 2 * PAGE - 3, 140, 330]))
def test_in_tiled_batches_every_cell_lies_at_its_position_in_a_page(data, paged, cache, events):
    decoder = HashDecoder(
        batch_size=data.draw(st.sampled_from([72, 128])),
        sequences=data.draw(st.sampled_from([5, 7, 40])),
        window=0 if paged else data.draw(st.sampled_from([0, 40])),
    )
    decoder.cells = data.draw(st.sampled_from([200, 2000]))
    shapes = ByLength(Shape(16, 2), Shape(decoder.batch_size, 8, True, paged), repeatable=True)
    play_and_check(events, Engine(decoder, cache, 1, shapes), decoder)
    assert not decoder.misaligned


def test_continuations_share_one_row_and_their_last_token_is_never_decoded():
    decoder = HashDecoder(batch_size=32, sequences=8)
    engine = engine_on(decoder)
    context = [5, 6, 7, 8]
    engine.run(Work([span(context + ending, 4) for ending in ([1], [2], [3, 4, 1], [3, 4, 2])]))
    (batch,) = decoder.batches
    assert [(entry.token, entry.wants_row) for entry in batch] == [
        *[(5, False), (6, False), (7, False)],
        *[(8, True), (3, True), (4, True)],
    ]


def test_concurrent_requests_share_a_batch():
    decoder = HashDecoder(batch_size=32, sequences=8)
    engine = engine_on(decoder)
    for id in range(4):
        engine.submit(id, Work([span([id, 1, 2, 3])]))
    assert len(engine.step()) == 4
    assert len(decoder.batches) == 1


def test_a_prefix_is_decoded_once_though_its_sharers_come_far_apart():
    engine = engine_on(HashDecoder())
    prefix = list(range(30))
    engine.run(Work([span([*prefix, 1, 1])]))
    for other in range(1, 20):
        engine.run(Work([span([other] * 25)]))
    before = engine.tokens_decoded
    (result,) = engine.run(Work([span([*prefix, 2, 2])]))
    assert engine.tokens_decoded - before <= 2
    assert result.cached_tokens >= 29


@pytest.mark.parametrize("long_spans", [[span([n % 40, n // 40] * 9) for n in range(1000)],
                                        [span([3] * 600)]])  # fmt: skip
def test_a_short_request_overtakes_a_long_one(long_spans):
    engine = engine_on(HashDecoder())
    engine.submit(1, Work(long_spans))
    engine.step()
    engine.submit(2, Work([span([44, 45, 46])]))
    assert [reply.id for _ in range(4) for reply in engine.step()] == [2]


def test_a_short_request_overtakes_one_that_the_cache_answers():
    engine, long = engine_on(HashDecoder()), span([7] * 200)
    engine.run(Work([long]))
    engine.submit(1, Work([long] * 200))
    engine.submit(2, Work([span([1, 2, 3])]))
    assert [reply.id for reply in engine.step()] == [2]
    assert len(drain(engine)[1]) == 200


@pytest.mark.parametrize("is_cached", [True, False])
def test_rows_that_need_no_decode_are_handed_out_a_few_at_a_time(is_cached):
    engine, work = engine_on(HashDecoder()), Work([span([7] * 201)] * 200)
    if is_cached:
        engine.run(Work(work.spans[:1]))
    engine.submit(1, work)
    engine.step()
    assert len(engine._scheduler.jobs()) < len(work.spans) / 4
    results = dict(item for part in engine.take_parts() for item in part.results.items())
    while not (replies := engine.step()):
        for _, part in engine.take_parts():
            assert len(part) * 200 <= 1024 + 8 * 64 + 200 and not part.keys() & results.keys()
            results |= part
    ((_, rest),) = replies
    assert [index for index, result in enumerate(rest) if result is None] == sorted(results)
    assert len(results) > 190 and engine.tokens_decoded == 200
    assert_right(Work(work.spans[:2]), [results[0], rest[-1]])
    assert_nothing_pinned(engine)


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    engine = engine_on(HashDecoder())
    engine.submit(0, Work([span([3] * 100)]))
    finished = []
    for id in range(1, 120):
        engine.submit(id, Work([span([id % 40] * 9)], use_cache=False))
        finished += [reply.id for reply in engine.step()]
    assert 0 in finished


@pytest.mark.parametrize("is_device", [False, True])
@no_reference_cycles()
def test_nan_fails_its_own_request_only(is_device):
    engine = engine_on(HashDecoder(batch_size=32, is_device=is_device))
    good = Work([span([1, 2, 3, 4])])
    engine.submit(1, Work([span([1, 2, POISON, 4])]))
    engine.submit(2, good)
    replies = drain(engine)
    assert "NaN" in str(replies[1])
    assert_right(good, replies[2])
    assert_nothing_pinned(engine)


def test_a_device_never_saves_kv_that_holds_a_nan():
    engine = engine_on(HashDecoder(batch_size=8, sequences=2, is_device=True))
    good = Work([span([3] * 9)])
    engine.submit(1, Work([span([1, POISON, *[2] * 7])]))
    engine.submit(2, good)  # it needs the only sequence while the first one's rows are in flight
    kept, keep = [], engine.tree.keep
    engine.tree.keep = lambda saved, nodes: kept.extend(nodes) or keep(saved, nodes)
    replies = drain(engine)
    assert "NaN" in str(replies[1]) and POISON not in [node.token for node in kept]
    assert_right(good, replies[2])


@no_reference_cycles()
def test_a_kv_cache_that_cannot_grow_fails_the_long_request_only():
    engine = engine_on(HashDecoder(max_cells=40 + 2 * PAGE))
    good = Work([span([1] * 30)])
    engine.submit(1, good)
    engine.step()
    engine.submit(2, Work([span([2] * 50)]))
    replies = drain(engine)
    assert isinstance(replies[2], LoadError)
    assert_right(good, replies[1])
    assert_nothing_pinned(engine)


def test_kv_that_cannot_be_saved_is_decoded_again():
    def fail(sequence):
        raise ScorerError("could not save a sequence")

    decoder = HashDecoder()
    engine, decoder.save = engine_on(decoder), fail
    for length in (10, 200):  # the KV cache must be cleared to grow for the second
        work = Work([span([1] * length)])
        assert_right(work, engine.run(work))
    assert engine.tokens_decoded == 9 + 199


def test_lost_cells_are_an_error_and_not_a_score():
    decoder = HashDecoder(window=3)
    engine = engine_on(decoder)
    engine.run(Work([span([1] * 6)]))
    decoder.positions = lambda sequence: range(2, 5)
    with pytest.raises(ScorerError, match="holds positions"):
        engine.run(Work([span([1] * 8)]))


def test_samples_follow_the_tempered_distribution():
    uniforms = tuple((np.arange(4000) + 0.5) / 4000)
    (result,) = engine_on(HashDecoder()).run(Work([span([1, 2], draws=Draws(2.0, uniforms))]))
    weights = np.exp(logits_after([1, 2]) / 2)
    shares = np.bincount(result.drawn.tokens, minlength=VOCABULARY) / 4000
    assert shares == pytest.approx(weights / weights.sum(), abs=1e-3)


class Drifting(HashDecoder):
    """Rounds differently in each batch for which `drifts` returns true."""

    vocabulary = POISON  # so that the check's random tokens never include POISON

    def __init__(self, drifts, **shape):
        super().__init__(batch_size=128, sequences=16, **shape)
        self.drifts = drifts

    def decode(self, batch):
        super().decode(batch)
        if self.drifts(batch, self.running):
            self.running *= np.float32(1.001)


@pytest.mark.parametrize(("kernel_changes_below", "expected"), [(2, 2), (8, 8), (40, None)])
def test_the_load_check_finds_the_padding_that_the_kernels_need(kernel_changes_below, expected):
    decoder = Drifting(lambda batch, rows: len(rows) < kernel_changes_below)
    shapes = repeatability.find_shapes(decoder, 1, has_tiled_kernel=False)
    assert shapes == (expected and Shapes(Shape(128, expected), None, repeatable=True))


def test_without_a_tiled_kernel_batches_stay_small_if_large_ones_round_otherwise():
    decoder = Drifting(lambda batch, rows: len(batch) > 100)
    assert repeatability.find_shapes(decoder, 1, has_tiled_kernel=False).usual == Shape(56, 2)


def has_two_tiled_sequences(batch, rows):
    return len(batch) >= PAGE and len({entry.sequences[0] for entry in batch}) > 2


@pytest.mark.parametrize(
    ("drifts", "window", "paged"),
    [
        (lambda batch, rows: False, 0, True),
        (lambda batch, rows: False, 32, False),
        (has_two_tiled_sequences, 0, False),
        (lambda batch, rows: len(batch) > 100, 0, None),
    ],
)
def test_the_load_check_falls_back_path_by_path(drifts, window, paged):
    shapes = repeatability.find_shapes(Drifting(drifts, window=window), 1, has_tiled_kernel=True)
    large = None if paged is None else Shape(128, 8, tiled=True, paged=paged)
    assert shapes == Shapes(Shape(56, 2), large, repeatable=True)
