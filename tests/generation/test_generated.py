"""Logprobs of generated tokens, plain and streamed."""

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models, oracle, servers
from support.replies import ARRAYS, FOREVER, E, events, in_parallel, join, spelled
from support.texts import STORY, random_ids

GREEDY = {"temperature": 0, "cache_prompt": False}


def assert_true_entries(name, reply):
    (choice,) = reply["choices"]
    ids, count = choice["prompt_token_ids"] + choice["token_ids"], len(choice["token_ids"])
    assert count == reply["usage"]["completion_tokens"]
    assert [len(choice["logprobs"][column]) for column in (*ARRAYS, "content")] == [count] * 5
    oracle.assert_close(choice["logprobs"]["token_logprobs"], oracle.scores(name, ids)[-count:])


def test_ordinary_text_needs_no_scorer_and_keeps_llama_servers_content(smol):
    body = {"prompt": "Owls hunt at", "logprobs": 5, "max_tokens": 8} | GREEDY
    before = smol.status()["tokens_requested"]
    reply = smol.complete(**body, return_token_ids=True)
    (streamed,) = join(events(smol.post("/v1/completions", body | {"stream": True})))
    assert smol.status()["tokens_requested"] == before
    (direct,), (ours,) = smol.upstream.complete(**body)["choices"], reply["choices"]
    assert ours["logprobs"]["content"] == direct["logprobs"]["content"]
    assert ours["text"] == direct["text"] == "".join(ours["logprobs"]["tokens"]) == streamed["text"]
    assert_true_entries("smol", reply)


def test_zero_is_not_off(tiny):
    (choice,) = tiny.complete("a", logprobs=0, max_tokens=2, **GREEDY)["choices"]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1, 1]
    reply = tiny.complete("a", logprobs=1, max_tokens=0)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 0)
    assert reply["choices"][0]["logprobs"]["tokens"] == []


def test_a_forced_token_reads_as_without_the_proxy(tiny):
    body = {"prompt": "a", "logit_bias": [[338, 100]], "logprobs": 2, "max_tokens": 1} | GREEDY
    (ours,), (direct,) = (s.complete(**body)["choices"] for s in (tiny, tiny.upstream))
    assert ours["logprobs"]["content"] == direct["logprobs"]["content"]
    assert ours["logprobs"]["content"][0]["id"] == 338


def test_tokens_inside_characters_get_their_entries(smol):
    body = {"prompt": "🦩🦩🦩🦩🦩🦩", "logprobs": 1, "max_tokens": 6} | GREEDY
    assert len(smol.upstream.complete(**body)["choices"][0]["logprobs"]["content"]) == 2
    reply = smol.complete(**body, return_token_ids=True)
    assert_true_entries("smol", reply)
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": spelled("東京は晴れ")}, "東京は晴れ"),
        ({"grammar": spelled("one two three four"), "stop": ["o thr"]}, "one tw"),
        ({"grammar": spelled("a 🦩 b"), "stop": "🦩"}, "a "),
        ({"grammar": spelled("the end")}, "the end"),
        ({"grammar": spelled("🦩🦩"), "max_tokens": 1}, ""),
    ],
)
def test_one_true_entry_for_each_token(tiny, fields, text):
    reply = tiny.complete("Say:", logprobs=2, return_token_ids=True, **GREEDY, **fields)
    assert reply["choices"][0]["text"] == text
    assert_true_entries("tiny", reply)
    offsets = reply["choices"][0]["logprobs"]["text_offset"]
    assert offsets == sorted(offsets) and offsets[-1] <= len(text)


words = st.sampled_from(["a", " the", " stop", "sto", "🦩", " 東京", "é", "\n"])
phrases = st.lists(words, min_size=1, max_size=6).map("".join)


