"""The same request gives the same bits."""

import random
import warnings

import pytest

from scorer import Scorer
from scripts import smollm2
from support import models, oracle, servers
from support.replies import in_parallel
from support.texts import STORY, distinct_prefixes, prompt_tree, random_ids

# Kernels depend on the kind of weights, and a narrow model reaches all of them. One real model
# shows that this holds at a real size.
NARROW = [("narrow-Q8_0", 2), ("narrow-Q4_K_M", 1), ("narrow-F16", 1)]


def story_tree():
    story, generator = oracle.encode(STORY), random.Random(0)
    forks = [story[: generator.randint(3, 70)] + story[-n:] for n in range(1, 11)]
    return [story[:75], *forks]


@pytest.mark.parametrize(("name", "threads"), [*NARROW, ("smol-Q4_K_M", 1)])
def test_order_clients_eviction_restart_and_route_change_no_bit(name, threads):
    model, prompts = models.path(name), story_tree()
    shuffled = random.Random(1).sample(prompts, len(prompts))
    with servers.scorer_alone(model, "-t", threads) as proxy:
        assert proxy.status()["repeatable"] is True
        reference = {tuple(ids): proxy.scores(ids) for ids in prompts}
        assert proxy.scores(prompts[0], cache_prompt=False) == reference[tuple(prompts[0])]
        without_eviction = proxy.status()["tokens_decoded"] - len(prompts[0])

    with servers.scorer_alone(model, "-t", threads, scorer_cache_size="60 kB") as proxy:
        assert in_parallel(proxy.scores, shuffled) == [reference[tuple(ids)] for ids in shuffled]
        for ids in shuffled[:6]:
            (result,) = proxy.score(ids[:-3], [ids[-3:]], logprobs=0)
            assert result["logprobs"]["token_logprobs"] == reference[tuple(ids)][-3:]
        status = proxy.status()
        assert status["cache_bytes"] <= 60_000
        assert status["tokens_decoded"] > without_eviction + 20


def forks_around_pages():
    """Returns (context, continuations) for tiled batches. The first context is one token short."""
    story = oracle.encode(STORY) * 3
    endings = [story[7:8], story[9:12], story[20:23] + story[40:42]]
    items = [(story[:length], endings) for length in (255, 256, 257, 316, 319, 320, 321)]
    return [*items, (story[:300], [story[30:120]]), (story[:3], [story[3:330]])]


@pytest.mark.parametrize(("name", "threads"), NARROW)
def test_forks_on_both_sides_of_a_page_boundary_change_no_bit(name, threads):
    model, items = models.path(name), forks_around_pages()
    pairs = [(context, ending) for context, endings in items for ending in endings]
    with Scorer(model, threads=threads) as scorer:
        assert scorer.repeatable
        reference = [score.logprob for score in scorer.score(pairs)]

    order = random.Random(1).sample(range(len(pairs)), len(pairs))
    # The smallest KV cache is cleared again and again, and the tree holds one copy of the story.
    cramped = {"scorer_cache_size": "1 MB", "scorer_initial_context": 1}
    with servers.scorer_alone(model, "-t", threads, **cramped) as proxy:

        def score(index, **fields):
            return proxy.score(pairs[index][0], [pairs[index][1]], **fields)[0]["logprob"]

        assert in_parallel(score, order) == [reference[index] for index in order]
        distinct = distinct_prefixes([(context + ending)[:-1] for context, ending in pairs])
        assert proxy.status()["tokens_decoded"] > distinct
        assert score(-3, cache_prompt=False) == reference[-3]


@pytest.mark.parametrize("name", ["narrow-Q4_K_M", "sliding"])
def test_a_quantised_cache_gives_the_same_bits_in_large_batches_as_in_small_ones(name):
    ids, quantised = random_ids("quantised", 300), {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    pairs = [(ids[:1], ids[1:]), (ids[:270], ids[:5]), (ids[:30], ids[:9])]
    with Scorer(models.path(name), threads=1, **quantised) as scorer:
        together = [score.logprob for score in scorer.score(pairs)]
        assert scorer.repeatable
    with Scorer(models.path(name), threads=1, batch_size=32, **quantised) as scorer:
        assert [scorer.score([pair])[0].logprob for pair in reversed(pairs)] == together[::-1]


def test_a_lone_prompt_in_a_small_window_cache_has_the_bits_of_a_full_one():
    model, ids = models.path("sliding"), random_ids("lone", 1500)
    scores = []
    for cells in (512, 2048):
        with servers.scorer_alone(model, scorer_initial_context=cells) as proxy:
            assert proxy.status()["repeatable"] is True
            (result,) = proxy.score(ids[:1], [ids[1:]], logprobs=0)
            scores.append((result["logprobs"]["token_logprobs"], proxy.scores(ids)))
    assert scores[0] == scores[1]
    oracle.assert_close(scores[0][0], oracle.scores("sliding", ids))


def test_long_prompts_and_sliding_windows_change_no_bit():
    prompts = prompt_tree(0, 12, 300)
    with servers.scorer_alone(models.path("sliding"), scorer_cache_size="2 MB") as proxy:
        alone = [proxy.scores(ids, cache_prompt=False) for ids in prompts]
        assert in_parallel(proxy.scores, prompts) == alone


def test_k_quantised_experts_are_called_repeatable_only_if_they_are(tmp_path):
    smollm2.quantise(models.path("moe"), tmp_path / "moe.gguf", "Q4_K_M")
    pairs = [(random_ids(n, 3 + 5 * n), random_ids(-n, 1 + n % 7)) for n in range(14)]
    with warnings.catch_warnings(action="ignore"):
        with Scorer(tmp_path / "moe.gguf", threads=1, cache_size=0) as scorer:
            one_by_one = [scorer.score([pair])[0] for pair in pairs]
            assert scorer.repeatable == (scorer.score(pairs) == one_by_one)


def test_in_fast_mode_a_request_without_the_cache_runs_alone():
    prompts = story_tree()
    with servers.scorer_alone(models.path("narrow-Q8_0"), "--fast") as proxy:
        quiet = proxy.scores(prompts[1], cache_prompt=False)
        jobs = [(ids, True) for ids in prompts]
        jobs[3:3] = jobs[12:12] = [(prompts[1], False)]
        results = in_parallel(lambda job: proxy.scores(job[0], cache_prompt=job[1]), jobs)
    assert [r for r, (_, cached) in zip(results, jobs, strict=True) if not cached] == [quiet] * 2
