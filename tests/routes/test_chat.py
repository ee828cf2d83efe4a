"""Logprobs on /v1/chat/completions."""

import re

import pytest

from support import oracle, vision
from support.replies import assert_error, spelled

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello 🦩"}]
RENDERED = "<|im_start|>user\nHello 🦩<|im_end|>\n<|im_start|>assistant\n"
BODY = {
    "messages": HELLO,
    "temperature": 0,
    "cache_prompt": False,
    "logprobs": True,
    "top_logprobs": 2,
}


def actual(rows):
    """The id and the fields of each row's first key."""
    return [(int(key), value) for row in rows if row for key, value in list(row.items())[:1]]


def test_a_reply_with_nothing_missing_keeps_its_bytes(tiny):
    def stable(response):
        return re.sub(
            rb'"(id|created)":("chatcmpl-\w+"|\d{10})|"timings":{.*?}', b"", response.content
        )

    body, before = BODY | {"grammar": spelled("plain words")}, tiny.status()["tokens_requested"]
    assert stable(tiny.post(PATH, body)) == stable(tiny.upstream.post(PATH, body))
    assert tiny.status()["tokens_requested"] == before


@pytest.mark.parametrize("fields", [{}, {"stop": ["ree fo"]}, {"n": 2}, {"top_logprobs": 0}])
def test_missing_entries_are_filled(tiny, fields):
    body = BODY | {"grammar": spelled("🦩 東京 three four"), "return_token_ids": True} | fields
    reply = tiny.ask(PATH, **body)
    assert reply["prompt_token_ids"] == oracle.encode(RENDERED)
    assert [choice["index"] for choice in reply["choices"]] == list(range(fields.get("n", 1)))
    for choice in reply["choices"]:
        content = choice["logprobs"]["content"]
        assert len(content) * len(reply["choices"]) == reply["usage"]["completion_tokens"]
        assert bytes(b for entry in content for b in entry["bytes"]).startswith("🦩 東京".encode())
        assert {len(entry["top_logprobs"]) for entry in content} == {body["top_logprobs"]}
        expected = oracle.scores("tiny", reply["prompt_token_ids"] + choice["token_ids"])
        oracle.assert_close([entry["logprob"] for entry in content], expected[-len(content) :])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs(tiny, max_tokens):
    reply = tiny.ask(PATH, messages=HELLO, prompt_logprobs=2, max_tokens=max_tokens)
    ids, rows = oracle.encode(RENDERED), reply["prompt_logprobs"]
    assert rows[0] is None and [token for token, _ in actual(rows)] == ids[1:]
    oracle.assert_close([value["logprob"] for _, value in actual(rows)], oracle.scores("tiny", ids))
    texts = [value["decoded_token"] for _, value in actual(rows)]
    assert "<|im_start|>" + "".join(texts) == RENDERED and texts[texts.index("🦩") - 1] == ""
    assert reply["usage"]["completion_tokens"] == max_tokens


def test_a_final_message_can_stay_open(tiny):
    messages = [*HELLO, {"role": "assistant", "content": "Hi there"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    reply = tiny.ask(PATH, messages=messages, prompt_logprobs=0, max_tokens=1, **flags)
    ids = oracle.encode(RENDERED + "Hi there")
    assert [token for token, _ in actual(reply["prompt_logprobs"])] == ids[1:]


def test_a_model_that_asks_for_bos(spm):
    reply = spm.ask(PATH, messages=HELLO, prompt_logprobs=0, max_tokens=1, return_token_ids=True)
    scores = [value["logprob"] for _, value in actual(reply["prompt_logprobs"])]
    oracle.assert_close(scores, oracle.scores("spm", [1, *reply["prompt_token_ids"]]))


def test_truncation_applies_to_scoring_and_generation(tiny):
    fields = {"truncate_prompt_tokens": 4, "prompt_logprobs": 0, "return_token_ids": True}
    reply = tiny.ask(PATH, **BODY | fields, max_tokens=2, return_tokens_as_token_ids=True)
    (choice,), kept = reply["choices"], oracle.encode(RENDERED)[-4:]
    assert (reply["prompt_token_ids"], len(reply["prompt_logprobs"])) == (kept, 4)
    content = choice["logprobs"]["content"]
    assert [entry["token"] for entry in content] == [f"token_id:{n}" for n in choice["token_ids"]]
    expected = oracle.scores("tiny", kept + choice["token_ids"])[-2:]
    oracle.assert_close([entry["logprob"] for entry in content], expected)


def test_a_model_without_a_projector_refuses_an_image(tiny):
    messages = [vision.user(vision.part(vision.drawn("red")), "What is it?")]
    assert_error(tiny.post(PATH, {"messages": messages, "prompt_logprobs": 1}), 501, "image")
