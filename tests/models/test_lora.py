"""Scores follow the LoRA adapters that llama-server applies."""

import shutil

from support import models, oracle, servers
from support.replies import E, assert_error, in_parallel
from support.texts import random_ids

IDS = random_ids("lora", 30)
SCORING = E | {"prompt": IDS, "max_tokens": 0}


def fingerprint_if_right(proxy, adapters, **fields):
    reply = proxy.ask("/v1/completions", **SCORING | fields, return_token_ids=True)
    (choice,) = reply["choices"]
    expected = oracle.scores("tiny", IDS + choice["token_ids"], adapters)
    oracle.assert_close(choice["logprobs"]["token_logprobs"][1:], expected)
    return reply["system_fingerprint"]


def test_the_servers_scales_and_a_requests_own():
    assert abs(oracle.scores("tiny", IDS, ((1, 1),)) - oracle.scores("tiny", IDS)).max() > 0.3
    files = f"{models.path('lora1')}:1,{models.path('lora2')}:0"
    with servers.pair(models.path("tiny"), "--lora-scaled", files) as proxy:
        cases = [
            (((1, 1),), {}),
            (((2, 0.5),), {"lora": [{"id": 1, "scale": 0.5}], "max_tokens": 3}),
            (((1, 0.3), (2, 1)), {"lora": [{"id": 0, "scale": 0.3}, {"id": 1, "scale": 1}]}),
            ((), {"lora": [{"id": 0, "scale": 0}]}),
        ]
        prints = in_parallel(lambda case: fingerprint_if_right(proxy, case[0], **case[1]), cases)
        assert len(set(prints)) == 4

        assert proxy.post("/lora-adapters", [{"id": 1, "scale": 0.5}]).ok
        assert fingerprint_if_right(proxy, ((2, 0.5),)) == prints[1]


def test_an_adapter_that_cannot_be_found_is_refused_or_left_to_llama_server(tmp_path):
    file = shutil.copy(models.path("lora1"), tmp_path / "gone.gguf")
    with servers.llama_server(models.path("tiny"), "--lora", file) as upstream:
        file.unlink()
        with servers.proxy(upstream, "--engine", "local", wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 501, "gone.gguf")
        with servers.proxy(upstream) as proxy:
            assert fingerprint_if_right(proxy, ((1, 1.0),)).startswith("sp-server-")


def test_an_adapter_rewritten_under_a_running_server_is_a_409(tmp_path):
    file = shutil.copy(models.path("lora1"), tmp_path / "lora.gguf")
    with servers.pair(models.path("tiny"), "--lora", file) as proxy:
        shutil.copy(models.path("lora2"), file)
        assert_error(proxy.post("/v1/completions", SCORING), 409, "replaced")


def test_an_activated_lora_is_refused():
    with servers.pair(models.path("tiny"), "--lora", models.path("alora"), wait=None) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 501, "activated LoRA")
