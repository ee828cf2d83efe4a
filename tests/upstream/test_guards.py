"""Nothing that llama-server would refuse gets through the routes that we answer."""

import asyncio
import http.client

import pytest
import requests

from proxy.application.startup import start_up
from proxy.config.settings import Settings
from proxy.routes.state import ProxyState
from scorer.addresses import parse_address
from support import models, servers, wire
from support.replies import E, assert_error

KEY = "sesame-4711"
BEARER = {"Authorization": f"Bearer {KEY}"}
FOREIGN = [{"Origin": "http://else.test"}, {"Host": "else.test"}, {"Sec-Fetch-Site": "cross-site"}]
SCORING = E | {"prompt": "private words", "max_tokens": 0}
OWN_ROUTES = [
    ("POST", "/v1/completions", SCORING),
    ("POST", "/v1/engines/x/completions", SCORING),
    ("POST", "/tokenize", {"prompt": "a"}),
    ("POST", "/detokenize", {"tokens": [5]}),
    ("GET", "/tokenizer_info", None),
    ("POST", "/scoreproxy/score", {"items": []}),
    ("POST", "/scoreproxy/models/x/scoreproxy/score", {"items": []}),
    ("GET", "/scoreproxy/status", None),
    ("GET", "/scoreproxy/metrics", None),
    ("GET", "/scoreproxy/", None),
]
WITH_UPSTREAM = [
    (
        "POST",
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "a"}], "prompt_logprobs": 0, "max_tokens": 0},
    ),
    ("POST", "/v1/completions", {"prompt": [5], "max_tokens": 1}),
    ("GET", "/props", None),
]


def statuses(proxy, routes, headers):
    return {
        requests.request(m, proxy.url + p, json=b, headers=headers).status_code
        for m, p, b in routes
    }


def assert_needs_key(proxy, routes):
    assert statuses(proxy, routes, BEARER) == statuses(proxy, routes, {"X-Api-Key": KEY}) == {200}
    assert (
        statuses(proxy, routes, {})
        == statuses(proxy, routes, {"Authorization": "Bearer né"})
        == {401}
    )
    assert proxy.get("/health").ok


@pytest.fixture(scope="module")
def locked():
    with servers.llama_server(models.path("tiny"), "--api-key", KEY) as upstream:
        yield upstream


