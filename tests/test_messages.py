"""`messages` on /scoreproxy/score and /tokenize."""

import pytest

from tests.support import models, oracle, servers
from tests.support.replies import assert_error

QUESTION = [{"role": "user", "content": "Which gas?"}]
PREFIX = [*QUESTION, {"role": "assistant", "content": "It is"}]
RENDERED = "<|im_start|>user\nWhich gas?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def alone():
    with servers.scorer_alone(models.path("tiny")) as proxy:
        yield proxy


def body(*items):
    return {"items": [{"continuations": [" air", "Neon"]} | item for item in items]}


@pytest.mark.parametrize("name", ["tiny", "alone"])
def test_messages_stand_for_their_rendered_text(request, name):
    proxy = request.getfixturevalue(name)
    for messages, text in ((QUESTION, RENDERED), (PREFIX, RENDERED + "It is")):
        assert proxy.ask("/tokenize", messages=messages)["tokens"] == oracle.encode(text)
        items = body({"messages": messages}, {"context": text})
        by_messages, by_text = proxy.ask("/scoreproxy/score", **items)["results"]
        assert by_messages == by_text
    closed = proxy.ask("/tokenize", messages=QUESTION, add_generation_prompt=False)["tokens"]
    assert closed == oracle.encode(RENDERED.removesuffix("<|im_start|>assistant\n"))


def test_llama_server_renders_if_there_is_one(tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text("{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}{{ mood }}")
    with servers.pair(models.path("spm"), "--chat-template-file", file) as proxy:
        fields = {"messages": QUESTION, "chat_template_kwargs": {"mood": "glad"}}
        tokens = proxy.ask("/tokenize", **fields)["tokens"]
        assert tokens == proxy.tokenize("<s>[Which gas?]glad")
        assert proxy.ask("/tokenize", **fields, add_special_tokens=False)["tokens"] == tokens
        usage = proxy.ask("/v1/chat/completions", **fields, max_tokens=1, grammar='root ::= "a"')
        assert usage["usage"]["prompt_tokens"] == len(tokens)
        assert proxy.get("/tokenizer_info").json()["model_chat_template"] == file.read_text()


def test_a_model_without_a_template_is_not_given_chatml(spm):
    assert_error(spm.post("/tokenize", {"messages": QUESTION}), 400, "no chat template")
    assert_error(
        spm.post("/scoreproxy/score", body({"messages": QUESTION})), 400, "no chat template"
    )


@pytest.mark.parametrize("name", ["tiny", "alone"])
@pytest.mark.parametrize(
    ("item", "phrase"),
    [
        ({}, "either context or messages"),
        ({"context": "", "messages": QUESTION}, "either context or messages"),
        ({"context": "a", "add_generation_prompt": True}, "only to messages"),
        ({"messages": QUESTION, "suffix": "a"}, "suffix"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "images"),
    ],
)
def test_a_bad_item_is_named(request, name, item, phrase):
    response = request.getfixturevalue(name).post("/scoreproxy/score", body({"context": "a"}, item))
    assert_error(response, 400, phrase)
    assert response.json()["error"]["param"].startswith("items.1")
