"""Gets llama-server's own chat reply, and gives it one true entry for each generated token."""

import contextlib
import json
from typing import NamedTuple

from aiohttp import web

from proxy.generation import alignment
from proxy.generation.generator import Generator
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError
from proxy.routes.chat import fields
from proxy.routes.chat.conversation import VERBOSE, Conversation
from proxy.upstream.client import end_to_end
from proxy.upstream.contents import Content, unscored
from scorer.tasks import together


class ServerReply(NamedTuple):
    reply: Json
    untouched: web.Response | None  # llama-server's own bytes, if they needed no change


async def ask(chat: Conversation) -> ServerReply:
    request = chat.request
    if not (request.logprobs or request.return_token_ids or request.field_logprobs):
        return await _post(chat, chat.fields)
    # Each sample is a request of its own, since llama-server lists the ids of only the first.
    first, *others = await together(_ask_for_sample(chat, n) for n in range(chat.request.n))
    for index, (other, _) in enumerate(others, 1):
        first.reply["choices"].append(other["choices"][0] | {"index": index})
        for name in ("completion_tokens", "total_tokens"):
            first.reply["usage"][name] += other["usage"]["completion_tokens"]
    return ServerReply(first.reply, None) if others else first


async def _post(chat: Conversation, body: Json) -> ServerReply:
    upstream, caller = chat.exchange.upstream, await chat.exchange.model_caller(chat.request)
    async with upstream.call("/v1/chat/completions", caller, body) as response:
        raw, headers = await response.read(), end_to_end(response.headers)
    headers.popall("Content-Length", None)
    reply = upstream.parse(raw)
    chat.prompt_tokens = reply["usage"]["prompt_tokens"]
    if VERBOSE in reply and not chat.fields.get("verbose"):
        # Cut from the bytes, since encoding the reply again would respell llama-server's numbers.
        before, _, rest = raw.decode().partition(f',"{VERBOSE}":')
        raw = (before + rest[json.JSONDecoder().raw_decode(rest)[1] :]).encode()
    return ServerReply(reply, web.Response(body=raw, headers=headers))


async def _ask_for_sample(chat: Conversation, sample: int) -> ServerReply:
    request, ((reply, untouched), contents) = chat.request, await draw(chat, sample)
    (choice,), usage = reply["choices"], reply["usage"]
    given = (choice.get("logprobs") or {}).get("content", [])
    count = len(contents)  # some builds also count drafted tokens that came after the end
    usage.update(completion_tokens=count, total_tokens=usage["prompt_tokens"] + count)
    chat.describe(choice, contents)
    if request.logprobs:
        chat.exchange.mark_gaps(contents)
    if request.field_logprobs:
        choice[fields.NAME] = await fields.scored(chat, choice["message"]["content"], contents)
    adds = request.return_token_ids or request.field_logprobs
    return ServerReply(reply, None if adds or choice["logprobs"]["content"] != given else untouched)


async def draw(
    chat: Conversation, sample: int, **changes: object
) -> tuple[ServerReply, list[Content]]:
    """One sample as llama-server gave it, and an entry for each of its tokens."""
    seed = await chat.seed_of(sample)
    one = {"n": 1, "n_cmpl": 1, "seed": seed, "return_tokens": True, **changes}
    reply, _ = drawn = await _post(chat, chat.asking_for(chat.top) | one)
    (choice,), usage, ids = reply["choices"], reply["usage"], chat.take_verbose(reply).get("tokens")
    given = (choice.get("logprobs") or {}).get("content", [])
    groups = await _groups(chat, given, ids, len(ids) if ids else usage["completion_tokens"], seed)
    if chat.request.logprobs or chat.request.field_logprobs:
        return drawn, await chat.filler().fill_reply(*groups)
    return drawn, [unscored(token.id, b"") for group in groups for token in group.tokens]


async def _groups(
    chat: Conversation, given: list[Content], ids: list[int] | None, count: int, seed: int
) -> list[alignment.Group]:
    if len(given) == count:
        return [alignment.of_contents(given)]
    # Unless the client asked for the ids, a failure to get them must not cost it a finished reply.
    with contextlib.suppress(*() if chat.request.return_token_ids else FAILURES):
        ids = ids or await _recover_ids(chat, given, count, seed)
        return [alignment.of_reply((await chat.binding()).vocabulary, ids, given)]
    return alignment.of_reply_without_ids(given, count)


async def _recover_ids(chat: Conversation, given: list[Json], count: int, seed: int) -> list[int]:
    """For builds that ignore `verbose`: generates the sample again on /completion, for its ids."""
    if not chat.request.has_media:
        request = chat.request.model_copy(update={"seed": seed, "max_tokens": count})
        binding, body = await chat.binding(), chat.fields
        if count == 1 and binding.vocabulary.is_recurrent:
            body = body | {"cache_prompt": False}  # build 9222 aborts if all of it is cached
        generator = Generator(chat.exchange.upstream, binding, request, body, top=1, fim=False)
        again = await generator.native_reply(await chat.checked_prompt(), 0)
        shown = [(c["id"], c["bytes"]) for c in again.get("completion_probabilities", [])]
        if shown == [(c["id"], c["bytes"]) for c in given] and again["tokens_predicted"] == count:
            return list(again["tokens"])
    raise ApiError(501, "this llama-server did not reveal the chat's token ids; update it")
