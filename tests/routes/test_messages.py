"""`messages` on /scoreproxy/score and /tokenize."""

import pytest

from scorer import Scorer
from support import models, oracle, servers
from support.replies import assert_error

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


@pytest.mark.parametrize("messages", [QUESTION, PREFIX], ids=["user", "assistant"])
@pytest.mark.parametrize("continues", [None, False, True])
@pytest.mark.parametrize("prompts", [None, False, True])
def test_the_flags_mean_the_same_with_and_without_llama_server(
    tiny, alone, messages, continues, prompts
):
    fields = {"continue_final_message": continues, "add_generation_prompt": prompts}
    beside, without = (p.post("/tokenize", fields | {"messages": messages}) for p in (tiny, alone))
    if continues and prompts:
        assert beside.status_code == without.status_code == 400
        return
    assert beside.json()["tokens"] == without.json()["tokens"]
    is_open = continues or (continues is prompts is None and messages is PREFIX)
    text = tiny.ask("/detokenize", tokens=beside.json()["tokens"])["prompt"]
    assert text.endswith(messages[-1]["content"]) == bool(is_open)


def test_prompt_logprobs_on_chat_close_the_last_message_when_told_to(tiny):
    fields = {"messages": PREFIX, "continue_final_message": False}
    scoring = {"prompt_logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    reply = tiny.ask("/v1/chat/completions", **fields, **scoring)
    assert reply["prompt_token_ids"] == tiny.ask("/tokenize", **fields)["tokens"]
    assert len(reply["prompt_token_ids"]) > tiny.ask("/tokenize", messages=PREFIX)["count"]


def test_a_server_that_does_not_prefill_still_leaves_the_last_message_open():
    with servers.pair(models.path("tiny"), "--no-prefill-assistant") as proxy:
        tokens = proxy.ask("/tokenize", messages=PREFIX)["tokens"]
    assert tokens == oracle.encode(RENDERED + "It is")


def test_content_in_parts_is_joined_as_llama_server_joins_it(tiny, alone):
    parts = [{"type": "text", "text": text} for text in ("Which", "gas?")]
    for proxy in (tiny, alone):
        tokens = proxy.ask("/tokenize", messages=[{"role": "user", "content": parts}])["tokens"]
        assert tokens == oracle.encode(RENDERED.replace(" ", "\n"))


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
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "audio"),
    ],
)
def test_a_bad_item_is_named(request, name, item, phrase):
    response = request.getfixturevalue(name).post("/scoreproxy/score", body({"context": "a"}, item))
    assert_error(response, 400, phrase)
    assert response.json()["error"]["param"].startswith("items.1")


def test_choices_are_scored_with_thinking_off_unless_it_is_asked_for(thinker):
    on = {"enable_thinking": True}
    items = body(
        {"messages": QUESTION},
        {"context": RENDERED + "<think>\n\n</think>\n\n"},
        {"messages": QUESTION, "chat_template_kwargs": on},
        {"context": RENDERED + "<think>\n"},
    )
    off, closed, asked, opened = thinker.ask("/scoreproxy/score", **items)["results"]
    assert off == closed != opened == asked
    assert thinker.ask("/tokenize", messages=QUESTION)["tokens"][-2] == 10  # a chat still thinks

    with Scorer(models.path("thinker")) as scorer:
        pairs, endings = [(QUESTION, "Neon")], [" air", "Neon"]
        assert scorer.score(pairs)[0].logprob == closed[1]["logprob"]
        assert scorer.score(pairs, chat_template_args=on)[0].logprob == opened[1]["logprob"]
        assert scorer.score_labels([QUESTION], endings) == scorer.score_labels(
            [RENDERED + "<think>\n\n</think>\n\n"], endings
        )


def test_a_served_template_that_reads_only_parts_or_always_thinks(tmp_path):
    file = tmp_path / "own.jinja"
    users_only = models.PARTS_ONLY.replace("in messages", "in messages if m.role != 'tool'")
    file.write_text(users_only + "{{ opening }}")
    with servers.pair(models.path("tiny"), "--chat-template-file", file) as proxy:
        items = body({"messages": QUESTION}, {"context": RENDERED})
        by_messages, by_text = proxy.ask("/scoreproxy/score", **items)["results"]
        assert by_messages == by_text

        lossy = {"messages": [*QUESTION, {"role": "tool", "content": "a"}]}
        assert_error(proxy.post("/scoreproxy/score", body(lossy)), 400, "leaves out message 1")
        chat = proxy.post("/v1/chat/completions", lossy | {"prompt_logprobs": 0, "max_tokens": 0})
        assert_error(chat, 400, "leaves out message 1")

        item = {"messages": QUESTION, "chat_template_kwargs": {"opening": "<think>"}}
        assert_error(proxy.post("/scoreproxy/score", body(item)), 400, "cannot turn it off")
