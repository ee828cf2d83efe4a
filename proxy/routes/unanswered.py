"""llama-server's routes that would ignore a request for scores, and answer 200 without them."""

from aiohttp import web

from proxy.http.bodies import Json, any_given, is_given
from proxy.http.errors import ApiError
from proxy.routes.exchange import Exchange

PROMPT_FIELDS = ("prompt_logprobs", "prompt_logprob_token_ids")
SCORE_FIELDS = ("echo", "logprobs", "top_logprobs", "logprob_token_ids", *PROMPT_FIELDS)
ONLY_ON_CHAT = "field_logprobs"
_MAY_ASK = any_given(*SCORE_FIELDS, "n_probs", ONLY_ON_CHAT)


def about_prompt(fields: Json) -> bool:
    return any(is_given(fields, name) for name in PROMPT_FIELDS)


def by_native_route(fields: Json) -> str | None:
    """A field that asks for scores which the native routes do not give."""
    lists_scores = is_given(fields, "logprobs") or fields.get("n_probs")
    asked = {
        **{name: is_given(fields, name) for name in PROMPT_FIELDS},
        "logprob_token_ids": fields.get("logprob_token_ids"),
        "echo": fields.get("echo") and lists_scores,
        "top_logprobs": fields.get("top_logprobs") and not lists_scores,
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


async def native(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_MAY_ASK)
    await refuse_chat_fields(exchange, fields)
    return await _relay_unless(exchange, by_native_route(fields), "/v1/completions")


async def messages(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_MAY_ASK)
    name = next((name for name in ("logprobs", "n_probs", ONLY_ON_CHAT) if fields.get(name)), None)
    return await _relay_unless(exchange, name or by_native_route(fields), "/v1/chat/completions")


async def refuse_chat_fields(exchange: Exchange, fields: Json) -> None:
    if fields.get(ONLY_ON_CHAT):
        await _relay_unless(exchange, ONLY_ON_CHAT, "/v1/chat/completions")


async def _relay_unless(exchange: Exchange, name: str | None, other: str) -> web.StreamResponse:
    if name is None:
        return await exchange.relay()
    await exchange.admit()
    raise ApiError(400, f"{exchange.path} gives no scores for {name}; send it to {other}", name)
