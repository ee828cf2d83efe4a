"""Large bodies: which are parsed, and how much memory all of them hold."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from support import models, servers, wire
from support.replies import E, assert_error
from support.servers import wait_until

HELLO = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "temperature": 0}
SCORING = E | {"prompt": "a b", "max_tokens": 0}


@pytest.fixture(scope="module")
def proxy():
    with servers.pair(models.path("tiny"), limits_body_memory="10 MB") as server:
        yield server


def padded(fields, size):
    """The padding comes first, and quotes field names as a user's text might."""
    text = '"logprobs": true, "echo": true, '
    return json.dumps({"user": text * (size // len(json.dumps(text)))} | fields).encode()


def test_a_large_body_that_passes_through_is_not_parsed(proxy):
    children = psutil.Process(proxy.process.pid).children
    unset = {"logprobs": None, "prompt_logprobs": None, "echo": False}
    completion = {"prompt": "a", "max_tokens": 1, "temperature": 0}
    for path, fields, part in [
        ("/v1/chat/completions", HELLO | {"logprobs": False}, "choices"),
        ("/v1/completions", completion | unset, "choices"),
        ("/completion", completion, "content"),
        ("/tokenize", {"content": "a b"}, "tokens"),
    ]:
        reply = proxy.post(path, data=padded(fields, 5_000_000)).json()
        assert reply[part] == proxy.upstream.ask(path, **fields)[part]
    assert len(children()) == 2
    assert proxy.post("/v1/completions", data=padded(SCORING, 5_000_000)).ok
    assert len(children()) > 2


def test_a_request_for_scores_is_found_wherever_it_stands_and_however_it_is_spelt(proxy):
    key, tail = b'"prompt_logprobs"', b':0,"prompt":"a b","max_tokens":0}'
    bodies = [b"{" + b" " * (2**18 - shift) + key + tail for shift in range(len(key) + 3)]
    bodies.append(b"{" + b" " * 2**18 + key.replace(b"_", b"\\u005F") + tail)
    bodies.append(b"{" + key + b" " * 2**18 + tail)
    for body in bodies:
        assert proxy.post("/v1/completions", data=body).json()["choices"][0]["prompt_logprobs"]
    assert_error(proxy.post("/completion", data=padded(SCORING, 2**19)), 400, "echo")
    chat = proxy.post("/v1/chat/completions", data=padded(HELLO | {"return_token_ids": 1}, 2**19))
    assert chat.json()["prompt_token_ids"]


def test_bodies_beyond_the_memory_limit_wait_their_turn_and_small_ones_do_not(proxy):
    body = padded(SCORING, 2_000_000)
    head = f"POST /v1/completions HTTP/1.1\nHost: localhost\nContent-Length: {len(body)}"
    oversized, undeclared = padded(SCORING, 3_000_000), iter([body[:1000], body[1000:]])
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        slow = stack.enter_context(wire.connect(proxy, head, body[:1000]))
        wait_until(lambda: proxy.metric("body_memory_bytes") == 4 * len(body))
        waiting = [
            pool.submit(proxy.post, "/v1/completions", data=data)
            for data in (body, oversized, undeclared)
        ]
        leaving = stack.enter_context(wire.connect(proxy, head))
        wait_until(lambda: proxy.metric("bodies_waiting") == 4)
        leaving.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: proxy.metric("bodies_waiting") == 3)
        expected = proxy.ask("/v1/completions", **SCORING)["choices"]
        assert not any(reply.done() for reply in waiting)
        slow.close()
        assert [reply.result().json()["choices"] for reply in waiting] == [expected] * 3
    assert proxy.metric("body_memory_bytes") == proxy.metric("bodies_waiting") == 0
