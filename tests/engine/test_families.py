"""Sliding-window, hybrid and recurrent models share prefixes; some models cannot be scored."""

import random

import pytest

from support import models, oracle, servers
from support.replies import E, assert_error, in_parallel
from support.texts import distinct_prefixes, prompt_tree, random_ids

FAMILIES = ["sliding", "hybrid", "qwen35", "recurrent"]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    with servers.scorer_alone(models.path(request.param)) as proxy:
        proxy.name = request.param
        yield proxy


@pytest.mark.parametrize("name", FAMILIES)
def test_random_trees_with_a_small_cache(name):
    with servers.scorer_alone(models.path(name), scorer_cache_size="600 kB") as proxy:
        for seed, clients in ((1, 1), (2, 8)):
            prompts = prompt_tree(seed, 20, 45)
            for ids, scores in zip(
                prompts, in_parallel(proxy.scores, prompts, clients), strict=True
            ):
                oracle.assert_close(scores, oracle.scores(name, ids))
        status = proxy.status()
        assert status["tokens_cached"] > 0 and status["cache_bytes"] <= 600_000


def test_going_back_equals_a_cold_run(family):
    long = random_ids("long", 400)
    prompts = ["The door was open", "The door was shut", long, long[:100] + random_ids("other", 20)]
    for prompt in prompts:
        warm = family.echo(prompt, max_tokens=1)["token_logprobs"][1:]
        cold = family.echo(prompt, max_tokens=1, cache_prompt=False)["token_logprobs"][1:]
        oracle.assert_close(warm, cold, 1e-3)
    oracle.assert_close(warm[:-1], oracle.scores(family.name, prompts[-1]))


def mmlu_shaped(seed):
    preamble = random_ids(seed, 300)
    return [preamble + random_ids(f"{seed}{n}", 30 + n) for n in range(30)], [
        [500],
        [501],
        [502],
        [503],
    ]


def decoded_share(proxy, contexts, answers, function):
    before = proxy.status()["tokens_decoded"]
    function()
    distinct = distinct_prefixes([context + answer for context in contexts for answer in answers])
    return (proxy.status()["tokens_decoded"] - before) / distinct


def test_the_score_route_shares(family):
    contexts, answers = mmlu_shaped("score")
    items = [{"context": context, "continuations": answers} for context in contexts]

    def in_requests_of_eight():
        for start in range(0, len(items), 8):
            family.ask("/scoreproxy/score", items=items[start : start + 8])

    assert decoded_share(family, contexts, answers, in_requests_of_eight) <= 1.15


def test_echo_shares_though_choices_come_far_apart(family):
    contexts, answers = mmlu_shaped("echo")
    prompts = [context + answer for context in contexts for answer in answers]
    random.Random(0).shuffle(prompts)

    def one_at_a_time():
        for ids in prompts:
            family.echo(ids, max_tokens=1)

    assert decoded_share(family, contexts, answers, one_at_a_time) <= 2.2


@pytest.mark.parametrize("name", ["bert", "pooled"])
def test_an_embedding_model_gets_a_501_and_passes_through(name):
    with servers.pair(models.path(name), "--embeddings", "-c", 512) as proxy:
        assert_error(
            proxy.post("/v1/completions", E | {"prompt": "a", "max_tokens": 0}), 501, "embedding"
        )
        assert proxy.ask("/v1/embeddings", input="a")["data"][0]["embedding"]
