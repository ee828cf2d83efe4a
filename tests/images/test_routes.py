import json

import psutil
import pytest
from PIL import Image

from support.vision import drawn, part, saved, user

CHAT, SCORE, LABELS = "/v1/chat/completions", "/scoreproxy/score", "/scoreproxy/labels"
RED, BLUE = part(drawn("red")), part(drawn("blue"))
ASKED = [user("see", RED, "what is it")]
CLOSE = 5e-3


@pytest.fixture(params=["server", "local"])
def proxy(running, request):
    return running("qwen", request.param)


def token(proxy, text):
    return proxy.upstream.ask("/tokenize", content=text)["tokens"][-1]


def forced(proxy, messages, id, **fields):
    """llama-server's own reply of this one token."""
    fields |= {"logit_bias": [[id, 100]], "max_tokens": 1, "logprobs": True, "top_logprobs": 1}
    return proxy.upstream.ask(CHAT, messages=messages, cache_prompt=False, **fields)


def first(reply):
    return reply["choices"][0]["logprobs"]["content"][0]


def score(proxy, messages, *continuations, **fields):
    item = {"messages": messages, "continuations": continuations or [" a"]}
    return proxy.post(SCORE, {"items": [item], **fields})


def test_choices_labels_and_named_tokens_get_llama_servers_scores(proxy):
    ids = [token(proxy, letter) for letter in "abc"]
    replies = [forced(proxy, ASKED, id) for id in ids]
    expected = pytest.approx([first(reply)["logprob"] for reply in replies], abs=CLOSE)
    length = replies[0]["usage"]["prompt_tokens"]

    scored = score(proxy, ASKED, " a", " b", " c").json()
    assert [result["logprob"] for result in scored["results"][0]] == expected
    assert scored["usage"]["prompt_tokens"] == 3 * (length + 1)
    labelled = proxy.ask(LABELS, prompts=[ASKED], labels=[" a", " b", " c"])
    assert labelled["results"][0]["logprobs"] == expected
    assert labelled["usage"]["prompt_tokens"] == length
    fields = {"logprob_token_ids": ids, "max_tokens": 1, "logit_bias": [[ids[0], 100]]}
    named = first(proxy.ask(CHAT, messages=ASKED, **fields))["top_logprobs"]
    assert [entry["logprob"] for entry in named] == expected


def test_a_reply_is_scored_with_its_end(proxy):
    reply = {"role": "assistant", "content": "a"}
    (found,) = score(proxy, ASKED, reply, logprobs=0).json()["results"][0]
    assert found["logprobs"]["tokens"] == [" a", "</s>"]
    expected = first(forced(proxy, ASKED, token(proxy, "a")))["logprob"]
    assert found["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=CLOSE)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_null_at_an_image(proxy, max_tokens):
    asked = [user("see", RED, "and", BLUE, "so")]
    begun = [*asked, {"role": "assistant", "content": " a"}]
    fields = {"max_tokens": max_tokens, "logit_bias": [[token(proxy, "a"), 100]]}
    reply = proxy.ask(CHAT, messages=begun, prompt_logprobs=0, **fields)
    rows = reply["prompt_logprobs"]
    length = forced(proxy, begun, 300)["usage"]["prompt_tokens"]
    assert reply["usage"]["prompt_tokens"] == length == len(rows) + 1  # BOS has no entry
    shown = "".join(next(iter(row.values()))["decoded_token"] if row else "#" for row in rows)
    image = "#" * shown.partition(" ")[2].partition("nd")[0].count("#")
    assert shown == f"user: see{image}nd{image}o</s>assistant: a" and len(image) > 16
    expected = first(forced(proxy, asked, token(proxy, "a")))["logprob"]
    assert next(iter(rows[-1].values()))["logprob"] == pytest.approx(expected, abs=CLOSE)


def test_a_streams_end_token_gets_its_score(proxy):
    fields = {"messages": ASKED, "logprobs": True, "temperature": 0, "grammar": 'root ::= " a"'}
    fields["logit_bias"] = [[token(proxy, "a"), 100]]
    whole = proxy.upstream.ask(CHAT, **fields)["choices"][0]["logprobs"]["content"]
    lines = proxy.post(CHAT, fields | {"stream": True}).text.split("data: ")[1:-1]
    listed = [json.loads(line)["choices"][0].get("logprobs") or {} for line in lines]
    entries = [entry for one in listed for entry in one.get("content", ())]
    assert [entry["id"] for entry in entries] == [entry["id"] for entry in whole]
    assert entries[-1]["id"] == 2
    assert entries[-1]["logprob"] == pytest.approx(whole[-1]["logprob"], abs=CLOSE)


def test_only_a_reply_about_an_image_names_the_projector(proxy):
    text = score(proxy, [user("what is it")]).json()
    seen = score(proxy, ASKED).json()["system_fingerprint"]
    assert seen.startswith(text["system_fingerprint"] + "-mm")
    items = [{"messages": m, "continuations": [" a"]} for m in (ASKED, [user("what is it")])]
    assert proxy.ask(SCORE, items=items)["results"][1] == text["results"][0]


def url(text):
    return {"type": "image_url", "image_url": {"url": text}}


def test_bad_images_get_a_400_and_cost_little(proxy, tmp_path):
    (file := tmp_path / "red.png").write_bytes(saved(drawn("red")))
    before, bomb = score(proxy, ASKED).json(), saved(Image.new("1", (9000, 9000)))
    cases = [
        ([url(f"{proxy.upstream.url}/red.png")], {}, "must be a data URL"),
        ([url(str(file))], {}, "must be a data URL"),
        ([url(file.as_uri())], {}, "must be a data URL"),
        ([{"type": "image", "path": str(file)}], {}, "image_url"),
        ([{"type": "image_url"}], {}, "no image in it"),
        ([url("data:image/png;base64,@@")], {}, "base64"),
        ([part(b"words")], {}, "damaged"),
        ([part(saved(drawn("red"), "JPEG")[:-300])], {}, "damaged"),
        ([part(bomb)], {}, "limit of 33554432"),
        ([part(drawn((n, 0, 0))) for n in range(4)], {}, "limits.images is 3"),
        ([{"type": "input_audio", "input_audio": {"data": ""}}], {}, "audio"),
        ([{"type": "video_url", "video_url": {"url": ""}}], {}, "video"),
        ([RED] * 99, {}, "maximum context length"),
        ([RED], {"truncate_prompt_tokens": 9}, "truncated"),
    ]
    for parts, fields, words in cases:
        messages = [user(*parts, "what is it")]
        chat = {"messages": messages, "prompt_logprobs": 0, "max_tokens": 0, **fields}
        for response in (score(proxy, messages, **fields), proxy.post(CHAT, chat)):
            assert (response.status_code, words in response.text) == (400, True), response.text
    # Decoded, the bomb would take 81 MB, and four times that in colour.
    workers = psutil.Process(proxy.process.pid).children()
    workers = [one for one in workers if "spawn_main" in " ".join(one.cmdline())]
    assert workers and max(map(peak_memory, workers)) < 150 * 2**20
    assert score(proxy, [user(part(drawn("red", size=(1, 1))), "so")]).status_code == 200
    assert score(proxy, ASKED).json()["results"] == before["results"]
    assert proxy.metric("scorer_restarts_total") == 0


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
