"""Routes each request to a handler of ours, or else to llama-server."""

import asyncio
import gc
import logging
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict

from proxy.application.stalls import StallWatch
from proxy.http.errors import FAILURES, ApiError, UpstreamError, as_api_error
from proxy.routes import monitoring, openapi, page, score, tokenizer, unanswered
from proxy.routes.chat.route import chat
from proxy.routes.completions.route import completions, completions_without_v1
from proxy.routes.exchange import Exchange
from proxy.routes.labels.items import generative_scoring, sglang_score
from proxy.routes.labels.rerank import rerank
from proxy.routes.labels.systemone import systemone
from proxy.routes.labels.texts import score_labels
from proxy.routes.responses.route import responses
from proxy.routes.state import ProxyState
from proxy.upstream.client import current_caller
from proxy.upstream.passthrough import Relayed
from scorer import system

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[web.StreamResponse]]
_ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/v1/completions"): completions,
    ("POST", "/completions"): completions_without_v1,
    ("POST", "/completion"): unanswered.native,
    ("POST", "/infill"): unanswered.native,
    ("POST", "/v1/messages"): unanswered.messages,
    ("POST", "/v1/responses"): responses,
    ("POST", "/responses"): responses,
    ("POST", "/v1/chat/completions"): chat,
    ("POST", "/chat/completions"): chat,
    ("POST", "/generative_scoring"): generative_scoring,
    ("POST", "/v1/score"): sglang_score,
    ("POST", "/v1/systemone"): systemone,
    ("POST", "/v2/rerank"): rerank,
    **{("POST", path): rerank for path in ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking")},
    ("GET", "/tokenizer_info"): tokenizer.tokenizer_info,
    ("POST", "/tokenize"): tokenizer.tokenize,
    ("POST", "/detokenize"): tokenizer.detokenize,
    ("GET", "/health"): monitoring.health,
    ("GET", "/v1/health"): monitoring.health,
    ("POST", "/scoreproxy/score"): score.score,
    ("POST", "/scoreproxy/labels"): score_labels,
    ("GET", "/scoreproxy/openapi.json"): openapi.openapi,
    ("GET", "/scoreproxy/status"): monitoring.status,
    ("GET", "/scoreproxy/metrics"): monitoring.metrics,
    ("GET", "/scoreproxy/"): page.page,
    ("GET", "/scoreproxy"): page.to_page,
}
# Without an upstream, these are ours too.
_ROUTES_ALONE: dict[tuple[str, str], Handler] = {
    ("GET", "/v1/models"): monitoring.models,
    ("GET", "/models"): monitoring.models,
}
_ENGINE_ROUTE = re.compile(r"(?:/v1)?/engines/(.+)/completions")
_HEADERS = web.RequestKey("reply_headers", CIMultiDict)
_CLIENT_LEFT = 499
_LARGE = 2**20  # bytes of a request and its reply, after which memory is returned to the system


class Application:
    def __init__(self, state: ProxyState) -> None:
        self.in_flight: set[asyncio.Task[object]] = set()
        self.stalls = StallWatch(state.settings.limits.client_timeout)
        self._state = state
        self._freeing: asyncio.TimerHandle | None = None
        self._free_memory()
        gc.freeze()  # the objects made at start-up would only slow each collection
        self.app = web.Application()
        self.app.router.add_route("*", r"/{path:[\s\S]*}", self._handle)
        self.app.on_response_prepare.append(self._finish_headers)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(request, self._state)
        current_caller.set(exchange.caller)
        request[_HEADERS] = exchange.reply_headers
        self.stalls.follow(request)
        route, handler = _find_route(exchange)
        task, started, status = asyncio.current_task(), time.monotonic(), _CLIENT_LEFT
        assert task
        # The task goes on after this handler, to write the reply.
        self.in_flight.add(task)
        task.add_done_callback(partial(self._note_end, request.content, request.writer))
        try:
            response = await _answer(handler, exchange)
            status = response.status
            return response
        finally:
            exchange.held.close()
            self._record(exchange, route, status, time.monotonic() - started)

    def _note_end(
        self, body: StreamReader, writer: AbstractStreamWriter, task: asyncio.Task[object]
    ) -> None:
        self.in_flight.discard(task)
        if body.total_bytes + writer.output_size > _LARGE and not self._freeing:
            self._freeing = asyncio.get_running_loop().call_later(1, self._free_memory)

    def _free_memory(self) -> None:
        self._freeing = None
        gc.collect()  # a failed or cancelled task is a reference cycle, which holds its request
        system.return_freed_memory(_LARGE)

    def _record(self, exchange: Exchange, route: str, status: int, seconds: float) -> None:
        metrics, binding = self._state.metrics, exchange.binding
        metrics.requests.labels(route, status).inc()
        metrics.latency.labels(route).observe(seconds)
        tokens, cached = (binding.tokens_scored, binding.tokens_cached) if binding else (0, 0)
        if tokens or (exchange.has_failed and exchange.request.method == "POST"):
            line = "route=%s status=%d tokens=%d cached=%d seconds=%.3f"
            log.info(line, route, status, tokens, cached, seconds)

    @staticmethod
    async def _finish_headers(request: web.Request, response: web.StreamResponse) -> None:
        if isinstance(response, Relayed):
            response.drop_added_headers()
        else:
            response.headers.update(request.get(_HEADERS, ()))


def _find_route(exchange: Exchange) -> tuple[str, Handler]:
    """The route's name for logs and metrics, which is never a client's text, and its handler."""
    if (upstream := exchange.state.upstream) and upstream.sent(exchange.request.headers):
        return "loop", _loop
    method = "GET" if exchange.request.method == "HEAD" else exchange.request.method
    if engine := _ENGINE_ROUTE.fullmatch(exchange.path):
        exchange.redirect("/v1/completions", model=engine[1])
    routes = _ROUTES if exchange.state.upstream else _ROUTES | _ROUTES_ALONE
    if handler := routes.get((method, exchange.path)):
        return exchange.path, handler
    if exchange.path.startswith("/scoreproxy/") and method != "OPTIONS":
        return "unknown", _unknown
    return "passthrough", Exchange.relay


async def _loop(exchange: Exchange) -> web.StreamResponse:
    address = exchange.upstream.address
    raise ApiError(508, f"the upstream {address} leads back to scoreproxy; name llama-server there")


async def _unknown(exchange: Exchange) -> web.StreamResponse:
    await exchange.admit()
    own = ", ".join(" ".join(route) for route in _ROUTES if route[1].startswith("/scoreproxy/"))
    known = any(path == exchange.path for _, path in _ROUTES)
    raise ApiError(405 if known else 404, f"no such route; scoreproxy's own are {own}")


async def _answer(handler: Handler, exchange: Exchange) -> web.StreamResponse:
    try:
        return await handler(exchange)
    except FAILURES as failure:
        exchange.has_failed = True
        # Storing the error in a variable would make a reference cycle that keeps the body alive.
        return _refusal(as_api_error(failure, exchange.state.upstream is not None))
    except ConnectionError:
        return web.Response(status=_CLIENT_LEFT)
    except Exception:
        log.exception("a request failed unexpectedly")
        if exchange.request.writer.output_size and exchange.request.transport:
            exchange.request.transport.close()  # a reply has begun, and must not look whole
        return ApiError(500, "scoreproxy failed unexpectedly; its log has the details").response()


def _refusal(error: ApiError) -> web.Response:
    if error.status == 500 and not isinstance(error, UpstreamError):
        log.error("%s", error)
    return error.response()
