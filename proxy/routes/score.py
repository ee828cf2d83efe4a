"""POST /scoreproxy/score: the log-likelihood of each continuation or text, and nothing else."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import cast

import orjson
from aiohttp import web

from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.http.schemas import ScoreItem, ScoreRequest
from proxy.replies import logprobs
from proxy.replies.envelope import listing_response
from proxy.replies.logprobs import Columns
from proxy.routes.exchange import Exchange
from proxy.routes.rendering import Renderer
from scorer.engine.readers import Statistics, StatisticsReader
from scorer.errors import about_item
from scorer.library import inputs
from scorer.scores import Scores
from scorer.text import items, templates
from scorer.text.items import Dialogue, Whole
from scorer.text.offsets import ends_of, locate_joined
from scorer.text.pairs import Item
from scorer.text.prompts import Source
from scorer.text.vocabulary import Vocabulary
from scorer.text.windows import Document
from scorer.work import Scored


async def score(exchange: Exchange) -> web.Response:
    request = await exchange.parse(ScoreRequest)
    bounds = exchange.state.settings.limits
    count = sum(len(item.continuations) or 1 for item in request.items)
    limits.check(bounds, "prompts", count, "items")
    limits.check(bounds, "logprobs", request.logprobs, "logprobs")
    binding = await exchange.bind(request)
    vocabulary = binding.vocabulary
    if request.moments:
        binding.model.describe().require_whole_rows("moments")

    asked, renderer = [], Renderer(exchange, binding)
    async for index, item in paced(enumerate(request.items)):
        asked.append(await _asked(renderer, request, index, item))
    identity = await binding.identity()
    plan = await binding.model.apply(items.plan, binding.framing, asked)
    reader = StatisticsReader(moments=True) if request.moments else None
    spans = [span._replace(reader=reader) if reader else span for span, _ in plan.prepared]
    top = request.logprobs or 0
    limits.check(bounds, "prompts", len(spans), "stride")  # each window counts as a prompt
    limits.check_reply(bounds, sum(len(span.tokens) - span.first for span in spans), top)
    results = zip(await binding.score(spans, top, bulk=True), plan.prepared, strict=True)

    rendered = []
    async for index, item in paced(enumerate(request.items)):
        answers = []
        if document := plan.documents.get(index):
            windows = [scored for scored, _ in islice(results, document.n_windows)]
            answers.append(await _answer(vocabulary, request, windows, document))
        async for scored, prepared in paced(islice(results, len(item.continuations))):
            answers.append(await _answer(vocabulary, request, [scored]))
            if request.truncate_prompt_tokens:
                answers[-1]["truncated"] = prepared.truncated
        rendered.append(orjson.dumps(answers))
    usage = {
        "prompt_tokens": binding.tokens_scored,
        "prompt_tokens_details": {"cached_tokens": binding.tokens_cached},
    }
    return listing_response(identity, "results", rendered, {"usage": usage})


async def _asked(
    renderer: Renderer, request: ScoreRequest, index: int, item: ScoreItem
) -> Item | Dialogue | Whole:
    exchange, binding = renderer.exchange, renderer.binding
    if item.text is not None:
        return Whole(item.text, inputs.window_size(binding.framing, request.window, request.stride))
    context, kinds = item.context, set(map(type, item.continuations))
    with about_item(index):
        chat = await renderer.marked(item.chat)
        if item.messages is not None and kinds != {dict}:
            context = await renderer.up_to_answer(chat)
        if dict in kinds:  # llama-server cannot render a closed reply, so we run its template
            template = binding.served.chat_template(binding.vocabulary)
            templates.require(binding.served.props.chat_template or template)
            return Dialogue(chat, template, context, item.continuations)
    continuations = cast(list[Source], item.continuations)
    return Item(context, continuations, await exchange.infill(binding, item))


async def _answer(
    vocabulary: Vocabulary,
    request: ScoreRequest,
    windows: Sequence[Scored],
    document: Document | None = None,
) -> Json:
    scores = Scores.joined([window.scores for window in windows])
    answer: Json = {
        "logprob": scores.logprob,
        "is_greedy": scores.is_greedy,
        "n_tokens": len(scores),
    }
    if (top := request.logprobs) is None:
        return answer
    if document:
        offsets, ends = document.extents(vocabulary)
    else:
        pieces = [vocabulary.pieces[token] for token in scores.tokens.tolist()]
        ends = ends_of(pieces, offsets := locate_joined(pieces))
    key = logprobs.keys(vocabulary, request.return_tokens_as_token_ids)
    nothing = [logprobs.arrays([], [], key, top)]
    parts = logprobs.scored_arrays(scores, offsets, key, top) if offsets else nothing
    more: list[Columns] = [{"text_end": ends}]
    moments = _moments(windows) if request.moments else ()
    answer["logprobs"] = await logprobs.joined(chain(parts, more, moments))
    return answer


def _moments(windows: Sequence[Scored]) -> Iterator[Columns]:
    for window in windows:
        rows = cast(list[Statistics], window.row_values)
        yield {"entropy": [r.entropy for r in rows], "variance": [r.variance for r in rows]}