def test_the_proxys_own_key_is_never_lent(locked, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\n")
    with servers.proxy(locked, upstream_api_key_file=tmp_path / "key", log_level="debug") as proxy:
        assert_needs_key(proxy, OWN_ROUTES + WITH_UPSTREAM)
        assert proxy.post("/v1/completions", SCORING).content == locked.get("/props").content
        with wire.connect(proxy, f"GET / HTTP/1.1\nAuthorization: Bearer {KEY}\0") as malformed:
            assert b" 400 " in wire.read_until(malformed)
        assert "tokens=2 cached=0" in proxy.log
        assert KEY not in proxy.log and "private" not in proxy.log


def test_without_a_key_of_its_own_it_serves_clients_that_have_one(locked):
    with servers.proxy(locked, wait=None) as proxy:
        assert_error(proxy.get("/health"), 503, "SCOREPROXY_UPSTREAM_API_KEY")
        assert_needs_key(proxy, OWN_ROUTES)


def test_an_admission_does_not_outlive_its_llama_server():
    with servers.pair(models.path("tiny")) as proxy:
        assert proxy.tokenize("a")
        proxy.upstream.stop()
        assert_error(proxy.post("/tokenize", {"prompt": "a"}), 502)


def test_status_stays_shut_while_a_locked_server_is_down():
    with servers.pair(models.path("tiny"), "--api-key", KEY, upstream_api_key=KEY) as proxy:
        proxy.upstream.stop()
        assert_error(proxy.get("/scoreproxy/status"), 502)


def test_without_an_upstream_it_has_its_own_key():
    with servers.scorer_alone(models.path("tiny"), api_key=KEY) as proxy:
        assert_needs_key(proxy, OWN_ROUTES)


def assert_acts_as_upstream(proxy, headers):
    direct = proxy.upstream.post("/tokenize", {"content": "a"}, headers=headers)
    for method, path, body in OWN_ROUTES[:-1]:
        ours = requests.request(method, proxy.url + path, json=body, headers=headers)
        assert ours.status_code == direct.status_code
        name = "Access-Control-Allow-Origin"
        assert ours.headers.get(name) == direct.headers.get(name)
    return direct.status_code


def test_cors_is_llama_servers(tiny):
    origin = {"Origin": "http://app.test"}
    assert assert_acts_as_upstream(tiny, origin) == 200
    for fields in ({"prompt": ""}, {"stream": True}):
        response = tiny.post("/v1/completions", SCORING | fields, headers=origin)
        assert response.headers["Access-Control-Allow-Origin"] == "http://app.test"


def test_the_origin_and_host_guard_is_llama_servers():
    guard = {"LLAMA_ARG_CORS_ORIGINS": "http://app.test"}
    with servers.llama_server(models.path("tiny"), env=guard) as upstream:
        # Older builds have no such guard, and then the proxy must have none either.
        status = 200 if upstream.get("/props", headers=FOREIGN[0]).ok else 403
        with servers.proxy(upstream) as proxy:
            assert assert_acts_as_upstream(proxy, {"Origin": "http://app.test"}) == 200
            assert [assert_acts_as_upstream(proxy, headers) for headers in FOREIGN] == [status] * 3


def test_such_a_guard_sees_each_clients_own_headers_whatever_the_build(tiny):
    def refuses(head):
        return any(f"{n}: {value}".encode() in head for h in FOREIGN for n, value in h.items())

    with servers.tunnel(tiny.upstream, refuses) as url, servers.proxy(url) as proxy:
        for headers in FOREIGN:
            assert statuses(proxy, OWN_ROUTES, {}) == {200}
            assert statuses(proxy, OWN_ROUTES + WITH_UPSTREAM, headers) == {403}


@pytest.mark.parametrize("locked_down", [False, True])
def test_listening_beyond_loopback_without_a_key_warns(tiny, locked, locked_down, caplog):
    async def start():
        upstream = locked if locked_down else tiny.upstream
        state = ProxyState(Settings(upstream=upstream.url, upstream_api_key=KEY))
        await start_up(state, parse_address("0.0.0.0:8081"), is_launched=False)  # binds nothing
        await state.close()

    asyncio.run(start())
    assert ("beyond loopback" in caplog.text) != locked_down


@pytest.mark.parametrize(
    ("flags", "settings", "is_open"),
    [
        ((), {}, False),
        (("--api-key", "k"), {}, True),
        ((), {"allow_unauthenticated_tools": 1}, True),
    ],
)
def test_tools_stay_closed_to_the_network(tmp_path, flags, settings, is_open):
    # The proxy stays on loopback, and is only made to believe that it listens more widely.
    code = (
        "from scorer.addresses import Address\n"
        "is_local = Address.is_local.fget\n"
        "Address.is_local = property(lambda self: is_local(self) and self.url.port == {})"
    )
    with servers.llama_server(models.path("tiny"), "--tools", "read_file", *flags) as server:
        env = servers.preloaded(tmp_path, code.format(server.port))
        with servers.proxy(server, "--engine", "server", env=env, wait=None, **settings) as proxy:
            proxy.headers = server.headers = {"Authorization": "Bearer k"}
            assert "read_file" in server.get("/tools").text and proxy.get("/props").ok
            assert ("read_file" in proxy.get("/tools").text) == is_open
            for path in () if is_open else ("/%74ools", "/%u0074ools", "/tools?a", "/cors-proxy"):
                connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
                connection.request("GET", path)
                assert b"allow_unauthenticated_tools" in connection.getresponse().read(), path
