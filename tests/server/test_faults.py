"""The server engine shares llama-server with others, and outlives what happens to it."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from proxy.harness.opening import open_target
from scorer import InputError, Scorer, ScorerError
from scripts import smollm2
from support import models, oracle, servers, wire
from support.replies import FOREVER, E, assert_error
from support.servers import wait_until
from support.texts import random_ids

IDS = random_ids("faults", 12)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
LONG = SCORING | {"prompt": [random_ids(n, 300) for n in range(40)]}


def busiest(server, looks=30):
    return max(time.sleep(0.01) or server.busy_slots() for _ in range(looks))


@pytest.mark.parametrize(("limit", "expected"), [({}, 4), ({"scorer_server_slots": 2}, 2)])
def test_work_is_spread_over_the_slots_allowed_and_a_client_that_leaves_frees_them(limit, expected):
    with servers.remote_pair(models.path("tiny"), **limit) as proxy:
        with wire.start_post(proxy, "/v1/completions", LONG):
            wait_until(lambda: proxy.status()["tokens_decoded"])
            assert busiest(proxy.upstream) == expected
            assert proxy.complete("a", max_tokens=2)["choices"]
            oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
            assert proxy.status()["queue_depth"] == 1  # the long request has not ended
        proxy.upstream.wait_until_idle()
        assert busiest(proxy.upstream, 10) == 0 and proxy.status()["tokens_decoded"] < 40 * 299


def test_one_long_text_is_spread_over_the_slots():
    with servers.remote_pair(models.path("tiny")) as proxy:
        ids = random_ids("long", 300)
        oracle.assert_close(proxy.scores(ids), oracle.scores("tiny", ids))
        busy = most = 0
        for line in proxy.upstream.log.splitlines():
            busy += ("processing task" in line) - ("stop processing" in line)
            most = max(most, busy)
        assert most >= 3


def test_our_own_requests_never_overflow_a_kv_cache_that_the_slots_share():
    prompts = [random_ids(n, 256) for n in range(4)]
    with servers.remote_pair(models.path("tiny"), "-c", 256) as proxy:
        items = [{"context": ids[:200], "continuations": [ids[200:]]} for ids in prompts]
        results = proxy.ask("/scoreproxy/score", items=items, logprobs=0)["results"]
        for ids, (result,) in zip(prompts, results, strict=True):
            expected = oracle.scores("tiny", ids)[199:]
            oracle.assert_close(result["logprobs"]["token_logprobs"], expected)
        too_long = SCORING | {"prompt": [5] * 257}
        assert_error(proxy.post("/v1/completions", too_long), 400, "maximum context length")


def test_a_request_beyond_our_share_of_the_kv_cache_is_refused():
    with servers.remote_pair(models.path("tiny"), "-c", 1024, scorer_server_slots=1) as proxy:
        items = [{"context": random_ids(0, 850), "continuations": ["a"]}]
        assert_error(proxy.post("/scoreproxy/score", {"items": items}), 400, "server_slots", "256")
        assert proxy.score(random_ids(0, 255), [[5]])


def test_a_kv_cache_that_another_client_has_filled_is_a_503():
    other = FOREVER | {"prompt": [5] * 1100, "max_tokens": 900, "stream": True}
    with servers.remote_pair(models.path("tiny")) as proxy:
        with wire.start_post(proxy, "/v1/completions", other) as stream:
            wire.read_until(stream, b"data: ")
            items = [{"context": random_ids(0, 1100), "continuations": ["a"]}]
            assert_error(proxy.post("/scoreproxy/score", {"items": items}), 503, "KV cache is full")
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))


def test_the_lm_eval_backend_waits_until_the_kv_cache_has_room(caplog):
    other = FOREVER | {"prompt": [5] * 1100, "max_tokens": 900, "stream": True}
    ids = random_ids(0, 1100)
    with servers.llama_server(models.path("tiny")) as server:
        with closing(open_target(server.url, None, 1, 1, {})) as target:
            with wire.start_post(server, "/v1/completions", other) as stream:
                wire.read_until(stream, b"data: ")
                ((_, (score, _)),) = target.score([(ids[:-1], ids[-1:])], 2048)
    assert "KV cache is full" in caplog.text
    oracle.assert_close([score], oracle.scores("tiny", ids)[-1:])


def test_a_text_that_could_overflow_the_tokenizers_stack_never_reaches_it():
    with servers.llama_server(models.path("tiny")) as server, Scorer(server.url) as scorer:
        for unit in ("ACGT", "=", " \n", "7", "กั"):
            with pytest.raises(InputError, match="in a row"):
                scorer.tokenize("a " + unit * 5000)
        assert scorer.tokenize("東京、" * 5000) and scorer.tokenize("a" * 4096)


def test_a_refused_server_is_not_asked_again():
    with servers.remote_pair(models.path("tiny"), "--grammar", 'root ::= "a"', wait=None) as proxy:
        for _ in range(3):
            assert_error(proxy.post("/v1/completions", SCORING), 501, "--grammar")
        assert proxy.upstream.log.count("processing task") == 1


def test_a_restart_that_props_hides_mixes_no_scores(tmp_path):
    file, env = tmp_path / "model.gguf", {"LLAMA_MEDIA_MARKER": "<media>"}
    shutil.copy(models.path("tiny"), file)
    with servers.llama_server(file, env=env) as first, Scorer(first.url) as scorer:
        assert scorer.score_tokens(IDS)
        first.stop()
        file.unlink()
        smollm2.quantise(models.path("tiny"), file, "Q8_0")
        with servers.llama_server(file, port=first.port, env=env):
            with pytest.raises(ScorerError, match="was restarted"):
                scorer.score_tokens(IDS)


def test_killed_in_mid_request_and_restarted_on_another_model(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with servers.llama_server(file) as first, ThreadPoolExecutor() as pool:
        with servers.proxy(first, "--engine", "server") as proxy, Scorer(first.url) as scorer:
            before = proxy.ask("/v1/completions", **SCORING)["system_fingerprint"]
            assert scorer.score_tokens(IDS) and scorer.fingerprint == before
            scoring = pool.submit(proxy.post, "/v1/completions", LONG)
            wait_until(lambda: proxy.status()["tokens_decoded"] > 50)
            first.stop()
            assert_error(scoring.result(), 502, "no answer")
            shutil.copy(models.path("other"), file)
            with servers.llama_server(file, port=first.port):
                # Both still hold the first model's scores of these very tokens.
                with pytest.raises(ScorerError, match="was restarted"):
                    scorer.score_tokens(IDS)
                oracle.assert_close(proxy.scores(IDS), oracle.scores("other", IDS))
                assert proxy.ask("/v1/completions", **SCORING)["system_fingerprint"] != before


def test_a_sleeping_server_is_woken_by_scoring_alone_and_may_wake_as_another_model(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with servers.pair(file, "--sleep-idle-seconds", 1, scorer_engine="server") as proxy:

        def is_asleep():
            return proxy.upstream.get("/props").json()["is_sleeping"]

        wait_until(is_asleep)
        assert proxy.get("/health").ok and proxy.status() and is_asleep()
        before = proxy.ask("/v1/completions", **SCORING)["system_fingerprint"]
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
        wait_until(is_asleep)
        shutil.copy(models.path("other"), file)
        assert_error(proxy.post("/v1/completions", SCORING), 503, "another model")
        oracle.assert_close(proxy.scores(IDS), oracle.scores("other", IDS))
        assert proxy.ask("/v1/completions", **SCORING)["system_fingerprint"] != before
