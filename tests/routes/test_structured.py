"""vLLM's fields that constrain a reply."""

import json

import pytest

from support.chats import sdk
from support.replies import assert_error

CHAT, ASK = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Team?"}]}
CHOICES = ['say "no" \\ 東京', "two\nlines"]


@pytest.mark.parametrize(
    "fields", [{"structured_outputs": {"choice": CHOICES}}, {"guided_choice": CHOICES}]
)
def test_a_reply_is_one_of_the_choices(tiny, thinker, fields):
    for more in ({}, {"logprobs": 1}):
        assert (
            tiny.complete("Team:", max_tokens=60, **fields, **more)["choices"][0]["text"] in CHOICES
        )
    options = {"model": "any", "max_tokens": 60, "extra_body": fields} | ASK
    create = sdk(thinker).chat.completions.create
    assert create(**options, logprobs=True).choices[0].message.content in CHOICES
    stream = create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) in CHOICES


def test_a_schema_or_a_grammar_is_applied_too(tiny):
    for fields in (
        {"structured_outputs": {"json": {"const": [7]}}},
        {"guided_json": '{"const": [7]}'},
        {"guided_grammar": 'root ::= "[7]"'},
    ):
        assert json.loads(tiny.complete("a", max_tokens=60, **fields)["choices"][0]["text"]) == [7]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"structured_outputs": {"regex": "a+"}}, "write it as a grammar"),
        ({"structured_outputs": {"choice": []}}, "empty"),
        ({"structured_outputs": {"choices": ["a"]}}, "choices"),
        ({"guided_choice": ["a"], "guided_json": {"const": 1}}, "only one constraint"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_choice": ["a"], "chat_template_kwargs": {"enable_thinking": True}}, "to think"),
    ],
)
def test_a_constraint_that_cannot_be_applied_is_refused(tiny, fields, phrase):
    assert_error(tiny.post(CHAT, ASK | fields | {"max_tokens": 1}), 400, phrase)
