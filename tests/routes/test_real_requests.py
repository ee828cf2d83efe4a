"""Requests as clients really send them."""

import json

import pytest

from support import models, servers
from support.chats import sdk
from support.replies import E, assert_error, chat_entries, spelled

SCORE = E | {"prompt": [81, 278], "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "grammar": spelled("a"), "temperature": 0}


@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": ""},
        {"max_tokens": 1.0, "logprobs": 1.0, "n": 1.0, "seed": 7.0, "best_of": 1.0},
        {"prompt": [81.0, 278.0]},
        {"prompt": [[81.0, 278]]},
        {"echo": 1, "stream": 0, "logprobs": True},
        {"stop": "", "lora": {}, "stream_options": [], "prompt_logprobs": False, "suffix": False},
        {"stop": False, "logprob_token_ids": {}, "truncate_prompt_tokens": ""},
    ],
    ids=str,
)
def test_another_spelling_scores_the_same(tiny, fields):
    assert tiny.complete(**SCORE | fields)["choices"] == tiny.complete(**SCORE)["choices"]


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("/v1/completions", SCORE | {"max_tokens": 1.5}, "max_tokens"),
        ("/v1/completions", SCORE | {"max_tokens": False}, "max_tokens"),
        ("/v1/completions", SCORE | {"echo": 2}, "echo"),
        ("/v1/completions", SCORE | {"suffix": "b"}, "/scoreproxy/score"),
        ("/v1/chat/completions", CHAT | {"logprobs": 5}, "top_logprobs"),
        ("/completion", SCORE, "/v1/completions"),
        ("/completion", {"prompt": "a", "logprob_token_ids": [5]}, "logprob_token_ids"),
        (
            "/infill",
            {"input_prefix": "", "input_suffix": "", "prompt_logprobs": 0},
            "prompt_logprobs",
        ),
        ("/v1/messages", CHAT | {"logprobs": True}, "/v1/chat/completions"),
    ],
)
def test_what_is_not_plain_or_cannot_be_answered_is_named(tiny, path, body, phrase):
    assert_error(tiny.post(path, body), 400, phrase)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"logprobs": 1, "top_logprobs": 3.0, "stream": 0}),
        (
            "/v1/completions",
            {"prompt": "a", "max_tokens": 1.0, "logprobs": True, "top_logprobs": 3},
        ),
    ],
)
def test_the_other_routes_spelling_of_logprobs(tiny, path, body):
    assert len(chat_entries([tiny.ask(path, **body)])[0]["top_logprobs"]) == 3


def test_the_score_route_takes_whole_floats(tiny):
    assert tiny.score([81.0], [[278.0]], logprobs=1.0) == tiny.score([81], [[278]], logprobs=1)


def test_a_base_url_without_v1(tiny):
    assert tiny.ask("/completions", **SCORE)["choices"] == tiny.complete(**SCORE)["choices"]
    reply = sdk(tiny, "").completions.create(model="any", prompt="a", logprobs=1, max_tokens=2)
    assert len(reply.choices[0].logprobs.token_logprobs) == 2
    assert "choices" not in tiny.ask("/completions", prompt="a", n_predict=1, n_probs=1)


def test_text_that_an_editor_cut_inside_a_character():
    whole = {"prompt": "a = ", "suffix": " # ", "max_tokens": 4, "grammar": "root ::= [a-z]+"}
    whole |= {"temperature": 0, "cache_prompt": False}
    by_units = json.dumps(whole | {"prompt": "\udd94a = ", "suffix": " # \ud83e"})
    by_bytes = json.dumps(whole).encode().replace(b" # ", b" # " + "🦔".encode()[:3])
    with servers.pair(models.path("fim")) as proxy:
        expected = proxy.complete(**whole)["choices"]
        for data in (by_units, by_bytes):
            assert proxy.post("/v1/completions", data=data).json()["choices"] == expected
        item = {"context": "a", "suffix": "\ud83e", "continuations": ["b"]}
        for path, body in [
            ("/v1/completions", whole | {"suffix": "a\ud83eb"}),
            ("/v1/completions", SCORE | {"prompt": "a\ud83e"}),
            ("/scoreproxy/score", {"items": [item]}),
        ]:
            assert_error(proxy.post(path, data=json.dumps(body)), 400, "surrogate")
