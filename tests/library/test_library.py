"""`from scorer import Scorer`."""

import asyncio
import gc
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from scorer import InputError, LoadError, Scorer, ScorerError, TooLong, Unsupported
from scorer.text import windows
from scorer.text.batches import batches
from support import models, oracle, servers
from support.servers import wait_until
from support.texts import STORY, distinct_prefixes, random_ids

QUESTION = [{"role": "user", "content": "Which gas?"}]


def opened(name="tiny", **settings):
    return Scorer(models.path(name), **{"threads": 1} | settings)


@pytest.fixture(scope="module")
def scorer():
    with opened(max_context=2048) as scorer:
        yield scorer


def children():
    return set(psutil.Process().children())


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_it_gives_the_bits_of_the_score_route_in_order(request, name):
    proxy, ids = request.getfixturevalue(name), random_ids("library", 70)
    pairs = [
        *[("The sky is", " blue"), (ids, [500, 501]), ("", "Hello"), ("The sky is ", "a fish")],
        *[(ids[:5], " and"), ("The sky is", ""), ("The sky is bl", "ue"), ("The sky is", " blue")],
    ]
    with opened(name) as scorer:
        for (context, ending), score in zip(pairs, scorer.score(iter(pairs)), strict=True):
            (expected,) = proxy.score(context, [ending])
            assert (score.logprob, score.is_greedy, score.n_tokens) == tuple(expected.values())
        assert scorer.fingerprint == proxy.ask("/scoreproxy/score", items=[])["system_fingerprint"]
        tokens, arrays = (
            scorer.score_tokens(" naïve 🦩", top=2),
            proxy.echo(" naïve 🦩", logprobs=2),
        )
    assert [token.text for token in tokens] == arrays["tokens"]
    assert [token.logprob for token in tokens] == arrays["token_logprobs"]
    assert [token.offset for token in tokens] == arrays["text_offset"]


def test_tokens_and_alternatives_against_transformers(scorer):
    ids = random_ids("alternatives", 12)
    (score,) = scorer.score([(np.array(ids[:8]), tuple(ids[8:]))], top=3)
    assert score.tokens[0].top == scorer.score_tokens(ids, top=3)[8].top
    for token, row in zip(score.tokens, oracle.rows("tiny", ids)[7:-1], strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=oracle.TOLERANCE)
        oracle.assert_close([other.logprob for other in token.top], np.sort(row)[::-1][:3])
    assert scorer.score([]) == []


@pytest.mark.parametrize("kind", ["ids", "array", "messages", "content"])
def test_a_pair_is_scored_as_it_was_when_it_was_yielded(scorer, kind):
    def growing():
        ids, array, messages, ending = [], np.zeros(3, int), [dict(QUESTION[0])], [5]
        for n in range(700, 704):
            ids.append(n)
            array[1] = ending[0] = n
            if kind == "messages":
                messages.append({"role": "user", "content": str(n)})
            else:
                messages[0]["content"] = str(n)
            yield {"ids": ids, "array": array}.get(kind, messages), ending

    expected = [scorer.score([pair])[0] for pair in growing()]
    assert len(set(expected)) == 4
    assert scorer.score(growing()) == expected
    assert dict(scorer.as_scored(growing())) == dict(enumerate(expected))


def test_a_chat_is_scored_as_its_text(scorer):
    text = "<|im_start|>user\nWhich gas?<|im_end|>\n<|im_start|>assistant\n"
    assert scorer.apply_chat_template(QUESTION) == text
    assert scorer.score([(QUESTION, "Air"), ("a", " b")]) == scorer.score(
        [(text, "Air"), ("a", " b")]
    )
    assert scorer.score_tokens(QUESTION) == scorer.score_tokens(text)
    with opened(chat_template="{{ mood }} {{ messages[0].content }}", lazy=True) as other:
        tokens = other.score_tokens(QUESTION, chat_template_args={"mood": "glad"})
        assert [token.id for token in tokens] == oracle.encode("glad Which gas?")


