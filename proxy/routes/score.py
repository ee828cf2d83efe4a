"""POST /scoreproxy/score: the log-likelihood of each continuation, and nothing else."""

from typing import NamedTuple

import orjson
from aiohttp import web

from proxy import infill, limits, prompts
from proxy.bodies import Json
from proxy.errors import ApiError, json_response
from proxy.exchange import Exchange
from proxy.prompts import Prompt
from proxy.replies import logprobs
from proxy.schemas import Item, ScoreRequest
from proxy.session import Session
from proxy.tasks import breathe, together
from scorer.fim import Infill
from scorer.messages import Span
from scorer.offsets import locate
from scorer.scores import Scores

_CHARACTERS_PER_TOKEN = 8
_ITEMS_AT_ONCE = 4  # keeps the tokenizer's threads busy


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]


async def score(exchange: Exchange) -> web.Response:
    request = await exchange.parse(ScoreRequest)
    bounds = exchange.service.settings.limits
    count = sum(len(item.continuations) or 1 for item in request.items)
    limits.check(bounds, "prompts", count, "items")
    limits.check(bounds, "logprobs", request.logprobs, "logprobs")
    # Each continuation repeats its context, so a small body can stand for a huge request.
    limits.check_tokens(bounds, sum(map(_estimated_tokens, request.items)))
    session = await exchange.open(request)
    identity = await session.identity()

    groups, cut = [], request.truncate_prompt_tokens
    for start in range(0, len(request.items), _ITEMS_AT_ONCE):
        some = request.items[start : start + _ITEMS_AT_ONCE]
        groups += await together(_spans(session, item, cut, exchange) for item in some)
        await breathe()
    spans = [span for group in groups for span in group]
    top = request.logprobs or 0
    limits.check_reply(bounds, sum(len(span.tokens) - span.first for span in spans), top)
    results = iter(await session.score(spans, top))

    rendered = []
    for group in groups:
        answers = [await _answer(session, next(results).scores, request.logprobs) for _ in group]
        rendered.append(orjson.Fragment(orjson.dumps(answers)))
        await breathe()
    usage = {
        "prompt_tokens": session.tokens_scored,
        "prompt_tokens_details": {"cached_tokens": session.tokens_cached},
    }
    return json_response(identity | {"results": rendered, "usage": usage})


def _estimated_tokens(item: Item) -> int:
    """A low estimate of the tokens that an item's contexts add up to."""
    texts = [item.suffix or "", *(file.text for file in item.input_extra)]
    sizes = (
        len(source) // _CHARACTERS_PER_TOKEN if isinstance(source, str) else len(source)
        for source in (item.context, *texts)
    )
    return sum(sizes) * len(item.continuations)


async def _spans(session: Session, item: Item, cut: int | None, exchange: Exchange) -> list[Span]:
    prompts.check_sources(session, [item.context], cut, "context")
    prompts.check_sources(session, item.continuations, None, "continuations")
    if infill.applies(session, item.suffix, exchange.reply_headers):
        middles = await _tokenized_apart(session, item, special=False)
        # One cut for all the middles, so that their scores can be compared.
        longest = max(map(len, middles), default=0)
        around = Infill([item.context], item.suffix or "", item.files)
        context = (await infill.prepare(session, around, longest, _less(cut, longest), "items")).ids
        return [Prompt(context + middle).span(len(context)) for middle in middles]

    spans = []
    for context, continuation in await _pairs(session, item):
        if not context:
            context, continuation = _started(session, continuation)
        length = len(continuation)
        context = prompts.fit(session, context, length, _less(cut, length), "items").ids
        spans.append(Prompt(context + continuation).span(len(context)))
    return spans


def _less(cut: int | None, continuation: int) -> int | None:
    """The cut counts a context and its continuation together, but falls on the context."""
    if cut is None or cut < 0:
        return cut
    if cut <= continuation:
        message = f"a continuation of {continuation} tokens leaves no context within {cut}"
        raise ApiError(400, message, "truncate_prompt_tokens")
    return cut - continuation


async def _tokenized_apart(session: Session, item: Item, special: bool) -> list[list[int]]:
    texts = [source for source in item.continuations if isinstance(source, str)]
    encoded = iter(await prompts.encode_following(session, texts, special))
    return [next(encoded) if isinstance(source, str) else source for source in item.continuations]


async def _pairs(session: Session, item: Item) -> list[Pair]:
    context = item.context
    if context and not isinstance(context, str):
        return [Pair(context, ids) for ids in await _tokenized_apart(session, item, special=True)]
    text = context if isinstance(context, str) else ""
    # Trailing whitespace belongs to the next word's token, so it is scored with the continuation.
    joined = [text + source for source in item.continuations if isinstance(source, str) and source]
    stripped, *wholes = await session.encode([text.rstrip(), *joined])
    needs_own = text != text.rstrip() and len(joined) < len(item.continuations)
    as_sent = (await session.encode([text]))[0] if needs_own else stripped
    remaining, pairs = iter(wholes), []
    for source in item.continuations:
        if not source or not isinstance(source, str):
            pairs.append(Pair(as_sent, source or []))
            continue
        whole = next(remaining)
        # A token that spans the boundary holds some of the continuation, so it is scored.
        differences = (n for n, (a, b) in enumerate(zip(stripped, whole, strict=False)) if a != b)
        shared = next(differences, min(len(stripped), len(whole)))
        pairs.append(Pair(whole[:shared], whole[shared:]))
    return pairs


def _started(session: Session, continuation: list[int]) -> Pair:
    """What stands for an empty context: BOS, else EOS, and never twice."""
    vocabulary = session.vocabulary
    start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    if start is None:
        raise ApiError(400, "the context is empty, and the model has no BOS or EOS", "context")
    return Pair([start], continuation[1:] if continuation[:1] == [start] else continuation)


async def _answer(session: Session, scores: Scores, top: int | None) -> Json:
    answer: Json = {
        "logprob": float(sum(scores.logprobs.tolist())),
        "is_greedy": bool((scores.ranks == 1).all()),
        "n_tokens": len(scores),
    }
    if top is not None:
        pieces = [session.vocabulary.pieces[token] for token in scores.tokens.tolist()]
        offsets = locate(b"".join(pieces).decode(errors="replace"), pieces, [False] * len(pieces))
        parts = logprobs.slices(scores) if pieces else [(0, [])]
        answer["logprobs"] = await logprobs.joined(
            logprobs.arrays(entries, offsets[start : start + len(entries)], session.key, top)
            for start, entries in parts
        )
    return answer
