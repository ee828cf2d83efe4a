"""`logprob_token_ids`, and `prompt_logprobs: -1`."""

import pytest

from support import models, oracle, servers
from support.chats import sdk
from support.replies import assert_error, chat_entries, events, spelled

NAMED = [4000, 4001]
ASK = {"logprob_token_ids": NAMED, "return_token_ids": True, "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {
    "/v1/completions": {"prompt": "Say:", "logprobs": 1},
    "/v1/chat/completions": {"messages": HELLO},
}


def assert_named(entries, prompt):
    ids = [entry["id"] for entry in entries]
    rows = oracle.rows("tiny", prompt + ids)[len(prompt) - 1 : -1]
    for entry, row in zip(entries, rows, strict=True):
        top, wanted = entry["top_logprobs"], [entry["id"], *NAMED]
        assert [other["id"] for other in top] == wanted and top[0]["logprob"] == entry["logprob"]
        oracle.assert_close([other["logprob"] for other in top], row[wanted])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PROMPTS)
def test_the_drawn_token_and_exactly_those_ids(tiny, path, stream):
    response = tiny.post(
        path, ASK | PROMPTS[path] | {"grammar": spelled("a 🦔 b"), "stream": stream}
    )
    replies = events(response) if stream else [response.json()]
    entries = chat_entries(replies)
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "a 🦔 b".encode()
    assert_named(entries, (replies[0]["choices"][0] | replies[0])["prompt_token_ids"])


def test_a_judge_through_the_sdk(tiny):
    extra = {"logprob_token_ids": NAMED}
    options = {"model": "any", "max_tokens": 1, "temperature": 0, "extra_body": extra}
    reply = sdk(tiny).chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=5, **options
    )
    assert [other.id for other in reply.choices[0].logprobs.content[0].top_logprobs[1:]] == NAMED

    extra["return_tokens_as_token_ids"] = True
    reply = sdk(tiny).completions.create(prompt="a b", echo=True, logprobs=4, **options)
    _, echoed, drawn = reply.choices[0].logprobs.top_logprobs
    assert len(echoed) == 5 and [*drawn][1:] == [f"token_id:{token}" for token in NAMED]
    oracle.assert_close([*drawn.values()][1:], oracle.rows("tiny", oracle.encode("a b"))[-1][NAMED])


def test_the_scorer_alone_names_tokens_and_lists_the_whole_vocabulary():
    with servers.scorer_alone(models.path("tiny"), limits_logprobs=49152) as proxy:
        reply = proxy.complete("Say:", max_tokens=1, **ASK)
        (choice,) = proxy.complete("a b", max_tokens=0, prompt_logprobs=-1)["choices"]
    assert_named(chat_entries([reply]), oracle.encode("Say:"))
    row = choice["prompt_logprobs"][1]
    scores = [row[str(token)]["logprob"] for token in range(len(row))]
    oracle.assert_close(scores, oracle.rows("tiny", oracle.encode("a b"))[0])


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize(
    ("fields", "phrases"),
    [
        ({"logprob_token_ids": [49152]}, ["49152", "vocabulary"]),
        ({"logprob_token_ids": [*range(257)]}, ["limits.logprobs"]),
        ({"logprob_token_ids": [5], "max_tokens": 0}, ["max_tokens"]),
        ({"logprob_token_ids": [5], "post_sampling_probs": True}, ["post_sampling_probs"]),
        ({"prompt_logprobs": -1}, ["49152", "limits.logprobs"]),
    ],
)
def test_a_400_names_the_cause(tiny, path, fields, phrases):
    assert_error(tiny.post(path, PROMPTS[path] | fields), 400, *phrases)