@pytest.mark.parametrize(("window", "stride"), [(None, None), (40, None), (40, 7)])
def test_perplexity_against_transformers(scorer, window, stride, capsys):
    ids, expected, done = [0, *oracle.encode(STORY)], 0, 1
    while done < len(ids):
        stop = min(done + ((stride if done > 1 else None) or window or len(ids)), len(ids))
        fed = ids[max(stop - 1 - (window or stop), 0) : stop]
        expected, done = expected + oracle.scores("tiny", fed)[done - stop :].sum(), stop
    result = scorer.perplexity(STORY, window=window, stride=stride, progress=True)
    assert result.n_tokens == len(ids) - 1
    assert result.perplexity == pytest.approx(math.exp(-expected / result.n_tokens), rel=1e-3)
    assert result.bits_per_byte == pytest.approx(-expected / math.log(2) / len(STORY), rel=1e-3)
    assert "100%" in capsys.readouterr().err


@given(st.integers(0, 40), st.integers(1, 12))
def test_windows_are_lm_evals(length, window):
    ids = list(range(length))
    expected = list(map(make_disjoint_window, get_rolling_token_windows(ids, -1, window, 1)))
    assert list(windows.rolling(ids, -1, window, window)) == expected
    assert windows.count(length, window, window) == len(expected)


def test_lora_against_transformers():
    ids = random_ids("lora", 20)
    with opened(lora={models.path("lora1"): 0.5}) as scorer:
        scores = [token.logprob for token in scorer.score_tokens(ids)[1:]]
        assert scorer.fingerprint.count("-") == 2
    oracle.assert_close(scores, oracle.scores("tiny", ids, ((1, 0.5),)))


