"""/v1/systemone with an ordinary chat model. llama-server answers only for decision models."""

from itertools import chain, islice

import numpy as np
from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.errors import ApiError, json_response
from proxy.http.label_schemas import (
    ChoiceQuestion,
    ScoreQuestion,
    SystemOneQuestion,
    SystemOneRequest,
)
from proxy.http.pacing import paced
from proxy.routes.exchange import Exchange
from proxy.routes.labels import answering
from scorer.text import decisions, templates
from scorer.text.decisions import Decision
from scorer.text.labels import Answer

_MOST_TURNS = 8


async def systemone(exchange: Exchange) -> web.StreamResponse:
    if theirs := await exchange.relay_if_supported():
        return theirs
    request = await exchange.parse(SystemOneRequest)
    answering.check_size(exchange, "questions", len(request.questions), 1)
    asked = {id: _decisions(one) async for id, one in paced(request.questions.items())}
    owners = [id for id, own in asked.items() for _ in own]
    answering.check_size(exchange, "questions", len(owners), 1)
    binding = await exchange.bind(request)
    template = binding.served.chat_template(binding.vocabulary)
    if not template or not templates.is_jinja(template):
        raise ApiError(501, "this route needs a decision model, or a model with a chat template")
    with answering.naming(exchange, "questions", owners):
        texts = template, request.chat_template_kwargs, request.state, [*chain(*asked.values())]
        plans, openers = await binding.model.apply(decisions.plan, binding.framing, *texts)

    answers, scored = {}, iter(await answering.answer(binding, plans))
    async for id, question in paced(request.questions.items()):
        own = [*islice(scored, len(asked[id]))]
        for token in openers.intersection(answer.likeliest for answer in own):
            raise ApiError(
                501,
                f"this model would begin its reply with {binding.vocabulary.spelling(token)} and "
                "not with an answer; turn its reasoning off with chat_template_kwargs",
                "chat_template_kwargs",
            )
        mass = sum(answer.mass for answer in own) / len(own)
        answers[id] = {"type": question.type, **_fields(question, own), "label_mass": mass}
    usage = {"input_tokens": sum(plan.prompt_tokens for plan in plans), "output_tokens": 0}
    return json_response(await binding.identity() | {"answers": answers, "usage": usage})


def _turns(count: int) -> list[int]:
    """Models favour some places in a list. So the sorted options take turns, and we average."""
    turns = min(count, _MOST_TURNS)
    return [turn * count // turns for turn in range(turns)]


def _decisions(question: SystemOneQuestion) -> list[Decision]:
    if isinstance(question, ChoiceQuestion):
        given = sorted(question.criteria.items())
        options = [f"{name} ({text})" if text else name for name, text in given]
        orders = (options[turn:] + options[:turn] for turn in _turns(len(options)))
        return [Decision.choice(question.instructions, order) for order in orders]
    if isinstance(question, ScoreQuestion):
        return [Decision.score(question.instructions, question.criteria)]
    criteria = question.criteria or {}
    meanings = criteria.get("true", ""), criteria.get("false", "")
    return [Decision.yes_or_no(question.instructions, *meanings)]


def _fields(question: SystemOneQuestion, answers: list[Answer]) -> Json:
    """`confidence` is as llama-server defines it: 0 for an even spread, and 1 for certainty."""
    count = len(answers[0].logprobs)
    turned = zip(answers, _turns(count), strict=False)
    shares = np.mean([np.roll(answer.among_labels(), turn) for answer, turn in turned], axis=0)
    best = int(shares.argmax())
    if isinstance(question, ChoiceQuestion):
        by_name = dict(zip(sorted(question.criteria), shares, strict=True))
        return {
            "choice": list(by_name)[best],
            "probabilities": {name: by_name[name] for name in question.criteria},
            "confidence": max((count * shares[best] - 1) / (count - 1), 0.0) if count > 1 else 1.0,
        }
    if isinstance(question, ScoreQuestion):
        levels = np.arange(count)
        spread, even_spread = shares @ abs(levels - best), abs(levels - levels.mean()).mean()
        return {
            "score": shares @ levels,
            "legend": {str(level): text for level, text in enumerate(question.criteria)},
            "probabilities": {str(level): share for level, share in enumerate(shares)},
            "confidence": max(1 - spread / even_spread, 0.0),
        }
    return {"noul": shares[0]}
