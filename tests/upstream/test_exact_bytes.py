"""Pass-through to a fake upstream, for exact bytes and for faults."""

import asyncio
import gzip
import hashlib
import threading
import time

import aiohttp
import pytest
import requests
from aiohttp import web

from support import servers, wire
from support.replies import in_parallel

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def fake():
    """A proxy whose upstream answers with `fake.answer`."""
    with wire.fake_upstream(lambda *request: proxy.answer(*request)) as address:
        with servers.proxy(address, wait=None) as proxy:
            yield proxy


def test_only_hop_by_hop_headers_change(fake):
    heads, body = [], gzip.compress(b"hello")
    kept = "Set-Cookie: a=1\nSet-Cookie: b=2\nLocation: /x\n"
    kept += f"Content-Encoding: gzip\nContent-Length: {len(body)}\n"

    def answer(head, handler):
        heads.append(head)
        reply = (
            f"HTTP/1.1 302 Over There\n{kept}Connection: X-Hop\nX-Hop: 1\nKeep-Alive: timeout=5\n\n"
        )
        handler.wfile.write(reply.replace("\n", "\r\n").encode() + body)

    fake.answer = answer
    sent = "PURGE //a/../b%2Fc?q=%20+%zz HTTP/1.1\nHost: example.test\nX-Twice: 1\nX-Twice: 2"
    for _ in range(2):  # the second shows that no cookie was kept
        with wire.connect(
            fake, sent + "\nConnection: close, X-Mine\nX-Mine: 1\nTE: trailers"
        ) as client:
            reply = wire.read_until(client)
        expected = f"HTTP/1.1 302 Over There\n{kept}Connection: close\n\n".replace("\n", "\r\n")
        assert reply == expected.encode() + body
    assert [head.replace("Content-Length: 0\n", "") for head in heads] == [sent + "\n"] * 2


def test_events_are_relayed_as_they_arrive(fake):
    seen = threading.Event()

    def answer(head, handler):
        handler.wfile.write(CHUNKED + b"9\r\ndata: 1\n\n\r\n")
        assert seen.wait(20)
        handler.wfile.write(b"9\r\ndata: 2\n\n\r\n0\r\n\r\n")

    fake.answer = answer
    with wire.connect(fake, "GET /events HTTP/1.1\nHost: x") as client:
        assert b"data: 2" not in wire.read_until(client, b"data: 1")
        seen.set()
        assert b"data: 2" in wire.read_until(client, b"0\r\n\r\n")


def test_a_reply_that_is_cut_short_does_not_look_whole(fake):
    fake.answer = lambda head, handler: handler.wfile.write(CHUNKED + b"2\r\nhi\r\n") and "close"
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        fake.get("/cut")


def test_a_large_compressed_upload_arrives_as_it_was_sent(fake):
    data = gzip.compress(bytes(range(256)) * 100_000, 0)

    def answer(head, handler):
        digest = hashlib.md5(handler.rfile.read(len(data))).digest()
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 16\r\n\r\n" + digest)

    fake.answer = answer
    response = fake.post("/upload", data=data, headers={"Content-Encoding": "gzip"})
    assert response.content == hashlib.md5(data).digest()


def test_no_pool_limit_holds_requests_back(fake):
    all_arrived = threading.Barrier(150, timeout=30)
    fake.answer = lambda head, handler: (all_arrived.wait(), handler.wfile.write(OK))
    assert set(in_parallel(lambda _: fake.get("/slow").text, range(150), 150)) == {"ok"}


def test_an_idle_connection_is_dropped_before_llama_server_would_close_it(fake):
    handlers = []
    fake.answer = lambda head, handler: (handlers.append(handler), handler.wfile.write(OK))
    fake.get("/first")
    time.sleep(3)
    fake.get("/second")
    assert handlers[0] is not handlers[1]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings"])
def test_a_request_is_sent_again_only_if_a_kept_connection_was_closed_on_it(path):
    handlers, bodies = [], []

    def answer(head, handler):
        is_kept = handler in handlers
        handlers.append(handler)
        bodies.append(handler.rfile.read(1))
        return "close" if is_kept or bodies[-1] == b"1" else handler.wfile.write(OK)

    with wire.fake_upstream(answer) as address, servers.proxy(address, wait=None) as proxy:
        time.sleep(2.1)  # the connection of the check at start-up expires
        assert [proxy.post(path, n).status_code for n in (1, 2, 3)] == [502, 200, 200]
    assert bodies == [b"1", b"2", b"3", b"3"]


def test_a_refused_websocket_keeps_its_body(fake):
    fake.answer = lambda head, handler: handler.wfile.write(
        b"HTTP/1.1 401 No\r\nContent-Length: 3\r\n\r\nkey"
    )
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    response = fake.get("/v1/realtime", headers=headers | {"Sec-WebSocket-Key": "A" * 22 + "=="})
    assert (response.status_code, response.text) == (401, "key")


def test_websockets():
    async def mirror(request):
        socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
        await socket.prepare(request)
        await socket.send_str(f"{request.query['model']} {request.headers['Authorization']}")
        await socket.send_bytes(await socket.receive_bytes())
        await socket.close(code=4001, message=b"done")
        return socket

    async def talk(proxy, port):
        app = web.Application()
        app.router.add_get("/v1/realtime", mirror)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        options = {
            "protocols": ["other", "realtime"],
            "headers": {"Authorization": "k"},
            "max_msg_size": 0,
        }
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{proxy.url}/v1/realtime?model=m", **options) as socket,
        ):
            assert (socket.protocol, await socket.receive_str()) == ("realtime", "m k")
            await socket.send_bytes(bytes(8 * 2**20))
            assert await socket.receive_bytes() == bytes(8 * 2**20)
            closing = await socket.receive()
            assert (closing.data, closing.extra) == (4001, "done")
        await runner.cleanup()

    port = servers.free_port()
    with servers.proxy(f":{port}", wait=None) as proxy:
        asyncio.run(talk(proxy, port))
