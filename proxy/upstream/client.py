"""The connection to llama-server."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, cast

import aiohttp
import orjson
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from proxy.http import bodies
from proxy.http.errors import ApiError, UpstreamError
from proxy.http.pacing import paced
from scorer.addresses import Address
from scorer.errors import LoadError
from scorer.server.api import Api, Refusal
from scorer.server.client import connector
from scorer.server.props import Props, listed_model

log = logging.getLogger(__name__)

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "expect",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# These headers describe the client's own request, so our calls leave them out. With a conversation
# id, llama-server would go on generating after we hang up.
_NOT_FOR_OUR_CALLS = ("content-", "accept", "if-", "range", "x-conversation-id")
# Generation waits for a free slot and then for the model, so it has no timeout.
_GENERATING = ("/completion", "/infill", "/v1/chat/completions")
_FOR_THE_ENGINE = (400, 500, 501)  # any other refusal is the client's to see
MAX_HEADER_LINE = 2**16
_CALLER_HEADER = "X-Scoreproxy-Caller"
_PIECE = 2**18  # bytes; asyncio would copy a large body whole into its send buffer

Payload = bodies.Raw | aiohttp.StreamReader | None


def end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", ())).lower().replace(" ", "").split(",")
    dropped = _HOP_BY_HOP.union(named)
    return CIMultiDict(item for item in headers.items() if item[0].lower() not in dropped)


@dataclass(frozen=True)
class Caller:
    """The client for whom we call llama-server, so that it checks that client's key and origin."""

    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)
    model: str | None = None  # on a router
    query: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def client(cls, headers: MultiMapping[str]) -> "Caller":
        kept = end_to_end(headers).items()
        return cls(CIMultiDict(i for i in kept if not i[0].lower().startswith(_NOT_FOR_OUR_CALLS)))

    @classmethod
    def proxy(cls, key: str | None) -> "Caller":
        return cls(CIMultiDict({"Authorization": f"Bearer {key}"} if key else {}))


current_caller: ContextVar[Caller] = ContextVar("current_caller")


async def _note_reuse(_: object, trace: SimpleNamespace, __: object) -> None:
    if trace.trace_request_ctx:
        trace.trace_request_ctx.is_reused = True


def _in_pieces(body: Payload) -> object:
    async def pieces(view: memoryview) -> AsyncIterator[memoryview]:
        async for start in paced(range(0, len(view), _PIECE)):
            yield view[start : start + _PIECE]

    is_large = isinstance(body, bytes | bytearray) and len(body) > _PIECE
    return pieces(memoryview(cast(bytes, body))) if is_large else body


