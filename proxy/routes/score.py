"""POST /scoreproxy/score: the log-likelihood of each continuation, and nothing else."""

import orjson
from aiohttp import web

from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.http.schemas import ScoreRequest
from proxy.replies import logprobs
from proxy.replies.envelope import listing_response
from proxy.replies.logprobs import Key
from proxy.routes import rendering
from proxy.routes.exchange import Exchange
from scorer.errors import about_item
from scorer.scores import Scores
from scorer.text import pairs
from scorer.text.offsets import locate_joined
from scorer.text.pairs import Item
from scorer.text.vocabulary import Vocabulary


async def score(exchange: Exchange) -> web.Response:
    request = await exchange.parse(ScoreRequest)
    bounds = exchange.state.settings.limits
    count = sum(len(item.continuations) or 1 for item in request.items)
    limits.check(bounds, "prompts", count, "items")
    limits.check(bounds, "logprobs", request.logprobs, "logprobs")
    binding = await exchange.bind(request)
    identity, vocabulary = await binding.identity(), binding.vocabulary

    items = []
    async for index, item in paced(enumerate(request.items)):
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
    results = iter(await binding.score(spans, top, bulk=True))

    key, rendered = logprobs.keys(vocabulary, request.return_tokens_as_token_ids), []
    async for item in paced(request.items):
        answers = [
            await _answer(vocabulary, key, next(results).scores, request.logprobs)
            async for _ in paced(item.continuations)
        ]
        rendered.append(orjson.dumps(answers))
    usage = {
        "prompt_tokens": binding.tokens_scored,
        "prompt_tokens_details": {"cached_tokens": binding.tokens_cached},
    }
    return listing_response(identity, "results", rendered, {"usage": usage})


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
