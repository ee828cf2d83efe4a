"""vLLM's /generative_scoring and SGLang's /v1/score: token ids after a query and each item."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from aiohttp import web

from proxy.http import limits
from proxy.http.errors import ApiError, json_response
from proxy.http.label_schemas import (
    GenerativeScoringRequest,
    ItemsRequest,
    SglangItemLabelsRequest,
    SglangScoreRequest,
)
from proxy.http.pacing import paced
from proxy.models.binding import Binding
from proxy.replies import envelope
from proxy.routes.exchange import Exchange
from proxy.routes.labels import answering
from scorer.errors import about_item
from scorer.text import labels, prompts
from scorer.text.labels import Answer, Plan, Question
from scorer.text.pairs import Item
from scorer.text.prompts import Framing, Source
from scorer.text.vocabulary import Tokenizer


async def generative_scoring(exchange: Exchange) -> web.Response:
    request = await exchange.parse(GenerativeScoringRequest)
    binding = await exchange.bind(request)
    _check_labels(binding, request.label_token_ids, "label_token_ids")
    distinct = list(dict.fromkeys(request.label_token_ids))  # vLLM counts a repeated id once
    plans, answers = await _answer(exchange, binding, request, [distinct], joins_text=False)
    data = [
        {
            "index": index,
            "object": "score",
            "label_mass": answer.mass,
            "score": _scores(answer, request.apply_softmax)[0],
        }
        async for index, answer in paced(enumerate(answers))
    ]
    head = await envelope.head(binding, "generative-scoring", "list")
    return json_response(head | {"data": data, "usage": answering.usage(plans)})


async def sglang_score(exchange: Exchange) -> web.Response:
    given = (await exchange.body()).fields.get("label_token_ids")
    is_per_item = isinstance(given, list) and bool(given) and isinstance(given[0], list)
    request = await exchange.parse(SglangItemLabelsRequest if is_per_item else SglangScoreRequest)
    binding = await exchange.bind(request)
    lists: list[Any] = request.label_token_ids if is_per_item else [request.label_token_ids]
    async for index, ids in paced(enumerate(lists)):
        _check_labels(binding, ids, field := "label_token_ids" + f".{index}" * is_per_item)
        if len(set(ids)) < len(ids):
            place = f"{field}.{next(n for n, token in enumerate(ids) if token in ids[:n])}"
            raise ApiError(400, f"{place}: this label is in the list twice", place)
    plans, answers = await _answer(exchange, binding, request, lists, joins_text=True)
    softmax, temperature = request.apply_softmax, request.temperature
    logprobs = [answer.logprobs for answer in answers] if request.return_token_logprobs else None
    reply = {
        "object": "scoring",
        "scores": [_scores(answer, softmax, temperature) async for answer in paced(answers)],
        "token_logprobs": logprobs,
        "label_mass": [answer.mass async for answer in paced(answers)],
        "usage": answering.usage(plans),
    }
    return json_response(await binding.identity() | reply)


def _scores(answer: Answer, apply_softmax: bool, temperature: float = 1.0) -> labels.Doubles:
    return answer.among_labels(temperature) if apply_softmax else np.exp(answer.logprobs)


def _check_labels(binding: Binding, ids: list[int], field: str) -> None:
    limits.check(binding.queue.limits, "logprobs", len(ids), field)
    size = len(binding.vocabulary)
    for index, token in enumerate(ids):
        if not 0 <= token < size:
            reason = f"token id {token} is outside the vocabulary, 0 to {size - 1}"
            raise ApiError(400, f"{field}.{index}: {reason}", f"{field}.{index}")


async def _answer(
    exchange: Exchange,
    binding: Binding,
    request: ItemsRequest,
    label_lists: list[list[int]],
    joins_text: bool,
) -> tuple[list[Plan], list[Answer]]:
    answering.check_size(exchange, "items", len(request.items), max(map(len, label_lists)))
    parts = Item(request.query, request.items), request.item_first
    with answering.naming(exchange, "items"):
        plans = await binding.model.apply(_plan, binding.framing, *parts, label_lists, joins_text)
    return plans, await answering.answer(binding, plans)


def _plan(
    tokenizer: Tokenizer,
    framing: Framing,
    given: Item,
    item_first: bool,
    label_lists: list[list[int]],
    joins_text: bool,
) -> list[Plan]:
    """SGLang tokenizes the query and an item as one text, and vLLM each on its own."""
    query, items = given.context, given.continuations
    prompts.check_size(framing, len(query) * len(items))
    if not isinstance(query, str):  # both servers take ids as they are
        framing = framing._replace(bos=None)

    def encode(source: Source, field: str) -> Source:
        prompts.check_sources(tokenizer.vocabulary, framing, [source], field)
        return prompts.encode_alone(tokenizer, source) if isinstance(source, str) else source

    def questions() -> Iterator[Question]:
        query_ids = encode(query, "query")
        label_ids = [[[token] for token in ids] for ids in label_lists]
        for index, item in enumerate(items):
            with about_item(index):
                if joins_text and isinstance(query, str) and isinstance(item, str):
                    parts = [encode(item + query if item_first else query + item, "items")]
                else:
                    parts = [query_ids, encode(item, "items")][:: -1 if item_first else 1]
            yield Question(parts, label_ids[index % len(label_ids)])

    return labels.plan(tokenizer, framing, questions())
