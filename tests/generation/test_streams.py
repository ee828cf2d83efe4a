"""Streams give one true entry for each token, or mark the gap."""

import json
import os
import signal

import pytest

from support import models, oracle, servers, wire
from support.chats import TOOL, calling, sdk, thinking
from support.forced import count_hidden, plain_and_streamed
from support.replies import FOREVER, E, assert_error, chat_entries, events, join, spelled

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "cache_prompt": False}
ASK_SDK = {"model": "any", "messages": HELLO, "logprobs": True, "top_logprobs": 2, "temperature": 0}
ASK = ASK_SDK | GREEDY
MIXED = "So 🦔 東京 yes"


def streamed(server, **fields):
    return events(server.post(CHAT, ASK | fields | {"stream": True}))


def plain(server, **fields):
    return server.ask(CHAT, **ASK | fields)["choices"][0]["logprobs"]["content"]


def deltas(stream):
    choices = (choice for chunk in stream for choice in chunk["choices"])
    return [(c["delta"], c["finish_reason"]) for c in choices if c["delta"] or c["finish_reason"]]


def count_nulls(entries, expected):
    """Asserts that each entry is the plain reply's, or is marked."""
    for entry, true in zip(entries, expected, strict=True):
        assert entry["id"] == true["id"] or (entry["id"], entry["logprob"]) == (None, None)
        if entry["logprob"] is not None:
            assert entry["logprob"] == pytest.approx(true["logprob"], abs=oracle.TOLERANCE)
            oracle.assert_close(*([t["logprob"] for t in e["top_logprobs"]] for e in (entry, true)))
    return sum(entry["logprob"] is None for entry in entries)


def test_a_streamed_chat_has_the_plain_replys_entries(tiny):
    extra = {"grammar": spelled(MIXED), "return_token_ids": True}
    chunks = sdk(tiny).chat.completions.create(**ASK_SDK, stream=True, extra_body=extra)
    stream = [chunk.model_dump() for chunk in chunks]
    entries, direct = chat_entries(stream), streamed(tiny.upstream, **extra)
    assert len(chat_entries(direct)) < len(entries)
    assert count_nulls(entries, plain(tiny, **extra)) == 0
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == MIXED.encode()
    ids = [token for chunk in stream for token in chunk["choices"][0].get("token_ids", [])]
    expected = oracle.scores("tiny", stream[0]["prompt_token_ids"] + ids)[-len(ids) :]
    oracle.assert_close([entry["logprob"] for entry in entries], expected)
    assert deltas(streamed(tiny, **extra)) == deltas(direct)


def test_a_streamed_completion_of_split_characters(smol):
    options = {"model": "any", "prompt": "🦔" * 5, "logprobs": 1, "max_tokens": 9, "temperature": 0}
    chunks = sdk(smol).completions.create(**options, stream=True)
    (choice,) = join(chunk.model_dump() for chunk in chunks)
    assert (choice["text"], choice["text_offset"]) == ("🦔" * 3, [0, 0, 0, 1, 1, 1, 2, 2, 2])
    oracle.assert_close(
        choice["token_logprobs"], oracle.scores("smol", oracle.encode("🦔" * 8))[-9:]
    )


def test_ordinary_text_costs_no_scoring_and_keeps_its_chunks(tiny):
    def stable(stream):
        return [{k: k in ("id", "created", "timings") or v for k, v in c.items()} for c in stream]

    fields = {"grammar": spelled("plain words"), "stream_options": {"include_usage": True}}
    fields["top_logprobs"] = 10  # the last bits of llama-server's sums depend on this number
    before, ours = tiny.status()["tokens_requested"], streamed(tiny, **fields)
    assert count_nulls(chat_entries(ours), plain(tiny, **fields)) == 0
    assert tiny.status()["tokens_requested"] == before
    (end,) = ours[-2]["choices"][0].pop("logprobs")["content"]
    assert end["bytes"] == [] and stable(ours) == stable(streamed(tiny.upstream, **fields))


def test_no_alternatives_means_none(tiny):
    entries = chat_entries(streamed(tiny, top_logprobs=0, grammar=spelled("a🦔")))
    assert len(entries) > 2 and all(e["top_logprobs"] == [] and e["logprob"] for e in entries)


@pytest.mark.parametrize("usage", [False, True])
def test_each_sample_has_its_own_entries(tiny, usage):
    fields = {"grammar": spelled(MIXED), "stream_options": {"include_usage": usage}}
    stream, expected = streamed(tiny, n=2, **fields), plain(tiny, **fields)
    assert [count_nulls(chat_entries(stream, n), expected) for n in (0, 1)] == [0, 0]


