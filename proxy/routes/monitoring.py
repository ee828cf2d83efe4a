"""Health, status, models and metrics. None of them wakes llama-server or loads a router's model."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from proxy.http.bodies import Json
from proxy.http.errors import ApiError, UpstreamError, json_response
from proxy.http.schemas import ModelRequest
from proxy.metrics import value
from proxy.models.served import ServedModel
from proxy.routes.exchange import Exchange
from scorer.errors import Unscorable

_READINESS_WAIT = 0.5
_OUTAGES = {502: "down", 503: "loading", 504: "frozen"}


async def health(exchange: Exchange) -> web.StreamResponse:
    state = exchange.state
    if state.upstream:
        async with _promptly(exchange):
            await state.upstream.json(exchange.path, exchange.caller)
    caller = state.own_caller if state.own_caller.headers else exchange.caller
    preparing = state.catalog.prepare(caller)
    await asyncio.wait([preparing], timeout=_READINESS_WAIT)
    if not preparing.done():
        raise ApiError(503, "the scorer is loading", retry_after=1)
    problem = preparing.exception()
    # An embedding model, say, can never be scored. That is no outage: its routes all work.
    if problem and not isinstance(problem, Unscorable):
        raise ApiError(503, await _explain(exchange, problem), retry_after=5)
    async with _promptly(exchange):
        return await exchange.relay() if state.upstream else json_response({"status": "ok"})


def _promptly(exchange: Exchange) -> AbstractAsyncContextManager[None]:
    upstream, seconds = exchange.state.upstream, exchange.state.settings.limits.health_timeout
    return upstream.deadline(seconds, "health_timeout") if upstream else nullcontext()


async def _explain(exchange: Exchange, problem: BaseException) -> str:
    if isinstance(problem, UpstreamError) and problem.status == 401:
        return "llama-server refuses the scorer's checks; set SCOREPROXY_UPSTREAM_API_KEY"
    try:
        async with _promptly(exchange):
            await exchange.admit()
    except ApiError:  # health is public, and the reason may name files
        return "the scorer cannot serve; the reason is in scoreproxy's log"
    return f"the scorer cannot serve: {problem}"


async def admit_observer(exchange: Exchange) -> str | None:
    """Returns llama-server's state. While it is down we still answer, unless it needs a key."""
    try:
        async with _promptly(exchange):
            await exchange.admit()
    except ApiError as error:
        if error.status not in _OUTAGES or exchange.state.guard.known_to_refuse:
            raise
        return _OUTAGES[error.status]
    return "up" if exchange.state.upstream else None


async def status(exchange: Exchange) -> web.Response:
    upstream = await admit_observer(exchange)
    known, metrics = exchange.state.catalog.served, exchange.state.metrics
    name = exchange.pinned_model or exchange.request.query.get("model")
    latest = next(reversed(known.values()), None)
    served = known.get(name, known.get(None)) if name else latest
    counters = ("tokens_requested", "tokens_cached", "tokens_decoded", "cache_bytes", "queue_depth")
    return json_response(
        _describe(served)
        | {counter: value(getattr(metrics, counter)) for counter in counters}
        | {"scorer_restarts": value(metrics.restarts), "upstream": upstream}
        | {"scorer_memory_bytes": value(metrics.scorer_memory)}
    )


def _describe(served: ServedModel | None) -> Json:
    model = served.model if served else None
    shown = model.describe() if model else None
    info = shown.info if shown else None
    vocabulary = served.known_vocabulary if served else None
    pids, fim = served.local.scorers.pids if served and served.local else [], None
    if served and vocabulary:
        tokens = served.infill.tokens(vocabulary)._asdict()
        fim = {"tokens": tokens, "order": served.infill.known_order(vocabulary)}
    return {
        "model": served.props.name if served else None,
        "engine": shown.engine if shown else None,
        "model_path": shown.path if shown else None,
        "scorer_pid": next(iter(pids), None),
        "repeatable": shown.repeatable if shown else None,
        "max_model_len": model.framing(vocabulary).max_length if model and vocabulary else None,
        "settings": model.effective_settings(vocabulary) if model and vocabulary else None,
        "settings_source": served.settings_source if served else None,
        "gpu_layers": info.gpu_layers if info else None,
        "devices": info.devices if info else None,
        "fim": fim,
    }


async def models(exchange: Exchange) -> web.Response:
    """For the scorer alone. With an upstream, the list is llama-server's."""
    binding = await exchange.bind(ModelRequest())
    model = {
        "id": binding.served.props.name,
        "object": "model",
        "created": binding.served.options.files[0].modified // 10**9,
        "owned_by": "scoreproxy",
        "max_model_len": binding.framing.max_length,
    }
    return json_response({"object": "list", "data": [model]})


async def metrics(exchange: Exchange) -> web.Response:
    if upstream := await admit_observer(exchange):
        exchange.state.metrics.upstream_up.set(upstream == "up")
    body = generate_latest(exchange.state.metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
