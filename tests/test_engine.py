"""The planner, tree, scheduler and workspace, on a backend that exposes any wrong sharing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scorer.engine import repeatability
from scorer.engine.engine import Engine
from scorer.errors import LoadError, ScorerError
from scorer.identity import Adapter, FileVersion
from scorer.work import Draws, Span, Work
from tests.support.hash_backend import POISON, VOCABULARY, HashBackend, logits_after

ADAPTER = (Adapter(FileVersion("lora", 0, 0, 0), 0.5),)


def span(tokens, first=1, draws=None):
    return Span(np.array(tokens, np.int32), first, draws)


def engine_on(backend, cache=10**9, multiple=None):
    return Engine(backend, cache, threads=1, multiple=multiple)


def drain(engine):
    replies = {}
    for _ in range(5000):
        replies.update(engine.step())
        if not engine.busy:
            return replies
    raise AssertionError("the engine makes no progress")


def assert_entry(entry, prefix, work):
    logits = logits_after(prefix, work.adapters).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    assert entry.logprob == pytest.approx(expected[entry.token], abs=1e-5)
    assert entry.rank == 1 + np.sum(logits > logits[entry.token])
    assert [token for token, _ in entry.top] == list(np.argsort(-logits)[: work.top])
    assert dict(entry.top).get(entry.token, entry.logprob) == entry.logprob


def assert_right(work, results):
    for (tokens, first, draws), result in zip(work.spans, results, strict=True):
        tokens = tokens.tolist()
        assert result.scores.tokens.tolist() == tokens[first:]
        for index, entry in enumerate(result.scores.entries(), first):
            assert_entry(entry, tokens[:index], work)
            if work.named:
                logits = logits_after(tokens[:index], work.adapters)
                expected = logits[[*work.named]] - np.logaddexp.reduce(logits)
                assert result.named[index - first] == pytest.approx(expected, abs=1e-5)
        assert len(result.drawn) == (len(draws.uniforms) if draws else 0)
        for entry in result.drawn.entries():
            assert_entry(entry, tokens, work)
            assert draws.temperature or entry.rank == 1


def assert_nothing_pinned(engine):
    engine.tree._budget = 0
    engine.tree.evict()
    assert engine.tree.bytes == 0


@st.composite
def spans(draw):
    stem = [7] * draw(st.sampled_from([0, 3, 11, 20]))
    tokens = stem + draw(st.lists(st.sampled_from([0, 1, 2, 40]), min_size=1, max_size=12))
    first = draw(st.sampled_from([1, draw(st.integers(1, len(tokens)))]))
    return span(
        tokens,
        first,
        draw(st.sampled_from([None, Draws(0, (0.5,)), Draws(1, (0.1, 0.9)), Draws(2, (0.3,))])),
    )


works = st.builds(
    Work,
    spans=st.lists(spans(), min_size=1, max_size=6),
    top=st.sampled_from([0, 1, 40]),
    use_cache=st.sampled_from([True, True, True, False]),
    adapters=st.sampled_from([(), (), ADAPTER]),
    named=st.sampled_from([(), (), (1, 33, 5)]),
)
backends = st.builds(
    HashBackend,
    batch_size=st.sampled_from([4, 8, 32]),
    sequences=st.sampled_from([2, 3, 16]),
    rewinds=st.booleans(),
    window=st.sampled_from([0, 5]),
)
events = st.lists(works | st.sampled_from(["step", "step", "drain", "cancel", "fail"]), max_size=16)


@settings(max_examples=300)
@given(backends, st.sampled_from([0, 20_000, 10**9]), st.sampled_from([None, 1, 4]), events)
def test_any_history_gives_right_scores_and_leaves_nothing_pinned(backend, cache, multiple, events):
    engine = engine_on(backend, cache, multiple)
    submitted, replies = {}, {}
    for id, event in enumerate([*events, "drain"]):
        if isinstance(event, Work):
            submitted[id] = event
            engine.submit(id, event)
        elif event == "cancel" and (open_ids := submitted.keys() - replies.keys()):
            engine.cancel(min(open_ids))
            del submitted[min(open_ids)]
        elif event == "fail":
            backend.fail_next_decode = True
        else:
            replies.update(drain(engine) if event == "drain" else engine.step())
    assert replies.keys() == submitted.keys()
    for id, work in submitted.items():
        if isinstance(replies[id], ScorerError):
            assert "fail" in events and str(replies[id]) == "decode failed"
        else:
            assert_right(work, replies[id])
    for batch in backend.batches:
        assert len(batch) % (multiple or 1) == 0
        assert sum(feed.wants_row for feed in batch) % (multiple or 1) == 0
    assert engine.tree.bytes <= cache
    assert_nothing_pinned(engine)


def test_continuations_share_one_row_and_their_last_token_is_never_fed():
    backend = HashBackend(batch_size=32, sequences=8)
    engine = engine_on(backend)
    context = [5, 6, 7, 8]
    engine.run(Work([span(context + ending, 4) for ending in ([1], [2], [3, 4, 1], [3, 4, 2])]))
    (batch,) = backend.batches
    assert [(feed.token, feed.wants_row) for feed in batch] == [
        *[(5, False), (6, False), (7, False)],
        *[(8, True), (3, True), (4, True)],
    ]


def test_concurrent_requests_share_a_batch():
    backend = HashBackend(batch_size=32, sequences=8)
    engine = engine_on(backend)
    for id in range(4):
        engine.submit(id, Work([span([id, 1, 2, 3])]))
    assert len(engine.step()) == 4
    assert len(backend.batches) == 1


def test_a_prefix_is_decoded_once_though_its_sharers_come_far_apart():
    engine = engine_on(HashBackend())
    prefix = list(range(30))
    engine.run(Work([span([*prefix, 1, 1])]))
    for stranger in range(1, 20):
        engine.run(Work([span([stranger] * 25)]))
    before = engine.tokens_decoded
    (result,) = engine.run(Work([span([*prefix, 2, 2])]))
    assert engine.tokens_decoded - before <= 2
    assert result.cached_tokens >= 29


@pytest.mark.parametrize("long_spans", [[span([n % 40, n // 40] * 9) for n in range(1000)],
                                        [span([3] * 600)]])  # fmt: skip
def test_a_short_request_overtakes_a_long_one(long_spans):
    engine = engine_on(HashBackend())
    engine.submit(1, Work(long_spans))
    engine.step()
    engine.submit(2, Work([span([44, 45, 46])]))
    assert [reply.id for _ in range(4) for reply in engine.step()] == [2]


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    engine = engine_on(HashBackend())
    engine.submit(0, Work([span([3] * 100)]))
    finished = []
    for id in range(1, 120):
        engine.submit(id, Work([span([id % 40] * 9)], use_cache=False))
        finished += [reply.id for reply in engine.step()]
    assert 0 in finished


def test_nan_fails_its_own_request_only():
    engine = engine_on(HashBackend(batch_size=32))
    good = Work([span([1, 2, 3, 4])])
    engine.submit(1, Work([span([1, 2, POISON, 4])]))
    engine.submit(2, good)
    replies = drain(engine)
    assert "NaN" in str(replies[1])
    assert_right(good, replies[2])
    assert_nothing_pinned(engine)


def test_a_context_that_cannot_grow_fails_the_long_request_only():
    engine = engine_on(HashBackend(max_cells=40))
    good = Work([span([1] * 30)])
    engine.submit(1, good)
    engine.step()
    engine.submit(2, Work([span([2] * 50)]))
    replies = drain(engine)
    assert isinstance(replies[2], LoadError)
    assert_right(good, replies[1])


def test_lost_cells_are_an_error_and_not_a_score():
    backend = HashBackend(window=3)
    engine = engine_on(backend)
    engine.run(Work([span([1] * 6)]))
    backend.positions = lambda sequence: range(2, 5)
    with pytest.raises(ScorerError, match="holds positions"):
        engine.run(Work([span([1] * 8)]))


def test_samples_follow_the_tempered_distribution():
    uniforms = tuple((np.arange(4000) + 0.5) / 4000)
    (result,) = engine_on(HashBackend()).run(Work([span([1, 2], draws=Draws(2.0, uniforms))]))
    weights = np.exp(logits_after([1, 2]) / 2)
    shares = np.bincount(result.drawn.tokens, minlength=VOCABULARY) / 4000
    assert shares == pytest.approx(weights / weights.sum(), abs=1e-3)


@pytest.mark.parametrize(("kernel_changes_below", "expected"), [(2, 2), (8, 8), (40, None)])
def test_the_load_check_finds_the_padding_that_the_kernels_need(kernel_changes_below, expected):
    class Drifting(HashBackend):
        vocabulary = POISON  # keeps the check's random tokens clear of it

        def decode(self, batch):
            rows = super().decode(batch)
            return rows * np.float32(1.001) if len(rows) < kernel_changes_below else rows

    assert repeatability.find_multiple(Drifting(batch_size=56), threads=1) == expected
