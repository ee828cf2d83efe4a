"""Gets llama-server's own chat reply, with one true entry for each generated token."""

import contextlib
import json
import random
from typing import NamedTuple

from aiohttp import web

from proxy.generation import alignment
from proxy.generation.alignment import Run
from proxy.generation.generator import Generator
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError
from proxy.routes.chat.conversation import VERBOSE, Conversation
from proxy.upstream.client import end_to_end
from proxy.upstream.contents import Content, unscored
from scorer.tasks import together


class ChatReply(NamedTuple):
    reply: Json
    untouched: web.Response | None  # llama-server's own bytes, if they needed no change


async def ask(chat: Conversation) -> ChatReply:
    request = chat.request
    if not (request.logprobs or request.return_token_ids):
        return await _post(chat, chat.fields)
    # One request for each sample, since only the first one's ids are shown.
    first, *others = await together(_ask_for_sample(chat, n) for n in range(request.n))
    reply = first.reply
    for other, _ in others:
        reply["choices"].append(other["choices"][0] | {"index": len(reply["choices"])})
        for name in ("completion_tokens", "total_tokens"):
            reply["usage"][name] += other["usage"]["completion_tokens"]
    return ChatReply(reply, None) if others else first


async def _post(chat: Conversation, body: Json) -> ChatReply:
    upstream, caller = chat.exchange.upstream, await chat.exchange.model_caller(chat.request)
    async with upstream.call("/v1/chat/completions", caller, body) as response:
        raw, headers = await response.read(), end_to_end(response.headers)
    headers.popall("Content-Length", None)
    reply = upstream.parse(raw)
    chat.prompt_tokens = reply["usage"]["prompt_tokens"]
    if VERBOSE in reply and not chat.fields.get("verbose"):
        raw = _without_verbose(raw)
    return ChatReply(reply, web.Response(body=raw, headers=headers))


def _without_verbose(raw: bytes) -> bytes:
    start = raw.index(b',"%b":' % VERBOSE.encode())
    text = raw[start:].decode()
    _, end = json.JSONDecoder().raw_decode(text, text.index(":") + 1)
    return raw[:start] + text[end:].encode()


async def _ask_for_sample(chat: Conversation, sample: int) -> ChatReply:
    request = chat.request
    seed = request.seed_of(sample)
    if seed is None:  # known to us, so that the sample can be drawn again
        default = (await chat.exchange.admit()).seed
        seed = random.getrandbits(31) if default is None else default + sample
    one = {"n": 1, "n_cmpl": 1, "seed": seed, "return_tokens": True}
    reply, untouched = await _post(chat, chat.asking_for(chat.top) | one)
    # The native reply is the only place where a chat shows all its ids.
    native = reply.get(VERBOSE, {}) if chat.fields.get("verbose") else reply.pop(VERBOSE, {})

    (choice,), usage = reply["choices"], reply["usage"]
    given = (choice.get("logprobs") or {}).get("content", [])
    runs = await _runs(chat, given, native.get("tokens"), usage["completion_tokens"], seed)
    if request.logprobs:
        contents = await chat.filler().fill_reply(*runs)
        chat.exchange.mark_gaps(contents)
    else:
        contents = [unscored(step.token, b"") for run in runs for step in run.steps]
    # Some builds count drafted tokens that came after the end.
    count = len(contents)
    usage.update(completion_tokens=count, total_tokens=usage["prompt_tokens"] + count)
    chat.describe(choice, contents)
    same = not request.return_token_ids and choice["logprobs"]["content"] == given
    return ChatReply(reply, untouched if same else None)


async def _runs(
    chat: Conversation, given: list[Content], tokens: list[int] | None, count: int, seed: int
) -> list[Run]:
    if len(given) == (len(tokens) if tokens else count):
        return [alignment.of_contents(given)]
    # The reply is sound and paid for. Without us the client would have had it as it is.
    with contextlib.suppress(*() if chat.request.return_token_ids else FAILURES):
        tokens = tokens or await _recover_ids(chat, given, count, seed)
        return [alignment.of_reply((await chat.binding()).vocabulary, tokens, given)]
    return alignment.of_reply_without_ids(given, len(tokens) if tokens else count)


async def _recover_ids(
    chat: Conversation, given: list[Content], count: int, seed: int
) -> list[int]:
    """For builds that ignore `verbose`: the native route's ids, if it draws the very same text."""
    unknown = ApiError(501, "this llama-server did not reveal the chat's token ids; update it")
    if chat.request.has_media:
        raise unknown
    request = chat.request.model_copy(update={"seed": seed, "max_tokens": count})
    binding, fields = await chat.binding(), chat.fields
    if count == 1 and binding.vocabulary.is_recurrent:
        fields = fields | {"cache_prompt": False}  # a prompt equal to its slot's aborts build 9222
    generator = Generator(chat.exchange.upstream, binding, request, fields, top=1, fim=False)
    again = await generator.native_reply(await chat.checked_prompt(), 0)

    def shown(contents: list[Json]) -> list[object]:
        return [(content["id"], content["bytes"]) for content in contents]

    same = shown(again.get("completion_probabilities", [])) == shown(given)
    if not same or again["tokens_predicted"] != count:
        raise unknown
    return list(again["tokens"])
