"""Prompt scores match Transformers, whether they are fresh, cached or batched with others."""

import numpy as np
import psutil
import pytest

from support import models, oracle, servers
from support.replies import in_parallel
from support.texts import STORY, distinct_prefixes, random_ids


def assert_matches(actual, ids):
    expected = oracle.scores("smol", ids)
    oracle.assert_close(actual, expected)
    assert np.abs(actual - expected).mean() < 1e-3


def decoding(proxy, function):
    before = proxy.status()["tokens_decoded"]
    return function(), proxy.status()["tokens_decoded"] - before


def test_cold_cached_and_partly_cached_across_chunks(smol):
    ids = oracle.encode("One. " + STORY)
    assert len(ids) > 2 * 56
    cold, decoded = decoding(smol, lambda: smol.scores(ids))
    assert decoded >= len(ids) - 3
    assert_matches(cold, ids)

    assert decoding(smol, lambda: smol.scores(ids)) == (cold, 0)

    fork = ids[:70] + oracle.encode(" and then, without any warning, it began to snow.")
    partly, decoded = decoding(smol, lambda: smol.scores(fork))
    assert decoded <= len(fork) - 70
    assert_matches(partly, fork)


def test_sixteen_clients_at_once(smol):
    story = oracle.encode("Two. " + STORY)
    prompts = [story[: 20 + 3 * n] + story[-n - 6 :] for n in range(16)]
    results, decoded = decoding(smol, lambda: in_parallel(smol.scores, prompts))
    expected = np.concatenate([oracle.scores("smol", ids) for ids in prompts])
    oracle.assert_close(np.concatenate(results), expected)
    assert np.abs(np.concatenate(results) - expected).mean() < 1e-3
    assert decoded <= 1.1 * distinct_prefixes(prompts)


def test_fast_mode():
    ids = oracle.encode(STORY)
    with servers.scorer_alone(models.path("smol"), "--fast") as proxy:
        assert proxy.status()["repeatable"] is False
        assert_matches(proxy.scores(ids), ids)


def test_alternatives_and_ranks(smol):
    ids = oracle.encode("Owls hunt at night, and sleep")
    rows = oracle.rows("smol", ids)
    reply = smol.complete(ids, prompt_logprobs=5, max_tokens=0)["choices"][0]["prompt_logprobs"]
    for token, row, entry in zip(ids[1:], rows, reply[1:], strict=False):
        assert [int(key) for key in entry] == list(dict.fromkeys([token, *np.argsort(-row)[:5]]))
        for key, value in entry.items():
            assert value["logprob"] == pytest.approx(row[int(key)], abs=oracle.TOLERANCE)
            above = [(row > row[int(key)] + margin).sum() for margin in (0.01, -0.01)]
            assert above[0] < value["rank"] <= above[1]


def test_cache_prompt_false_neither_reads_nor_fills_the_cache(tiny):
    ids = random_ids("bypass", 40)
    size = tiny.status()["cache_bytes"]
    cold, decoded = decoding(tiny, lambda: tiny.scores(ids, cache_prompt=False))
    assert (decoded, tiny.status()["cache_bytes"]) == (39, size)
    assert tiny.scores(ids) == cold
    assert decoding(tiny, lambda: tiny.scores(ids, cache_prompt=False)) == (cold, 39)


def test_cached_positions_gain_alternatives_when_more_are_asked_for(tiny):
    shared = random_ids("shared", 300)
    tiny.echo([*shared, *oracle.encode(" cat")], logprobs=1)
    for top in (5, 100):
        dog = [*shared, *oracle.encode(" dog")]
        warm = tiny.echo(dog, logprobs=top)
        assert warm == tiny.echo(dog, logprobs=top, cache_prompt=False)
        assert all(len(alternatives) >= top for alternatives in warm["top_logprobs"][1:])


def test_the_context_grows_and_logits_take_memory_for_one_batch_only():
    ids, sizes = random_ids("long", 3000), {"scorer_batch_size": 128, "scorer_initial_context": 512}
    with servers.scorer_alone(models.path("tiny"), "--fast", **sizes) as proxy:
        before = proxy.scores(ids[:200])
        scores = proxy.scores(ids)
        resident = psutil.Process(proxy.status()["scorer_pid"]).memory_info().rss
    assert (len(scores), scores[:199]) == (2999, before)
    assert resident < 3000 * 49152 * 4 / 2
    oracle.assert_close(scores[-20:], oracle.last_scores("tiny", ids, 20))


COUNT_COLLECTED_OBJECTS = """
import gc

def count(phase, info, log=open({log!r}, "a", buffering=1)):
    if phase == "start":
        print(sum(len(gc.get_objects(n)) for n in range(info["generation"] + 1)), file=log)

gc.callbacks.append(count)
gc.set_threshold(100, 2, 2)  # so that a small tree would be enough for a full collection
"""


def test_no_garbage_collection_walks_the_whole_prefix_tree(tmp_path):
    log, prompts = tmp_path / "counts", [random_ids(number, 400) for number in range(12)]
    spy = COUNT_COLLECTED_OBJECTS.format(log=str(log))
    env = servers.preloaded(tmp_path, spy, "scorer.worker.scoring")
    with servers.scorer_alone(models.path("tiny"), "--fast", env=env) as proxy:
        proxy.scores("a b")
        at_start_up = len(log.read_text().split())
        for ids in prompts:
            proxy.scores(ids)
    counts = [int(count) for count in log.read_text().split()[at_start_up:]]
    assert counts, "young objects must still be collected"
    assert max(counts) < distinct_prefixes(prompts) / 2
