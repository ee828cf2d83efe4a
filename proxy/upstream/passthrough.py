"""Relays a request and its reply unchanged, apart from hop-by-hop headers."""

import asyncio
import contextlib
from collections.abc import Container

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict

from proxy.http.bodies import Raw
from proxy.upstream.client import Upstream, end_to_end

_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
# Codes that report how a connection ended, and that no peer may send.
_UNSENDABLE_CLOSE_CODES = (None, 0, 1005, 1006)
_RESENDABLE = 2**16  # bytes; a longer body is streamed, and so cannot be sent again


class Relayed(web.StreamResponse):
    """A reply with llama-server's headers and no others."""

    def __init__(self, origin: aiohttp.ClientResponse) -> None:
        headers = end_to_end(origin.headers)
        super().__init__(status=origin.status, reason=origin.reason, headers=headers)
        self._absent = [name for name in ("Date", "Server", "Content-Type") if name not in headers]

    def drop_added_headers(self) -> None:
        for name in self._absent:
            self.headers.popall(name, None)


class Declined(Exception):
    """llama-server answered with a status in `unless`, and the client has been sent nothing."""


async def relay(
    upstream: Upstream, request: web.Request, target: str, body: Raw | None, unless: Container[int]
) -> web.StreamResponse:
    """`body` is sent in place of the request's own, if that has been read already."""
    headers = end_to_end(request.headers)
    if body is None and 0 < (request.content_length or 0) <= _RESENDABLE:
        body = await request.read()
    if "Upgrade" in request.headers and web.WebSocketResponse().can_prepare(request).ok:
        with upstream.failures_as_502(), contextlib.suppress(aiohttp.WSServerHandshakeError):
            return await _relay_websocket(upstream, request, target, headers)
        # The client library hides the body of a refusal, so ask again to relay it whole.
        headers.update(Connection="Upgrade", Upgrade="websocket")
    with upstream.failures_as_502():
        data = request.content if body is None and request.body_exists else body
        origin = await upstream.send(request.method, upstream.url(target), headers, data)
    # Leaving before the reply's end closes the socket, which is how llama-server learns to stop.
    async with origin:
        if origin.status in unless:
            raise Declined
        response = Relayed(origin)
        try:
            await response.prepare(request)
            async for chunk in origin.content.iter_any():
                await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            # A reply that was cut short must not end as if it were whole.
            if request.transport:
                request.transport.close()
    return response


async def _relay_websocket(
    upstream: Upstream, request: web.Request, target: str, headers: CIMultiDict[str]
) -> web.WebSocketResponse:
    offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    async with upstream.client.ws_connect(
        upstream.url(target),
        headers={k: v for k, v in headers.items() if not k.lower().startswith("sec-websocket-")},
        protocols=offered,
        autoping=False,
        max_msg_size=0,
    ) as server:
        client = web.WebSocketResponse(
            protocols=[server.protocol] if server.protocol else (),
            autoping=False,
            compress=False,
            max_msg_size=0,
        )
        await client.prepare(request)
        await asyncio.gather(_pump(client, server), _pump(server, client))
    return client


async def _pump(source: _WebSocket, sink: _WebSocket) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            message = await source.receive()
            match message.type:
                case WSMsgType.TEXT:
                    await sink.send_str(message.data)
                case WSMsgType.BINARY:
                    await sink.send_bytes(message.data)
                case WSMsgType.PING:
                    await sink.ping(message.data)
                case WSMsgType.PONG:
                    await sink.pong(message.data)
                case WSMsgType.CLOSE if message.data not in _UNSENDABLE_CLOSE_CODES:
                    await sink.close(code=message.data, message=(message.extra or "").encode())
                    return
                case _:
                    break
    await sink.close(code=aiohttp.WSCloseCode.GOING_AWAY)
