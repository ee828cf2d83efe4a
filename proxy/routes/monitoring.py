"""Health, status and metrics. None of them wakes llama-server or loads a router's model."""

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from proxy.bodies import Json
from proxy.errors import ApiError, Unscorable, UpstreamError, json_response
from proxy.exchange import Exchange
from proxy.metrics import value
from proxy.models.serving import Serving

_READINESS_WAIT = 0.5


async def health(exchange: Exchange) -> web.StreamResponse:
    service = exchange.service
    if service.upstream:
        await service.upstream.json(exchange.path, exchange.caller)
    caller = service.own_caller if service.own_caller.headers else exchange.caller
    preparing = service.catalog.prepare(caller)
    await asyncio.wait([preparing], timeout=_READINESS_WAIT)
    if not preparing.done():
        raise ApiError(503, "the scorer is loading", retry_after=1)
    problem = preparing.exception()
    # A model that can never be scored is no outage: llama-server serves all that there is.
    if problem and not isinstance(problem, Unscorable):
        raise ApiError(503, await _explain(exchange, problem), retry_after=5)
    return await exchange.relay() if service.upstream else json_response({"status": "ok"})


async def _explain(exchange: Exchange, problem: BaseException) -> str:
    if isinstance(problem, UpstreamError) and problem.status == 401:
        return "llama-server refuses the scorer's checks; set SCOREPROXY_UPSTREAM_API_KEY"
    try:
        await exchange.admit()
    except ApiError:  # health is public, and the reason may name files
        return "the scorer cannot serve; the reason is in scoreproxy's log"
    return f"the scorer cannot serve: {problem}"


async def admit_observer(exchange: Exchange) -> None:
    """Counters matter most while llama-server is down. They stay shut if it ever needed a key."""
    try:
        await exchange.admit()
    except ApiError as error:
        if error.status not in (502, 503) or exchange.service.guard.known_to_refuse:
            raise


async def status(exchange: Exchange) -> web.Response:
    await admit_observer(exchange)
    servings, metrics = exchange.service.catalog.servings, exchange.service.metrics
    name = exchange.pinned_model or exchange.request.query.get("model")
    latest = next(reversed(servings.values()), None)
    serving = servings.get(name, servings.get(None)) if name else latest
    counters = ("tokens_requested", "tokens_cached", "tokens_decoded", "cache_bytes", "queue_depth")
    return json_response(
        _describe(serving)
        | {counter: value(getattr(metrics, counter)) for counter in counters}
        | {"scorer_restarts": value(metrics.restarts)}
    )


def _describe(serving: Serving | None) -> Json:
    model = serving.model if serving else None
    vocabulary = serving.known_vocabulary if serving else None
    fim = None
    if serving and vocabulary:
        tokens = serving.fim_tokens(vocabulary)._asdict()
        fim = {"tokens": tokens, "order": serving.known_fim_order}
    return {
        "model": serving.props.name if serving else None,
        "model_path": model.path if model else None,
        "scorer_pid": model.scorer.pid if model else None,
        "repeatable": model.info.repeatable if model and model.info else None,
        "max_model_len": serving.context(vocabulary) if serving and vocabulary else None,
        "fim": fim,
    }


async def metrics(exchange: Exchange) -> web.Response:
    await admit_observer(exchange)
    body = generate_latest(exchange.service.metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