def test_text_that_was_held_for_a_stop_string_gets_its_entries(tiny):
    fields = {"grammar": spelled("one two 🦔 three"), "stop": ["two x", "🦔x"]}
    entries, expected = chat_entries(streamed(tiny, **fields)), plain(tiny, **fields)
    # Without `verbose`, a stop string cannot be told from the end token.
    assert count_nulls(entries[:-1], expected[:-1]) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": spelled("one two three"), "stop": [" three"]},
        {"grammar": spelled("🦔🦔"), "max_tokens": 1},
        # To these random weights, one end token is about as likely as another.
        {"grammar": spelled("a"), "temperature": 1, "seed": 1},
    ],
)
def test_what_a_chat_stream_never_shows_is_marked(tiny, fields):
    entries = chat_entries(streamed(tiny, **fields))
    assert count_nulls(entries, plain(tiny, **fields)) and entries[-1]["id"] is None


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_joined_entries_equal_the_plain_replys_on_any_text(request, name):
    proxy = request.getfixturevalue(name)
    cases = [plain_and_streamed(proxy, seed, is_chat=seed % 2) for seed in range(6)]
    hidden = sum(count_hidden(expected) for expected, _ in cases)
    nulls = sum(count_nulls(entries, expected) for expected, entries in cases)
    assert hidden > 50 and nulls < hidden / 100


def test_reasoning_keeps_its_deltas_and_markup_is_marked(thinker):
    fields = {"grammar": thinking("why 🦔", "So 🦔 it is")}
    stream, expected = streamed(thinker, **fields), plain(thinker, **fields)
    assert deltas(stream) == deltas(streamed(thinker.upstream, **fields))
    assert {"reasoning_content", "content"} <= {key for delta, _ in deltas(stream) for key in delta}
    entries = chat_entries(stream)
    assert count_nulls(entries, expected) > 0
    scored = bytes(b for entry in entries if entry["logprob"] for b in entry["bytes"])
    assert scored.startswith("why 🦔".encode()) and scored.endswith(b" it is")


def test_tools_and_logprobs_on_a_stream(thinker):
    fields = {"tools": [{"type": "function", "function": TOOL}]} | calling()
    assert "tools + stream" in thinker.upstream.post(CHAT, ASK | fields | {"stream": True}).text
    chunks = sdk(thinker).chat.completions.create(**ASK_SDK, stream=True, extra_body=fields)
    stream = [chunk.model_dump() for chunk in chunks]
    calls = [c["function"] for delta, _ in deltas(stream) for c in delta["tool_calls"] or ()]
    assert calls[0]["name"] == "look"
    assert json.loads("".join(c["arguments"] or "" for c in calls)) == {"at": 7}
    entries = chat_entries(stream)
    assert count_nulls(entries, plain(thinker, **fields)) < len(entries)


def test_without_the_scorer_text_flows_and_gaps_are_marked_on_every_route(tiny):
    fields = {"grammar": spelled("a🦔b")}
    completion = {"prompt": "a", "logprobs": 2} | fields | GREEDY

    def ask(server):
        whole = [server.post(CHAT, ASK | fields), server.post("/v1/completions", completion)]
        parts = [
            streamed(server, **fields),
            events(server.post("/v1/completions", completion | {"stream": True})),
        ]
        marks = [response.headers.get("X-Scoreproxy-Logprobs") for response in whole]
        return marks, [chat_entries([r.json()]) for r in whole] + [*map(chat_entries, parts)]

    with servers.proxy(tiny.upstream, "--model", models.path("other"), wait=None) as proxy:
        marks, replies = ask(proxy)
        for needy in ({"best_of": 2}, {"logprob_token_ids": [5]}):
            assert_error(proxy.post("/v1/completions", completion | needy), 409)
    true_marks, expected = ask(tiny)
    assert (marks, true_marks) == (["incomplete"] * 2, [None] * 2)
    for entries, true in zip(replies, expected, strict=True):
        assert 0 < count_nulls(entries, true) < len(entries)
        assert bytes(byte for entry in entries for byte in entry["bytes"]) == "a🦔b".encode()


def test_a_chat_whose_gguf_is_out_of_reach_is_marked_too(tiny, tmp_path):
    fields = {"grammar": spelled("a🦔b")}
    (link := tmp_path / "gone.gguf").symlink_to(models.path("tiny"))
    with servers.llama_server(link) as upstream:
        link.unlink()
        with servers.proxy(upstream, wait=None) as proxy:  # the server engine fills the gaps
            assert count_nulls(chat_entries(streamed(proxy, **fields)), plain(tiny, **fields)) == 0
        with servers.proxy(upstream, "--engine", "local", wait=None) as proxy:
            entries, response = (
                chat_entries(streamed(proxy, **fields)),
                proxy.post(CHAT, ASK | fields),
            )
    assert count_nulls(entries, plain(tiny, **fields)) > 0
    assert response.headers["X-Scoreproxy-Logprobs"] == "incomplete"
    assert len(chat_entries([response.json()])) == len(entries)