def test_shuffled_pairs_decode_each_prefix_once_in_a_small_cache():
    preambles = [random_ids(f"preamble{n}", 60) for n in range(5)]
    pairs = [(preambles[n % 5] + [700 + n % 100], [500 + n // 100, 9]) for n in range(400)]
    decoded = []
    with opened(cache_size="500 kB", lazy=True) as scorer:
        scorer.model.scorers._on_progress = lambda progress: decoded.append(progress.decoded)
        scorer.score(pairs)
    assert 1 <= sum(decoded) / distinct_prefixes([(a + b)[:-1] for a, b in pairs]) <= 1.1


def test_a_batch_is_bounded_however_many_pairs_there_are():
    long = "word " * 20_000
    pairs = [(f"Question {n // 4}", f" {n}") for n in range(100_000)] + [(long, " a")] * 2000
    seen = []
    for items, indices in batches(pairs):
        assert len(indices) <= 512
        assert sum(len(item.context) * len(item.continuations) for item in items) < 20_000_000
        flat = [(item.context, ending) for item in items for ending in item.continuations]
        assert flat == [pairs[index] for index in indices]
        seen += indices
    assert sorted(seen) == list(range(len(pairs)))


@pytest.mark.parametrize(
    ("pair", "phrase"),
    [
        ("ab", "expected a pair"),
        ((None, "a"), "context must be text or token ids"),
        (("a", [1.5]), "continuation must be text or token ids"),
        (("a", b"b"), "this bytes is not"),
        (([2**40], "a"), "outside the vocabulary"),
        (("a", [-1]), "outside the vocabulary"),
        (("a\ud83d", "b"), "surrogate"),
        (([{"content": "a"}], "b"), "role"),
        (("word " * 3000, "b"), "maximum context length is 2048.*truncate=True"),
    ],
)
def test_bad_input_names_its_item_before_any_work(scorer, pair, phrase):
    results = []
    with pytest.raises(InputError, match=f"item 300: .*{phrase}") as caught:
        results += scorer.as_scored([(f"A{n}", " b") for n in range(300)] + [pair])
    assert caught.value.item == 300 and not results
    assert scorer.score([("a", " b")])[0].n_tokens == 1


def test_a_continuation_without_tokens_is_named(scorer):
    with pytest.raises(InputError, match="item 2: the continuation has no tokens"):
        scorer.score([("The sky is", ending) for ending in (" blue", "", "\x04")])


def test_truncation_only_on_request(scorer):
    ids = random_ids("long", 3000)
    assert scorer.score([(ids, [5])], truncate=9) == scorer.score([(ids[-8:], [5])])
    with pytest.raises(TooLong, match=r"alone is too long, and truncation cuts only the context.$"):
        scorer.score([("a", ids)], truncate=True)
    with pytest.raises(TooLong, match="perplexity"):
        scorer.score_tokens(ids)
    with pytest.raises(InputError, match="window must be"):
        scorer.perplexity(ids, window=2048)


def test_a_text_that_aborts_libllama_is_named_and_harms_nothing(tmp_path, monkeypatch):
    code = (
        "import os\n"
        "from scorer.llama.tokenizer import LlamaTokenizer as T\n"
        "encode = T.encode\n"
        "T.encode = lambda s, t, *a: os._exit(9) if 'fatal' in t else encode(s, t, *a)\n"
    )
    monkeypatch.setenv(*servers.preloaded(tmp_path, code, "scorer.worker.tokenizing").popitem())
    with opened() as scorer:
        with pytest.raises(InputError, match="item 1: libllama cannot tokenize"):
            scorer.score([("a", " b"), ("fatal", " b")])
        assert scorer.score([("a", " b")])


def test_what_cannot_be_opened_names_its_cause_and_leaves_nothing(tmp_path):
    before = children()
    (tmp_path / "text.gguf").write_text("not a model")
    for path, settings, error, phrase in [
        (tmp_path / "absent.gguf", {}, LoadError, "absent.gguf: No such file"),
        (tmp_path, {}, LoadError, "is a folder"),
        (tmp_path / "text.gguf", {}, LoadError, "text.gguf"),
        (models.path("bert"), {}, Unsupported, "embedding"),
        (models.path("tiny"), {"thread": 1}, InputError, "did you mean threads"),
        (models.path("tiny"), {"cache_size": "lots"}, InputError, "cache_size: expected a size"),
    ]:
        with pytest.raises(error, match=phrase):
            Scorer(path, **settings)
    assert children() == before


def test_it_works_inside_a_running_event_loop(scorer):
    async def cell():
        with opened() as inner:
            return inner.score([("a", " b")])

    assert asyncio.run(cell()) == scorer.score([("a", " b")])


@pytest.mark.parametrize("thread", [threading.main_thread, threading.current_thread])
def test_ctrl_c_drops_the_work_and_leaves_it_usable(scorer, request, thread):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    pairs, decoded = [([5], random_ids(n, 200)) for n in range(300)], []

    def interrupt_once(progress):
        decoded.append(progress.decoded)
        if len(decoded) == 2:
            signal.pthread_kill(thread().ident, signal.SIGINT)

    with opened(lazy=True) as interrupted:
        interrupted.model.scorers._on_progress = interrupt_once
        with pytest.raises(KeyboardInterrupt):
            interrupted.score(pairs)
        assert sum(decoded) < 128 * 200  # it did not wait for the end of the first batch
        assert interrupted.score(pairs[:3]) == scorer.score(pairs[:3])
        before = sum(decoded)
        interrupted.score([("a", " b")])
        assert sum(decoded) == before + 1


def test_closing_it_from_another_thread_is_a_scorer_error():
    scoring = threading.Event()
    with opened(lazy=True) as scorer, ThreadPoolExecutor() as pool:
        scorer.model.scorers._on_progress = lambda progress: scoring.set()
        scores = pool.submit(scorer.score, [([5], random_ids(n, 200)) for n in range(300)])
        assert scoring.wait(60)
        scorer.close()
        with pytest.raises(ScorerError, match="closed"):
            scores.result()


def test_closing_or_dropping_it_frees_processes_threads_and_files():
    def held():
        return children(), threading.active_count(), psutil.Process().num_fds()

    gc.collect()
    before = held()
    with opened() as scorer:
        scorer.score([("a", " b")])
        assert len(children() - before[0]) == 2
    assert wait_until(lambda: held() == before, 5)
    with pytest.raises(ScorerError, match="closed"):
        scorer.score([("a", " b")])
    opened().score([("a", " b")])
    assert wait_until(lambda: held() == before, 5)
