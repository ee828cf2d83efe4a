"""Pass-through to a real llama-server."""

import re
import tempfile

import pytest
import requests

from support import models, servers, wire
from support.replies import FOREVER, E, assert_error
from support.servers import wait_until
from support.texts import random_ids

GREEDY = {"max_tokens": 3, "temperature": 0, "cache_prompt": False, "id_slot": 0}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]} | GREEDY
ENDLESS = {
    "prompt": "a",
    "max_tokens": 100_000,
} | FOREVER
_CHANGING = re.compile(rb'chatcmpl-\w+|"created":\d+|"timings":{.*?}')


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("GET", "/health", {}),
        ("GET", "/props", {}),
        ("GET", "/v1/models?x=%2F+y", {}),
        ("GET", "/", {"headers": {"Accept-Encoding": "gzip"}}),
        ("GET", "/", {"headers": {"Accept-Encoding": "identity"}}),
        ("HEAD", "/props", {}),
        ("GET", "/metrics", {}),
        ("DELETE", "/no/such%0Aroute", {}),
        ("GET", "/v1/completions", {}),
        ("OPTIONS", "/scoreproxy/score", {"headers": {"Origin": "http://localhost:1"}}),
        ("POST", "/tokenize", {"json": {"content": "naïve 🦩", "with_pieces": True}}),
        ("POST", "/v1/completions", {"json": {"prompt": "a"} | GREEDY}),
        (
            "POST",
            "/v1/completions",
            {"json": {"prompt": [5], "stream": True, "echo": False} | GREEDY},
        ),
        ("POST", "/v1/completions", {"json": {"prompt": []}}),
        ("POST", "/v1/completions", {"data": b'{"echo": true, '}),
        ("POST", "/v1/completions", {"data": b"\x1f\x8b", "headers": {"Content-Encoding": "gzip"}}),
        ("POST", "/v1/chat/completions", {"json": CHAT}),
        ("POST", "/v1/chat/completions", {"json": CHAT | {"stream": True, "logprobs": False}}),
        ("POST", "/v1/responses", {"json": {"input": "Hi", "previous_response_id": "r"}}),
        ("POST", "/completions", {"json": {"prompt": "a", "logprobs": 2, "model": "m"} | GREEDY}),
        ("POST", "/infill", {"json": {"input_prefix": "a", "input_suffix": "b"}}),
        (
            "POST",
            "/completion",
            {"json": {"prompt": "a", "stream": True, "logprobs": 10000} | GREEDY},
        ),
    ],
)
def test_the_same_request_gives_the_same_bytes(tiny, method, path, options):
    def ask(server):
        response = requests.request(method, server.url + path, stream=True, **options)
        body, changed = _CHANGING.subn(b"", response.raw.read())
        ignored = ("connection", "keep-alive", "content-length" if changed else "")
        headers = {k: v for k, v in response.headers.items() if k.lower() not in ignored}
        return response.status_code, headers, body

    assert ask(tiny) == ask(tiny.upstream)


def test_an_upload_of_almost_100_mib(tiny):
    padded = b'{"content": "a"' + b" " * (100 * 2**20 - 20) + b"}"
    assert tiny.post("/tokenize", data=padded).json() == {"tokens": [81]}


@pytest.fixture(scope="module")
def endless():
    """Its generation ends only when the client leaves."""
    with servers.pair(models.path("tiny"), "--context-shift") as proxy:
        yield proxy


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{}, E], ids=["relayed", "merged"])
def test_a_hang_up_frees_the_slot(endless, fields, stream):
    with wire.start_post(endless, "/v1/completions", ENDLESS | fields | {"stream": stream}):
        wait_until(lambda: endless.upstream.busy_slots() == 1)
    endless.upstream.wait_until_idle()


def test_scoring_for_a_client_that_left_is_dropped_and_a_short_request_overtakes(tiny):
    prompts, before = [random_ids(f"gone{n}", 200) for n in range(1000)], tiny.status()
    with wire.start_post(tiny, "/v1/completions", E | {"prompt": prompts, "max_tokens": 0}):
        wait_until(lambda: tiny.status()["tokens_decoded"] > before["tokens_decoded"])
        assert len(tiny.scores(random_ids("short", 10))) == 9
        assert tiny.status()["queue_depth"] == 1
    wait_until(lambda: tiny.status()["queue_depth"] == 0)
    tiny.scores(random_ids("after", 5))
    settled = tiny.status()["tokens_decoded"]
    tiny.scores(random_ids("later", 500))
    assert tiny.status()["tokens_decoded"] - settled == 499
    assert settled - before["tokens_decoded"] < 100_000


def test_a_prefix_and_unix_sockets():
    model = models.path("tiny")
    with servers.llama_server(model, "--api-prefix", "/llm", health="/llm/health") as upstream:
        with servers.proxy(f"{upstream.url}/llm/") as proxy:
            assert proxy.scores("a b") and proxy.get("/props").ok
    # Short, since the path of a socket is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = f"{folder}/llama.sock"
        with servers.llama_server(model, "--host", path, health=None), servers.proxy(path) as proxy:
            assert proxy.echo("a b", max_tokens=2)["tokens"][:2] == ["a", " b"]


def test_before_llama_server_starts_and_after_it_stops():
    port = servers.free_port()
    with servers.proxy(f":{port}", wait=None) as proxy:
        assert_error(proxy.get("/v1/models"), 502, str(port), "--upstream")
        assert_error(proxy.get("/health"), 502)
        assert proxy.status()["model_path"] is None
        with servers.llama_server(models.path("tiny"), port=port):
            assert proxy.scores("a b")
            proxy.wait_for("/health")
        assert_error(proxy.post("/v1/completions", E | {"prompt": "a b", "max_tokens": 0}), 502)
        assert_error(proxy.get("/health"), 502)
