"""Logprobs on /v1/responses."""

import re

import pytest
from openai.types import responses as shapes

from support import oracle
from support.chats import TOOL, calling, sdk, thinking
from support.replies import assert_error, spelled

PATH = "/v1/responses"
INCLUDE = {"include": ["message.output_text.logprobs"]}
ASK = {"model": "any", "input": "Hello", "temperature": 0} | INCLUDE
MIXED = "So 🦔 東京 yes"


def both_ways(server, extra, **options):
    """The plain Response, and the one that the SDK puts together from the events."""
    options = ASK | options | {"extra_body": extra | {"cache_prompt": False}}
    with sdk(server).responses.stream(**options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return sdk(server).responses.create(**options), events[-1].response, events


def spelling(entries):
    return bytes(byte for entry in entries for byte in entry.bytes).decode()


def test_a_response_has_the_chats_entries(tiny):
    extra = {"grammar": spelled(MIXED)}
    plain, streamed, events = both_ways(tiny, extra, top_logprobs=2)
    hello = [{"role": "user", "content": "Hello"}]
    chat = tiny.ask(
        "/v1/chat/completions", messages=hello, temperature=0, return_token_ids=True, **extra
    )
    ids = chat["choices"][0]["token_ids"]
    expected = oracle.scores("tiny", chat["prompt_token_ids"] + ids)[-len(ids) :]
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    (done,) = (event for event in events if event.type == "response.output_text.done")
    for response in (plain, streamed):
        assert (response.output_text, response.status) == (MIXED, "completed")
        assert response.usage.output_tokens == len(ids)
        shapes.ResponseOutputMessage.model_validate(response.output[0].model_dump())
    parts = [response.output[0].content[0].logprobs for response in (plain, streamed)]
    for entries in (*parts, done.logprobs, [e for delta in deltas for e in delta.logprobs]):
        oracle.assert_close([entry.logprob for entry in entries], expected)
        assert {len(entry.top_logprobs) for entry in entries} == {2}
    assert "".join(delta.delta for delta in deltas) == MIXED == spelling(parts[0])


def test_the_prompt_is_llama_servers_own(thinker):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"at": "up"}'}
    thought = [{"type": "reasoning_text", "text": "Hm"}]
    body = {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Look"}]},
            {"type": "reasoning", "summary": [], "content": thought},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Yes"}],
            },
            call,
            {"type": "function_call_output", "call_id": "c", "output": "sky"},
        ],
        "tools": [{"type": "function"} | TOOL],
        "max_output_tokens": 6,
        "temperature": 0,
        "cache_prompt": False,
    }
    ours, direct = thinker.ask(PATH, **body | INCLUDE), thinker.upstream.ask(PATH, **body)
    assert ours["output"][0]["content"] == direct["output"][0]["content"]
    assert ours["usage"]["input_tokens"] == direct["usage"]["input_tokens"]
    assert (ours["status"], ours["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )


def test_the_text_gets_no_entry_of_the_reasoning(thinker):
    *responses, _ = both_ways(thinker, {"grammar": thinking("think so", "think so")})
    for response in responses:
        assert [item.type for item in response.output] == ["reasoning", "message"]
        entries = response.output[1].content[0].logprobs
        assert spelling(entries).strip() == response.output_text == "think so"


def test_a_function_call(thinker):
    *responses, _ = both_ways(thinker, calling(), tools=[{"type": "function"} | TOOL])
    for response in responses:
        (call,) = response.output
        assert (call.name, call.arguments.replace(" ", "")) == ("look", '{"at":7}')


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"include": [], "top_logprobs": 0}])
def test_without_those_fields_it_is_llama_servers(tiny, fields):
    body = {"input": "Hello", "grammar": spelled("a b"), "temperature": 0, "cache_prompt": False}
    changing = re.compile(r'(resp|msg)_\w+|_at":\d+|"timings":{.*?}')
    ours = tiny.post(PATH, body | fields)
    direct = tiny.upstream.post(PATH, body | {"stream": "stream" in fields})
    assert ours.ok and changing.sub("", ours.text) == changing.sub("", direct.text)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"input": None}, "input"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0"),
        ({"previous_response_id": "resp_1"}, "whole conversation"),
        ({"prompt_logprobs": 1}, "/v1/chat/completions"),
    ],
)
def test_a_400_names_the_cause(tiny, fields, phrase):
    assert_error(tiny.post(PATH, ASK | fields), 400, phrase)
