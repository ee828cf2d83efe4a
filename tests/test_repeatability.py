"""The same request gives the same bits."""

import random

import pytest

from tests.support import models, oracle, servers
from tests.support.replies import in_parallel
from tests.support.texts import STORY, prompt_tree


def story_tree():
    story, generator = oracle.encode(STORY), random.Random(0)
    forks = [story[: generator.randint(3, 70)] + story[-n:] for n in range(1, 16)]
    return [story[:75], *forks]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "F16"])
def test_order_clients_eviction_restart_and_route_change_no_bit(kind):
    model, prompts = models.path(f"smol-{kind}"), story_tree()
    shuffled = random.Random(1).sample(prompts, len(prompts))
    with servers.scorer_alone(model) as proxy:
        assert proxy.status()["repeatable"] is True
        reference = {tuple(ids): proxy.scores(ids) for ids in prompts}
        assert proxy.scores(prompts[0], cache_prompt=False) == reference[tuple(prompts[0])]
        without_eviction = proxy.status()["tokens_decoded"] - len(prompts[0])

    with servers.scorer_alone(model, scorer_cache_size="2 MB") as proxy:
        assert in_parallel(proxy.scores, shuffled) == [reference[tuple(ids)] for ids in shuffled]
        for ids in shuffled[:6]:
            (result,) = proxy.score(ids[:-3], [ids[-3:]], logprobs=0)
            assert result["logprobs"]["token_logprobs"] == reference[tuple(ids)][-3:]
        status = proxy.status()
        assert status["cache_bytes"] <= 2_000_000
        assert status["tokens_decoded"] > without_eviction + 20


def test_long_prompts_and_sliding_windows_change_no_bit():
    prompts = prompt_tree(0, 12, 300)
    with servers.scorer_alone(models.path("sliding"), scorer_cache_size="2 MB") as proxy:
        alone = [proxy.scores(ids, cache_prompt=False) for ids in prompts]
        assert in_parallel(proxy.scores, prompts) == alone


def test_in_fast_mode_a_request_without_the_cache_runs_alone():
    prompts = story_tree()
    with servers.scorer_alone(models.path("smol-Q8_0"), "--fast") as proxy:
        quiet = proxy.scores(prompts[1], cache_prompt=False)
        jobs = [(ids, True) for ids in prompts]
        jobs[3:3] = jobs[12:12] = [(prompts[1], False)]
        results = in_parallel(lambda job: proxy.scores(job[0], cache_prompt=job[1]), jobs)
    assert [r for r, (_, cached) in zip(results, jobs, strict=True) if not cached] == [quiet] * 2
