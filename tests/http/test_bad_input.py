"""Bad input gets a quick, clear error, and harms nothing."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support import models, servers, wire
from support.replies import E, assert_error, in_parallel
from support.servers import wait_until

GOOD = E | {"prompt": "a b", "max_tokens": 0}


@pytest.mark.parametrize(
    ("fields", "phrases"),
    [
        ({"prompt": ""}, ["empty"]),
        ({"prompt": []}, ["empty"]),
        ({"prompt": ["a", []]}, ["empty"]),
        ({"prompt": None}, ["prompt", "required"]),
        ({"prompt": [5, -1]}, ["-1", "vocabulary"]),
        ({"prompt": [49152]}, ["49152", "vocabulary"]),
        ({"prompt": [2**32 + 5]}, ["vocabulary"]),
        ({"prompt": 5}, ["prompt", "expected a string"]),
        ({"prompt": [1.5]}, ["prompt"]),
        ({"prompt": [5, True]}, ["prompt"]),
        ({"prompt": "a\ud800b"}, ["surrogate"]),
        ({"prompt": {"prompt_string": "a", "multimodal_data": [""]}}, ["images"]),
        ({"prompt": [5] * 3000}, ["maximum context length", "2048", "3000"]),
        ({"prompt": "a " * 5_000_000}, ["maximum context length", "at least"]),
        ({"echo": "yes"}, ["echo", "boolean"]),
        ({"logprobs": -1}, ["logprobs"]),
        ({"logprobs": 257}, ["limits.logprobs", "256"]),
        ({"logprobs": "1"}, ["logprobs", "integer"]),
        ({"max_tokens": -2}, ["max_tokens"]),
        ({"temperature": float("nan")}, ["not valid JSON"]),
        ({"n": 0}, ["n: "]),
        ({"n": 3, "best_of": 2}, ["best_of"]),
        ({"prompt_logprobs": 1, "stream": True}, ["cannot be streamed"]),
        ({"truncate_prompt_tokens": 0}, ["truncate_prompt_tokens"]),
        ({"lora": [{"id": 3, "scale": 1}]}, ["adapter 3"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_400_names_the_cause(tiny, fields, phrases):
    assert_error(tiny.post("/v1/completions", data=json.dumps(GOOD | fields)), 400, *phrases)
    assert tiny.post("/v1/completions", GOOD).ok


def test_a_body_that_llama_server_would_read_is_never_passed_on_unscored(tiny):
    with_mark = tiny.post("/v1/completions", data=b"\xef\xbb\xbf" + json.dumps(GOOD).encode())
    assert with_mark.json()["choices"][0]["logprobs"]["tokens"] == ["a", " b"]
    assert tiny.post("/v1/%63ompletions", GOOD).json()["choices"][0]["text"] == "a b"
    nested = json.dumps(GOOD)[:-1] + ', "x": ' + "[" * 5000 + "]" * 5000 + "}"
    assert_error(tiny.post("/v1/completions", data=nested), 400, "json_depth")


def test_each_limit_names_its_setting():
    limits = {
        "body_size": "10 kB",
        "json_depth": 5,
        "json_values": 50,
        "text_length": 500,
        "prompts": 4,
        "samples": 2,
        "reply_entries": 900,
    }
    settings = {
        f"limits_{name}": value for name, value in (limits | {"queued_tokens": 100}).items()
    }
    with (
        servers.scorer_alone(models.path("tiny"), **settings) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        for fields, status, setting in [
            ({"prompt": "a" * 10_000}, 413, "body_size"),
            ({"x": [[[[[1]]]]]}, 400, "json_depth"),
            ({"x": [1] * 50}, 413, "json_values"),
            ({"prompt": "a" * 501}, 400, "text_length"),
            ({"prompt": ["a"] * 5}, 400, "prompts"),
            ({"n": 3}, 400, "samples"),
            ({"prompt": [5] * 90, "logprobs": 10}, 400, "reply_entries"),
            ({"prompt": [5] * 101}, 400, "queued_tokens"),
        ]:
            assert_error(proxy.post("/v1/completions", GOOD | fields), status, f"limits.{setting}")
        assert_error(proxy.post("/tokenize", {"prompt": "a" * 501}), 400, "limits.text_length")
        assert_error(proxy.post("/detokenize", {"tokens": [0] * 40}), 400, "limits.text_length")
        assert_error(proxy.post("/v1/completions", data=iter([b" " * 6000] * 2)), 413)

        scorer = proxy.status()["scorer_pid"]
        os.kill(scorer, signal.SIGSTOP)
        waiting = pool.submit(proxy.scores, [5] * 60)
        wait_until(lambda: proxy.status()["queue_depth"])
        refused = proxy.post("/v1/completions", GOOD | {"prompt": [6] * 60})
        os.kill(scorer, signal.SIGCONT)
        assert_error(refused, 429, "limits.queued_tokens")
        assert int(refused.headers["Retry-After"]) > 0 and waiting.result()


def test_the_default_limits_hold_lm_evals_largest_settings(tiny):
    ids = [700] * 2046
    batch = E | {"prompt": [[*ids, n] for n in range(1000, 2024)], "max_tokens": 1}
    before = tiny.status()["tokens_requested"]
    with wire.start_post(tiny, "/v1/completions", batch):  # every limit comes before the scorer
        servers.wait_until(lambda: tiny.status()["tokens_requested"] == before + 1024 * 2047)
    assert all(in_parallel(lambda n: tiny.scores([*ids, n]), range(1000, 1128), 128))


_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 300, 49152, 2**31, 2**63, -(2**63), 2**64, 10**30),
    *(0.5, -0.0, 1e-320, 1e308, float("inf"), "", " ", "a b", "\0", "\ud800", "🦩", "<|im_end|>"),
    *([], {}, [[]], [""], [5, 6], [[5], "a"], [5, "a"], {"id": 0}, [{"id": 0, "scale": 1e30}]),
    *(
        [{"text": "a"}],
        [{"role": "user"}],
        [{"role": "user", "content": [{}]}],
        {"include_usage": True},
    ),
]
_SEEDS = {
    "/v1/completions": GOOD | {"max_tokens": 1},
    "/scoreproxy/score": {"items": [{"context": "a", "continuations": ["b", [5]]}]},
    "/scoreproxy/labels": {
        "prompts": ["a", [{"role": "user", "content": "a"}]],
        "labels": ["b", 5],
    },
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "a"}],
        "prompt_logprobs": 1,
        "max_tokens": 0,
    },
}
_FIELDS = [
    "prompt",
    "echo",
    "logprobs",
    "n_probs",
    "prompt_logprobs",
    "n",
    "n_cmpl",
    "best_of",
    "seed",
    "temperature",
    "stop",
    "stream",
    "stream_options",
    "suffix",
    "input_extra",
    "lora",
    "cache_prompt",
    "truncate_prompt_tokens",
    "add_special_tokens",
    "model",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "top_p",
    "top_logprobs",
    "items",
    "context",
    "continuations",
    "tokens",
    "chat_template_kwargs",
    "structured_outputs",
    "guided_choice",
    "field_logprobs",
    "json_schema",
]


def mutated(value, generator):
    if isinstance(value, dict) and generator.random() < 0.95:
        key = generator.choice([*value] if value and generator.random() < 0.4 else _FIELDS)
        return value | {key: mutated(value.get(key), generator)}
    if isinstance(value, list) and value and generator.random() < 0.7:
        return [mutated(value[0], generator), *value[1:]]
    return generator.choice(_VALUES)


def test_mutated_bodies_cause_no_500_and_kill_nothing():
    generator, session, statuses = random.Random(0), requests.Session(), set()
    session.trust_env = False
    with servers.pair(models.path("fim"), "-n", 2) as proxy:
        for _ in range(1200):
            path, body = generator.choice([*_SEEDS.items()])
            for _ in range(generator.randint(1, 2)):
                body = mutated(body, generator)
            if isinstance(body, dict) and path in ("/v1/completions", "/v1/chat/completions"):
                body["n_predict"] = generator.choice([0, 0, 1])
            data = json.dumps(body).encode()
            if generator.random() < 0.05:
                cut = generator.randrange(len(data))
                data = data[:cut] + generator.randbytes(1) + data[cut + 1 :]
            response = session.post(proxy.url + path, data=data, timeout=30)
            if response.headers["Server"] != "llama.cpp":  # its own errors pass unchanged
                assert response.status_code < 500, (path, data, response.text, proxy.log[-2000:])
                statuses.add(response.status_code)
        assert statuses == {200, 400}
        assert "ERROR" not in proxy.log and proxy.status()["scorer_restarts"] == 0


@pytest.mark.parametrize(("bad", "phrase"), [("", "empty"), ([2**20], "outside the vocabulary")])
def test_a_bad_prompt_among_several_is_named(tiny, bad, phrase):
    body = {"prompt": ["a", bad, "b"], "echo": True, "logprobs": 1}
    assert_error(tiny.post("/v1/completions", body), 400, "item 1: ", phrase)
