"""Results as soon as they are known, errors in their places, and the `async` forms."""

import asyncio
import inspect

import pytest

from scorer import InputError, LoadError, Scorer, ScorerError, TooLong
from support import models, oracle, servers
from support.servers import wait_until
from support.texts import random_ids

GOOD = ("The sky is", " blue")


@pytest.fixture(scope="module")
def scorer():
    with Scorer(models.path("tiny"), threads=1, max_context=512) as scorer:
        yield scorer


@pytest.fixture
def decoded(scorer, monkeypatch):
    counts = []
    monkeypatch.setattr(
        scorer.model.scorers, "_on_progress", lambda step: counts.append(step.decoded)
    )
    return counts


def documents(seed, count=58, length=100):
    return [([5], random_ids(f"{seed}{n}", length)) for n in range(count)]


def assert_stopped(scorer, decoded):
    """Once the cancellation has arrived, a new call is all that the engine decodes."""

    def is_alone():
        before = sum(decoded)
        scorer.score([([9], [random_ids(len(decoded), 1)[0], 5])])
        return sum(decoded) - before <= 2

    assert wait_until(is_alone, 20)
    assert sum(decoded) < 29 * 100


def test_the_first_of_58_documents_arrives_early_and_leaving_stops_the_rest(scorer, decoded):
    pairs = documents("early")
    for index, score in scorer.as_scored(pairs):
        assert score == scorer.score([pairs[index]])[0]
        break
    assert_stopped(scorer, decoded)


def test_a_llama_server_gives_results_early_too(tiny):
    shared = random_ids("shared", 3)
    pairs = [([5], shared + ids) for _, ids in documents("remote", 6, 20)] + [([5], shared)]
    decoded, arrivals = [], {}
    with Scorer(tiny.upstream.url) as remote:
        remote.model._on_progress = lambda step: decoded.append(step.decoded)
        for index, score in remote.as_scored(pairs, top=0):
            arrivals[index] = sum(decoded)
            expected = oracle.scores("tiny", [5, *pairs[index][1]])
            oracle.assert_close([token.logprob for token in score.tokens], expected)
    assert len(arrivals) == 7 and min(arrivals.values()) < sum(decoded)


def test_each_kind_of_error_takes_its_items_place(scorer):
    chat = [{"content": "no role"}]
    bad = ["ab", ("a", 1.5), (chat, "a"), (chat, "b"), ("word " * 600, "a"), ("a", "\x04")]
    pairs = [pair for one in bad for pair in (one, GOOD)]
    results = scorer.score(pairs, return_exceptions=True)
    assert results[1::2] == scorer.score([GOOD]) * len(bad)
    assert [type(error) for error in results[::2]] == [*[InputError] * 4, TooLong, InputError]
    assert [error.item for error in results[::2]] == list(range(0, len(pairs), 2))
    yielded = dict(scorer.as_scored(pairs, return_exceptions=True))
    assert [str(yielded[n]) for n in range(len(pairs))] == list(map(str, results))


def test_an_item_that_kills_a_process_or_fails_a_decode_costs_no_other(tmp_path, monkeypatch):
    code = (
        "import os\n"
        "from scorer.errors import ScorerError\n"
        "from scorer.llama.decoder import LlamaDecoder as D\n"
        "decode = D.decode\n"
        "def failing(self, batch):\n"
        "    tokens = {one.token for one in batch}\n"
        "    if 40001 in tokens: os._exit(9)\n"
        "    if 40002 in tokens: raise ScorerError('NaN')\n"
        "    return decode(self, batch)\n"
        "D.decode = failing\n"
    )
    monkeypatch.setenv(*servers.preloaded(tmp_path, code, "scorer.worker.scoring").popitem())
    with Scorer(models.path("tiny"), threads=1, fast=True) as scorer:
        for token, phrase in ((40002, "NaN"), (40001, "exited with status 9")):
            pairs = [([7], [8]), ([token], [8]), ([41000], [8])]
            first, error, last = scorer.score(pairs, return_exceptions=True)
            assert isinstance(error, ScorerError) and phrase in str(error)
            assert first.n_tokens == last.n_tokens == 1


def test_a_model_that_can_score_nothing_is_no_items_error():
    with Scorer(models.path("tiny"), lora=models.path("control"), threads=1, lazy=True) as scorer:
        with pytest.raises(LoadError, match=r"control\.gguf"):
            scorer.score([GOOD, GOOD], return_exceptions=True)


def test_the_async_forms_give_the_same_results_side_by_side(scorer):
    arguments = {
        "score": ([GOOD],),
        "score_labels": (["The sky is"], [" blue", " a fish"]),
        "score_tokens": ("Owls hunt",),
        "score_words": ("Owls hunt",),
        "perplexity": ("Owls hunt",),
    }

    async def every():
        calls = (getattr(scorer, f"{name}_async")(*values) for name, values in arguments.items())
        with pytest.raises(InputError, match="item 0"):
            await scorer.score_async([("a", "\x04")])
        return await asyncio.gather(*calls), [x async for x in scorer.as_scored_async([GOOD])]

    results, yielded = asyncio.run(every())
    assert results == [getattr(scorer, name)(*values) for name, values in arguments.items()]
    assert yielded == [(0, results[0][0])]
    assert next(iter(inspect.signature(scorer.score_async).parameters)) == "pairs"


def test_cancelling_a_call_stops_its_work(scorer, decoded):
    async def impatient():
        call = asyncio.create_task(scorer.score_async(documents("cancelled")))
        while not sum(decoded):  # this loop runs, so the call does not block it
            await asyncio.sleep(0.005)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled()

    asyncio.run(impatient())
    assert_stopped(scorer, decoded)


def test_closing_the_scorer_under_an_async_call_is_a_scorer_error():
    async def closed():
        with Scorer(models.path("tiny"), threads=1, lazy=True) as scorer:
            call = asyncio.create_task(scorer.score_async(documents("closed")))
            await asyncio.sleep(0.1)
        await call

    with pytest.raises(ScorerError, match="closed"):
        asyncio.run(closed())
