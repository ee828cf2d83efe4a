"""Sends a finished chat as a stream, for when llama-server's own stream would hide its tokens."""

from collections.abc import Iterator

import orjson
from aiohttp import web

from proxy.http.bodies import Json
from proxy.replies.events import EventStream
from proxy.routes.chat import generated
from proxy.routes.chat.conversation import Conversation

_CLOSING = ("choices", "usage", "timings")


async def answer(chat: Conversation) -> web.StreamResponse:
    options = chat.fields.pop("stream_options", None)
    chat.fields["stream"] = False
    reply, events = (await generated.ask(chat)).reply, EventStream(chat.exchange.request)
    if chat.request.return_token_ids and not chat.request.has_media:
        reply["prompt_token_ids"] = (await chat.checked_prompt()).sent

    async def send() -> None:
        for chunk in _chunks(reply, isinstance(options, dict) and options.get("include_usage")):
            await events.send(orjson.dumps(chunk))

    return await events.run(send())


def _chunks(reply: Json, with_usage: object) -> Iterator[Json]:
    head = {name: value for name, value in reply.items() if name not in _CLOSING}
    head["object"] = "chat.completion.chunk"
    for choice in reply["choices"]:
        delta = choice.pop("message")
        for index, call in enumerate(delta.get("tool_calls") or ()):
            call["index"] = index
        yield head | {
            "choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]
        }
        head.pop("prompt_token_ids", None)
        yield head | {"choices": [choice | {"delta": {}}]}
    if with_usage:
        yield head | {"choices": [], "usage": reply["usage"]}
