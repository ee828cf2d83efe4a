"""Gets llama-server's own chat reply, with one true entry for each generated token."""

import json
import logging
import random
from typing import NamedTuple

from aiohttp import web

from proxy.generation.gaps import fill_gaps
from proxy.generation.generator import Generator
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError, as_api_error
from proxy.routes.chat.conversation import Conversation
from proxy.upstream.client import end_to_end
from proxy.upstream.contents import align, is_real, is_whole, to_content
from scorer.tasks import together

log = logging.getLogger(__name__)

INCOMPLETE_HEADER = "X-Scoreproxy-Logprobs"
# `verbose` appends the native reply, which is the only place where a chat shows all its ids.
_ASK_FOR_IDS = {"verbose": True, "return_tokens": True, "post_sampling_probs": False}
_VERBOSE = "__verbose"


class Answer(NamedTuple):
    reply: Json
    untouched: web.Response | None  # llama-server's own bytes, if they needed no change


async def ask(chat: Conversation) -> Answer:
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
    return Answer(reply, None) if others else first


async def _post(chat: Conversation, body: Json) -> Answer:
    upstream, caller = chat.exchange.upstream, await chat.exchange.model_caller(chat.request)
    async with upstream.call("/v1/chat/completions", caller, body) as response:
        raw, headers = await response.read(), end_to_end(response.headers)
    headers.popall("Content-Length", None)
    reply = upstream.parse(raw)
    if _VERBOSE in reply and not chat.fields.get("verbose"):
        raw = _without_verbose(raw)
    return Answer(reply, web.Response(body=raw, headers=headers))


def _without_verbose(raw: bytes) -> bytes:
    start = raw.index(b',"%b":' % _VERBOSE.encode())
    text = raw[start:].decode()
    _, end = json.JSONDecoder().raw_decode(text, text.index(":") + 1)
    return raw[:start] + text[end:].encode()


async def _ask_for_sample(chat: Conversation, sample: int) -> Answer:
    request = chat.request
    seed = request.seed_of(sample)
    if seed is None:  # known to us, so that the sample can be drawn again
        default = (await chat.exchange.admit()).seed
        seed = random.getrandbits(31) if default is None else default + sample
    one = {"n": 1, "n_cmpl": 1, "seed": seed, "logprobs": True, "top_logprobs": chat.top}
    reply, untouched = await _post(chat, chat.fields | _ASK_FOR_IDS | one)
    native = reply.get(_VERBOSE, {}) if chat.fields.get("verbose") else reply.pop(_VERBOSE, {})

    (choice,) = reply["choices"]
    given = (choice.get("logprobs") or {}).get("content", [])
    try:
        tokens = native.get("tokens") or await _recover_ids(chat, reply, given, seed)
        contents = await _completed(chat, reply, tokens, given) if request.logprobs else []
    except FAILURES as error:
        # The reply is sound and paid for. Without us the client would have had it as it is.
        if request.return_token_ids or request.prompt_logprobs is not None:
            raise
        status = as_api_error(error, has_upstream=True).status
        log.warning("a chat reply keeps its gaps: status %d from filling them", status)
        chat.exchange.reply_headers[INCOMPLETE_HEADER] = "incomplete"
        tokens, contents = [], [c if is_real(c) else c | {"logprob": None} for c in given]
    chat.describe(choice, tokens, contents)
    same = not request.return_token_ids and choice["logprobs"]["content"] == given
    return Answer(reply, untouched if same else None)


async def _recover_ids(chat: Conversation, reply: Json, given: list[Json], seed: int) -> list[int]:
    """For builds that ignore `verbose`: the native route's ids, if it draws the very same text."""
    count = reply["usage"]["completion_tokens"]
    if len(given) == count:
        return [content["id"] for content in given]
    unknown = ApiError(501, "this llama-server did not reveal the chat's token ids; update it")
    if chat.request.has_media:
        raise unknown
    request = chat.request.model_copy(update={"seed": seed, "max_tokens": count})
    generator = Generator(
        chat.exchange.upstream, await chat.binding(), request, chat.fields, top=1, fim=False
    )
    again = await generator.native_reply(await chat.prompt_behind(reply), 0)

    def shown(contents: list[Json]) -> list[object]:
        return [(content["id"], content["bytes"]) for content in contents]

    same = shown(again.get("completion_probabilities", [])) == shown(given)
    if not same or again["tokens_predicted"] != count:
        raise unknown
    return list(again["tokens"])


async def _completed(
    chat: Conversation, reply: Json, tokens: list[int], given: list[Json]
) -> list[Json]:
    if is_whole(tokens, given):
        return given
    binding = await chat.binding()
    entries = align(binding.vocabulary, tokens, given)

    async def context() -> list[int]:
        return (await chat.prompt_behind(reply)).ids

    if not chat.request.has_media:  # the scorer cannot see those, so its gaps stay null
        entries = await fill_gaps(binding, entries, chat.top, context)
    usage = reply["usage"]  # some builds count drafted tokens that came after the end
    usage.update(completion_tokens=len(tokens), total_tokens=usage["prompt_tokens"] + len(tokens))
    return [to_content(binding.vocabulary, entry) for entry in entries]
