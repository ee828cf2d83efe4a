"""POST /scoreproxy/score: the log-likelihood of each continuation, and nothing else."""

import orjson
from aiohttp import web

from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.errors import json_response
from proxy.http.schemas import ScoreItem, ScoreRequest
from proxy.replies import logprobs
from proxy.replies.logprobs import Key
from proxy.replies.pacing import yield_to_loop
from proxy.routes import rendering
from proxy.routes.exchange import Exchange
from scorer.errors import about_item
from scorer.scores import Scores
from scorer.text import pairs
from scorer.text.offsets import locate_joined
from scorer.text.pairs import Item
from scorer.text.vocabulary import Vocabulary

_CHARACTERS_PER_TOKEN = 8


async def score(exchange: Exchange) -> web.Response:
    request = await exchange.parse(ScoreRequest)
    bounds = exchange.state.settings.limits
    count = sum(len(item.continuations) or 1 for item in request.items)
    limits.check(bounds, "prompts", count, "items")
    limits.check(bounds, "logprobs", request.logprobs, "logprobs")
    # Each continuation repeats its context, so a small body can stand for a huge request.
    limits.check_tokens(bounds, sum(map(_estimated_tokens, request.items)))
    binding = await exchange.bind(request)
    identity, vocabulary = await binding.identity(), binding.vocabulary

    items = []
    for index, item in enumerate(request.items):
        with about_item(index):
            context = (
                item.context
                if item.messages is None
                else await rendering.render(exchange, binding, item)
            )
        items.append(Item(context, item.continuations, await exchange.infill(binding, item)))
    spans = await binding.model.apply(pairs.spans, binding.framing, items)
    top = request.logprobs or 0
    limits.check_reply(bounds, sum(len(span.tokens) - span.first for span in spans), top)
    results = iter(await binding.score(spans, top))

    key, rendered = logprobs.keys(vocabulary, request.return_tokens_as_token_ids), []
    for item in request.items:
        answers = [
            await _answer(vocabulary, key, next(results).scores, request.logprobs)
            for _ in item.continuations
        ]
        rendered.append(orjson.Fragment(orjson.dumps(answers)))
        await yield_to_loop()
    usage = {
        "prompt_tokens": binding.tokens_scored,
        "prompt_tokens_details": {"cached_tokens": binding.tokens_cached},
    }
    return json_response(identity | {"results": rendered, "usage": usage})


def _estimated_tokens(item: ScoreItem) -> int:
    """A low estimate of the tokens that an item's contexts add up to."""
    texts = [item.suffix or "", *(file.text for file in item.input_extra)]
    texts += [str(message.get("content", "")) for message in item.messages or ()]
    sizes = (
        len(source) // _CHARACTERS_PER_TOKEN if isinstance(source, str) else len(source)
        for source in (item.context, *texts)
    )
    return sum(sizes) * len(item.continuations)


async def _answer(vocabulary: Vocabulary, key: Key, scores: Scores, top: int | None) -> Json:
    answer: Json = {
        "logprob": scores.logprob,
        "is_greedy": scores.is_greedy,
        "n_tokens": len(scores),
    }
    if top is not None:
        offsets = locate_joined([vocabulary.pieces[token] for token in scores.tokens.tolist()])
        nothing = [logprobs.arrays([], [], key, top)]
        parts = logprobs.scored_arrays(scores, offsets, key, top) if offsets else nothing
        answer["logprobs"] = await logprobs.joined(parts)
    return answer