@pytest.mark.parametrize("name", ["tiny", "spm"])
@settings(max_examples=20)
@given(
    prompts=st.lists(phrases, min_size=1, max_size=2),
    answer=phrases,
    fields=st.fixed_dictionaries(
        {
            "echo": st.booleans(),
            "logprobs": st.integers(0, 2),
            "max_tokens": st.sampled_from([0, 1, 3, 40]),
            "stop": st.sampled_from([[], ["stop"], ["op🦩", "he "]]),
            "n": st.integers(1, 2),
        }
    ),
)
def test_joined_events_equal_the_plain_reply(request, name, prompts, answer, fields):
    proxy = request.getfixturevalue(name)
    body = {"prompt": prompts, "grammar": spelled(answer)} | fields | GREEDY
    plain = proxy.complete(**body)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    stream = events(proxy.post("/v1/completions", body | options))
    for kind in ("prompt_tokens", "completion_tokens"):
        assert stream[-1]["usage"][kind] == plain["usage"][kind]
    for streamed, whole in zip(join(stream), plain["choices"], strict=True):
        arrays = whole["logprobs"]
        assert streamed["finish_reason"] == whole["finish_reason"]
        if not arrays["tokens"] or not arrays["tokens"][-1].startswith("bytes:"):
            assert streamed["text"] == whole["text"]
        assert whole["text"].startswith(streamed["text"])
        # Only the limit can keep a token's bytes back for good.
        unknown = [
            key
            for key, score in zip(streamed["tokens"], streamed["token_logprobs"], strict=True)
            if not key and score is None
        ]
        assert not unknown or whole["finish_reason"] == "length"
        columns = [
            zip(*(a[name] for name in ("tokens", "text_offset", "token_logprobs")), strict=True)
            for a in (streamed, arrays)
        ]
        for shown, placed in zip(*columns, strict=True):
            if shown[0]:
                assert shown[:2] == placed[:2]
                assert shown[2] == pytest.approx(placed[2], abs=oracle.TOLERANCE)


def test_a_streamed_echo_comes_in_short_events_and_offsets_go_on(tiny):
    ids = random_ids("stream", 600)
    body = E | {"prompt": ids, "logprobs": 20, "max_tokens": 4, "grammar": "root ::= [a-z ]+"}
    response = tiny.post("/v1/completions", body | {"stream": True, "return_token_ids": True})
    assert max(map(len, response.content.split(b"\n"))) < 2**16
    (streamed,), (plain,) = join(events(response)), tiny.complete(**body)["choices"]
    assert (streamed["text"], len(streamed["token_ids"])) == (plain["text"], 4)
    assert streamed["text_offset"] == plain["logprobs"]["text_offset"]
    assert streamed["top_logprobs"][:600] == plain["logprobs"]["top_logprobs"][:600]


def test_the_openai_sdk_streams(tiny):
    client = openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="none")
    options = {"model": "any", "prompt": "Owls hunt", "max_tokens": 1} | E
    chunks = list(
        client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    )
    scores = [x for chunk in chunks[:-1] for x in chunk.choices[0].logprobs.token_logprobs]
    assert scores == client.completions.create(**options).choices[0].logprobs.token_logprobs
    assert chunks[-1].usage.total_tokens == len(scores)


def test_speculation_slots_context_shift_and_chat_traffic(tiny):
    model, prompt = models.path("tiny"), oracle.encode(STORY)[:60]
    flags = (*servers.drafting(model), "-np", 4, "-c", 1024, "--context-shift")
    with servers.pair(model, *flags) as proxy:
        body = {
            "prompt": prompt,
            "logprobs": 2,
            "max_tokens": 24,
            "return_token_ids": True,
        } | GREEDY
        chat = {
            "messages": [{"role": "user", "content": "Hi " * 220}],
            "max_tokens": 40,
            **FOREVER,
        }
        jobs = [
            lambda: proxy.complete(**body),
            lambda: proxy.post("/v1/completions", body | {"stream": True}),
            lambda: proxy.complete(**body, echo=True),
            lambda: proxy.ask("/v1/chat/completions", **chat),
        ]
        plain, stream, echoed, shifted = in_parallel(lambda job: job(), jobs)
    assert plain["timings"]["draft_n_accepted"] > 0 and shifted["usage"]["total_tokens"] > 256
    assert_true_entries("tiny", plain)
    (streamed,) = join(events(stream))
    expected = oracle.scores("tiny", prompt + streamed["token_ids"])[-24:]
    oracle.assert_close(streamed["token_logprobs"], expected)
    assert echoed["choices"][0]["logprobs"]["token_logprobs"][1:60] == tiny.scores(prompt)


def test_samples_of_one_token_do_not_abort_a_hybrids_server():
    with servers.pair(models.path("hybrid"), "-np", 1) as proxy:
        fields = {"n": 3, "max_tokens": 1, "logprobs": 1, "logit_bias": {"500": 100}}
        assert len(proxy.complete("The sky is", **fields)["choices"]) == 3