def test_a_stalled_scorer_delays_entries_but_not_text(tiny):
    fields = {"grammar": spelled("🦩 and so on Z"), "stream": True}
    scorer = tiny.status()["scorer_pid"]
    os.kill(scorer, signal.SIGSTOP)
    try:
        lines = tiny.post(CHAT, ASK | fields, stream=True).iter_lines(chunk_size=None)
        stream = []
        while not any("Z" in (delta.get("content") or "") for delta, _ in deltas(stream)):
            stream += [json.loads(line[6:])] if (line := next(lines)) else []
        assert chat_entries(stream) == []
    finally:
        os.kill(scorer, signal.SIGCONT)
    stream += [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert count_nulls(chat_entries(stream), plain(tiny, grammar=fields["grammar"])) == 0


@pytest.mark.parametrize(("name", "cache"), [("tiny", "1 GB"), ("tiny", 0), ("hybrid", "1 GB")])
def test_filling_gaps_decodes_each_token_a_bounded_number_of_times(name, cache):
    body = {"prompt": "a", "logprobs": 1, "grammar": spelled("🦔" * 16), "stream": True} | GREEDY
    with servers.pair(models.path(name), scorer_cache_size=cache) as proxy:
        entries = chat_entries(events(proxy.post("/v1/completions", body)))
        decoded = proxy.status()["tokens_decoded"]
        expected = chat_entries([proxy.complete(**body | {"stream": False})])
    assert count_nulls(entries, expected) == 0 and len(entries) > 32
    # Decoding all again for each of the 16 gaps would make it 8 times.
    assert decoded < 4 * len(entries)


def test_a_hybrid_model_is_never_asked_to_take_a_token_back():
    """Build 9222 aborts on a prompt that equals what a slot holds."""
    with servers.pair(models.path("hybrid"), "--chat-template", "chatml") as proxy:
        *text, end = chat_entries(streamed(proxy, grammar=spelled("a b"), cache_prompt=True))
        (cut,) = plain(proxy, grammar=spelled("🦔"), max_tokens=1, cache_prompt=True)
        assert proxy.upstream.get("/health").ok
    assert all(entry["logprob"] for entry in [*text, cut]) and end["logprob"] is None


def test_under_speculation_no_placeholder_passes_for_a_score(tiny):
    model, fields = models.path("tiny"), {"max_tokens": 24}
    with servers.pair(model, *servers.drafting(model)) as proxy:
        stream = streamed(proxy, **fields)
    assert stream[-1]["timings"]["draft_n_accepted"] > 0
    count_nulls(chat_entries(stream), plain(tiny, **fields))


def test_a_stream_that_breaks_does_not_look_whole_and_comments_pass():
    props = {"model_path": "none", "default_generation_settings": {"n_ctx": 9}}
    chunk = {"choices": [{"finish_reason": None, "index": 0, "delta": {"content": "a"}}]}

    def answer(head, handler):
        body = (
            json.dumps(props) if head.startswith("GET") else f":\n\ndata: {json.dumps(chunk)}\n\n"
        )
        handler.rfile.read(int(head.partition("Content-Length: ")[2].partition("\n")[0] or 0))
        handler.wfile.write(
            f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )

    with wire.fake_upstream(answer) as address:
        with servers.proxy(f"http://127.0.0.1{address}/fake", wait=None) as proxy:
            comment, text, last, _ = proxy.post(CHAT, ASK | {"stream": True}).text.split("\n\n")
    assert (comment, json.loads(text[6:])) == (":", chunk)
    assert json.loads(last[6:])["error"]["code"] == 502


def test_a_hang_up_frees_the_slot_of_a_chat_and_a_busy_server_does_not_hold_up_its_end():
    endless = ASK | FOREVER | {"stream": True}
    with servers.pair(models.path("tiny"), "--context-shift", "-np", 1) as proxy:
        body = ASK | {"grammar": spelled("word " * 40), "stream": True}
        lines = proxy.post(CHAT, body, stream=True).iter_lines(chunk_size=None)
        next(lines)
        with wire.start_post(proxy, CHAT, endless):  # takes the slot as soon as it is free
            *_, last = (line for line in lines if line.startswith(b"data: {"))
        proxy.upstream.wait_until_idle()
    (choice,) = json.loads(last[6:])["choices"]
    assert choice["finish_reason"] == "stop" and choice["logprobs"]["content"][-1]["id"] is None


def test_an_echoed_prompt_does_not_wait_for_text_that_llama_server_holds_back():
    with servers.pair(models.path("tiny"), "--context-shift") as proxy:
        word = proxy.upstream.complete("a", max_tokens=1, **FOREVER)["choices"][0]["text"]
        # All that is generated may begin this stop string, so none of it is released.
        body = FOREVER | {"prompt": "Z", "stop": word * 50_000, "max_tokens": 50_000}
        with wire.start_post(proxy, "/v1/completions", body | E | {"stream": True}) as stream:
            assert b'"text":"Z"' in wire.read_until(stream, b'"text":"Z"')
            assert proxy.upstream.busy_slots() == 1
