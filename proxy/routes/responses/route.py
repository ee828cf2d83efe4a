"""llama-server's Responses carry no probabilities, so a request for them is answered as a chat."""

from aiohttp import web

from proxy.http import bodies
from proxy.http.bodies import any_given, is_given
from proxy.http.errors import FAILURES, ApiError, as_api_error, json_response
from proxy.http.schemas import ChatRequest
from proxy.replies.events import EventStream
from proxy.routes import structured, unanswered
from proxy.routes.chat import generated
from proxy.routes.chat.conversation import Conversation
from proxy.routes.chat.streamed import Relay
from proxy.routes.exchange import Exchange
from proxy.routes.responses import output
from proxy.routes.responses.request import ResponsesRequest
from proxy.routes.responses.streamed import ResponseEvents

_LOGPROBS = "message.output_text.logprobs"
_ASKING = ("top_logprobs", "logprobs", "n_probs", "logprob_token_ids")
_MAY_BE_OURS = any_given(
    *_ASKING,
    "prompt_logprobs",
    "include",
    unanswered.ONLY_ON_CHAT,
    *structured.FIELDS,
    also='"top_logprobs"',
)


async def responses(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_MAY_BE_OURS)
    await unanswered.refuse_chat_fields(exchange, fields)
    fields = await structured.translate(exchange, fields, is_chat=True)
    include = fields.get("include")
    is_included = _LOGPROBS in include if isinstance(include, list) else include == _LOGPROBS
    is_ours = is_included or any(map(fields.get, _ASKING)) or is_given(fields, "prompt_logprobs")
    if exchange.state.upstream is None or not is_ours:
        # llama-server refuses even a `top_logprobs` of 0, which asks for nothing.
        return await exchange.relay(
            {"top_logprobs": None} if fields.get("top_logprobs") == 0 else {}
        )

    chat = await _as_chat(exchange)
    if not chat.request.stream:
        return json_response(output.of_chat((await generated.ask(chat)).reply))
    events = EventStream(exchange.request)
    response = ResponseEvents(events)
    try:
        await Relay(chat, events, response.take).run()
        await response.finish()
    except FAILURES as error:
        await response.fail(as_api_error(error, has_upstream=True))
    return events.response


async def _as_chat(exchange: Exchange) -> Conversation:
    await exchange.drop_cut_characters()
    asked = await exchange.parse(ResponsesRequest)
    sent = await exchange.body()
    body = sent._replace(fields=await sent.compute(asked.as_chat, sent.fields))
    request = await bodies.validate(ChatRequest, body, exchange.state.settings.limits.json_depth)
    for name in ("prompt_logprobs", "truncate_prompt_tokens"):
        if getattr(request, name) is not None:
            raise ApiError(400, f"{name} is not part of a Response; use /v1/chat/completions", name)
    if request.n > 1:
        raise ApiError(400, "a Response holds one sample; use /v1/chat/completions", "n")
    chat = Conversation(exchange, request, body.fields)
    await chat.check()
    return chat