class Upstream:
    def __init__(self, address: Address, timeout: float, load_timeout: float) -> None:
        self.address = address
        self._id = uuid.uuid4().hex
        self._timeout = timeout
        self._load_timeout = load_timeout
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self.client = aiohttp.ClientSession(
            connector=connector(address),
            trace_configs=[tracing],
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=MAX_HEADER_LINE,
            max_field_size=MAX_HEADER_LINE,
        )

    def sent(self, headers: MultiMapping[str]) -> bool:
        """Whether a request that reached us is a call of our own, so that there is a loop."""
        return any(self._id in value for value in headers.getall(_CALLER_HEADER, ()))

    def url(self, target: str) -> URL:
        """`target` is a path and query, already encoded."""
        path, _, query = target.partition("?")
        base = self.address.url
        return URL.build(
            scheme=base.scheme,
            authority=base.raw_authority,
            path=base.raw_path.rstrip("/") + path,
            query_string=query,
            encoded=True,
        )

    async def send(
        self, method: str, url: URL, headers: CIMultiDict[str], body: Payload
    ) -> aiohttp.ClientResponse:
        """Sends again if a kept connection was closed, as build 9222 does after each stream."""
        if isinstance(body, bytes | bytearray):
            headers["Content-Length"] = str(len(body))
        while True:
            attempt = SimpleNamespace(is_reused=False)
            try:
                return await self.client.request(
                    method,
                    url,
                    headers=headers,
                    data=_in_pieces(body),
                    allow_redirects=False,
                    trace_request_ctx=attempt,
                )
            except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
                if not attempt.is_reused or isinstance(body, aiohttp.StreamReader):
                    raise
                log.info("llama-server closed a kept connection, so a request is sent again")

    @contextmanager
    def failures_as_502(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's own text is left out, since it can hold the URL and so a key.
            cause, hint = "the connection broke", ""
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                cause, hint = "could not connect", self.address.port_hint
            if isinstance(error, aiohttp.ClientSSLError):
                cause = "its TLS certificate or handshake was not accepted"
            raise ApiError(
                502,
                f"scoreproxy got no answer from llama-server at {self.address} ({cause}); "
                f"check that it runs and that --upstream names it{hint}",
            ) from None

    @asynccontextmanager
    async def deadline(self, seconds: float | None, setting: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            message = f"llama-server at {self.address} did not answer within limits.{setting}"
            raise ApiError(504, f"{message}; it may be frozen", retry_after=5) from None

    @asynccontextmanager
    async def call(
        self, path: str, caller: Caller, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET, or with a body a POST. Leaving early closes the socket, which stops generation."""
        headers, query, data = caller.headers.copy(), dict(caller.query), None
        headers.add(_CALLER_HEADER, self._id)
        named = {"model": caller.model} if caller.model else {}
        if body is None:
            query |= named
        else:
            data = bodies.dump(body | named)
            headers["Content-Type"] = "application/json"
        url, method = self.url(path).with_query(query), "POST" if data else "GET"
        # A router loads the model that a call names.
        timeout = self._timeout + (self._load_timeout if caller.model else 0)
        with self.failures_as_502():
            async with (
                self.deadline(None if path in _GENERATING else timeout, "upstream_timeout"),
                await self.send(method, url, headers, data) as response,
            ):
                if response.status != 200:
                    kept = end_to_end(response.headers)
                    raise UpstreamError(response.status, await response.read(), kept)
                yield response

    async def json(self, path: str, caller: Caller, body: dict[str, Any] | None = None) -> Any:
        async with self.call(path, caller, body) as response:
            return self.parse(await response.read())

    async def listing(self, caller: Caller) -> dict[str, Any]:
        return listed_model(await self.json("/v1/models", caller), caller.model)

    def props(self, data: Any) -> Props:
        try:
            return Props.parse(data)
        except LoadError as error:
            raise ApiError(502, str(error)) from None

    def api(self, model: str | None) -> Api:
        """For the server engine. Each call goes with the key of the client that it serves."""

        async def ask(path: str, body: dict[str, Any] | None = None) -> Any:
            try:
                return await self.json(path, replace(current_caller.get(), model=model), body)
            except UpstreamError as error:
                if error.status not in _FOR_THE_ENGINE:
                    raise
                raise Refusal(error.status, error.payload()["error"]["message"]) from None

        return ask

    def parse(self, data: bytes) -> Any:
        try:
            return orjson.loads(data)
        except ValueError:
            raise ApiError(502, f"{self.address} did not answer as llama-server does") from None

    async def events(self, response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
        """The JSON of each server-sent event, and None for each keep-alive comment."""
        buffer = bytearray()  # aiohttp's line reader fails on long lines
        async for chunk in response.content.iter_any():
            buffer += chunk
            if b"\n" not in chunk:
                continue
            *lines, buffer = buffer.split(b"\n")
            for line in lines:
                if line.startswith(b":"):
                    yield None
                elif line.startswith(b"data:") and line != b"data: [DONE]":
                    event = self.parse(bytes(line[5:]))
                    if "error" in event:
                        raise UpstreamError(event["error"].get("code", 500), bytes(line[5:]))
                    yield event
