"""`field_logprobs` on chat, against Transformers. The weights are random, so biases steer them."""

import json

import numpy as np
import pytest
from scipy.special import softmax

from support import models, oracle, servers
from support.chats import sdk
from support.replies import assert_error, events

CHAT = "/v1/chat/completions"
TEAMS = ["refund", "refunds", "refund policy", "billing"]
PROPERTIES = {
    "team": {"$ref": "#/$defs/Team"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
    "note": {"type": "string", "pattern": "^[a-z]{3}$"},
}
SCHEMA = {
    "$defs": {"Team": {"enum": TEAMS, "type": "string"}},
    "type": "object",
    "properties": PROPERTIES,
    "required": [*PROPERTIES],
}
OPTIONS = {"/team": TEAMS, "/flags/0": [True, False], "/flags/1": [True, False]}


def ask(schema=SCHEMA, **fields):
    return {
        "messages": [{"role": "user", "content": "I was charged twice. " * 20}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "field_logprobs": True,
        "temperature": 0,
        "max_tokens": 200,
    } | fields


def biased(*texts):
    return [[token, 100] for text in texts for token in oracle.encode(text)]


@pytest.fixture(scope="module")
def on_server():
    # llama-server's flash attention on a CPU adds about 0.01 to an option of several tokens.
    with servers.pair(models.path("tiny"), "-fa", "off", scorer_engine="server") as proxy:
        yield proxy


def assert_right(reply):
    """Each option takes the value's place in the text, which is tokenized again from there."""
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    ids, found = choice["token_ids"], {field["path"]: field for field in choice["field_logprobs"]}
    answer, text = json.loads(choice["message"]["content"]), oracle.decode(ids)
    values = [answer["team"], *answer["flags"], answer["note"]]
    assert [*found] == [*OPTIONS, "/note"] and [f["value"] for f in found.values()] == values
    starts, end = [len(oracle.decode(ids[:n])) for n in range(len(ids))], text.rindex('"team"')
    for path, field in found.items():
        start = text.index(spelling := json.dumps(field["value"]), end + 1)
        end, quoted = start + len(spelling), isinstance(field["value"], str)
        first = max(n for n, at in enumerate(starts) if at <= start)

        def logprob(tokens, stop, start=start, quoted=quoted):
            scores = oracle.scores("tiny", prompt + tokens)[len(prompt) - 1 :]
            edges = [len(oracle.decode(tokens[:n])) for n in range(len(tokens) + 1)]
            last = stop - quoted
            return sum(
                x
                for n, x in enumerate(scores)
                if edges[n + 1] > start + quoted and edges[n] <= last
            )

        if path not in OPTIONS:
            assert field["logprob"] == pytest.approx(logprob(ids, end), abs=1e-2)
            assert "options" not in field
            continue
        expected = []
        for option in map(json.dumps, OPTIONS[path]):
            rest = oracle.encode(text[starts[first] : start] + option + text[end:])
            expected.append(logprob(ids[:first] + rest, start + len(option)))
        assert [option["value"] for option in field["options"]] == OPTIONS[path]
        shares = [option["probability"] for option in field["options"]]
        oracle.assert_close(np.log(shares), np.log(softmax(expected)), 1e-2)
        chosen = expected[OPTIONS[path].index(field["value"])]
        oracle.assert_close(
            [field["logprob"], np.log(field["mass"])], [chosen, np.logaddexp.reduce(expected)], 1e-2
        )


def assert_streamed_alike(proxy, body, reply):
    chunks = events(proxy.post(CHAT, body | {"stream": True}))
    *others, last = [choice for chunk in chunks for choice in chunk["choices"]]
    assert not any("field_logprobs" in choice or "logprobs" in choice for choice in others)
    text = "".join(choice["delta"].get("content") or "" for choice in others)
    assert text == reply["choices"][0]["message"]["content"]
    for ours, theirs in zip(
        last["field_logprobs"], reply["choices"][0]["field_logprobs"], strict=True
    ):
        assert (ours["path"], ours["value"]) == (theirs["path"], theirs["value"])
        assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=1e-2)
    return others


@pytest.mark.parametrize("fenced", [False, True])
@pytest.mark.parametrize("name", ["tiny", "on_server"])
def test_each_value_and_option_is_scored(request, name, fenced):
    proxy = request.getfixturevalue(name)
    body = ask(logit_bias=biased("```" if fenced else "{"))
    reply = proxy.ask(CHAT, **body, return_token_ids=True)
    assert oracle.decode(reply["choices"][0]["token_ids"]).lstrip().startswith("```") == fenced
    assert_right(reply)
    assert len(assert_streamed_alike(proxy, body, reply)) > 10


def test_after_reasoning(thinker):
    # The first token is a word, and the penalty then makes way for the end of the reasoning.
    steering = {"logit_bias": [*biased("Well"), [11, 60]], "presence_penalty": 80}
    body = ask(**steering, repeat_last_n=2)
    reply = thinker.ask(CHAT, **body, return_token_ids=True)
    assert reply["choices"][0]["message"]["reasoning_content"].startswith("Well")
    assert_right(reply)
    assert_streamed_alike(thinker, body, reply)


@pytest.mark.parametrize("name", ["tiny", "on_server"])
def test_the_chat_is_decoded_once_more_and_only_when_asked(request, name):
    proxy, body = request.getfixturevalue(name), ask(logit_bias=biased("{"))
    body["messages"][0]["content"] = "Once. " + body["messages"][0]["content"]
    before = proxy.status()["tokens_decoded"]
    assert "field_logprobs" not in proxy.ask(CHAT, **body | {"field_logprobs": False})["choices"][0]
    assert proxy.status()["tokens_decoded"] == before
    total = proxy.ask(CHAT, **body)["usage"]["total_tokens"]
    options = sum(len(oracle.encode(json.dumps(one))) for some in OPTIONS.values() for one in some)
    assert 0 < proxy.status()["tokens_decoded"] - before <= total + options


def test_options_whose_tokens_end_inside_characters(tiny):
    schema = {"properties": {"東": {"enum": ["東京 🦔", "京都 🦔"]}}, "required": ["東"]}
    body = ask(schema | {"type": "object"}, logit_bias=biased("{"))
    reply = tiny.ask(CHAT, **body)
    ((field,),) = [choice["field_logprobs"] for choice in reply["choices"]]
    assert field["path"] == "/東" and field["logprob"] < np.log(field["mass"]) + 1e-9
    assert_streamed_alike(tiny, body, reply)


def test_each_sample_has_its_own_fields_through_the_sdk(tiny):
    body = ask({"type": "array", "prefixItems": [{"enum": TEAMS}]}, n=2, temperature=2, seed=1)
    extra = {"field_logprobs": body.pop("field_logprobs")}
    reply = sdk(tiny).chat.completions.create(model="any", **body, extra_body=extra)
    for choice in reply.choices:
        assert [field["value"] for field in choice.field_logprobs] == json.loads(
            choice.message.content
        )


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        (CHAT, ask(response_format=None), "needs a response_format"),
        (CHAT, ask({"enum": [*range(100_000)]}), "limits.logprobs is 256"),
        (CHAT, ask(truncate_prompt_tokens=5), "cannot be used when the prompt is cut"),
        ("/v1/completions", ask(prompt="a"), "send it to /v1/chat/completions"),
        ("/v1/responses", ask(input="a"), "send it to /v1/chat/completions"),
    ],
)
def test_what_cannot_be_scored_is_refused(tiny, path, body, phrase):
    assert_error(tiny.post(path, body), 400, phrase)
