"""/v1/systemone with an ordinary chat model. llama-server answers only for decision models."""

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


async def systemone(exchange: Exchange) -> web.StreamResponse:
    if theirs := await exchange.relay_if_supported():
        return theirs
    request = await exchange.parse(SystemOneRequest)
    answering.check_size(exchange, "questions", len(request.questions), 1)
    asked = [_decision(question) async for question in paced(request.questions.values())]
    binding = await exchange.bind(request)
    template = binding.served.chat_template(binding.vocabulary)
    if not template or not templates.is_jinja(template):
        raise ApiError(501, "this route needs a decision model, or a model with a chat template")
    with answering.naming(exchange, "questions", list(request.questions)):
        texts = template, request.chat_template_kwargs, request.state, asked
        plans, openers = await binding.model.apply(decisions.plan, binding.framing, *texts)

    answers, given = (
        {},
        zip(request.questions.items(), await answering.answer(binding, plans), strict=True),
    )
    async for (id, question), answer in paced(given):
        if answer.likeliest in openers:
            opener = binding.vocabulary.spelling(answer.likeliest)
            raise ApiError(
                501,
                f"this model would begin its reply with {opener} and not with an answer; "
                "turn its reasoning off with chat_template_kwargs",
                "chat_template_kwargs",
            )
        answers[id] = {
            "type": question.type,
            **_fields(question, answer),
            "label_mass": answer.mass,
        }
    usage = {"input_tokens": sum(plan.prompt_tokens for plan in plans), "output_tokens": 0}
    return json_response(await binding.identity() | {"answers": answers, "usage": usage})


def _decision(question: SystemOneQuestion) -> Decision:
    if isinstance(question, ChoiceQuestion):
        options = [f"{name} ({text})" if text else name for name, text in question.criteria.items()]
        return Decision.choice(question.instructions, options)
    if isinstance(question, ScoreQuestion):
        return Decision.score(question.instructions, question.criteria)
    criteria = question.criteria or {}
    return Decision.yes_or_no(
        question.instructions, criteria.get("true", ""), criteria.get("false", "")
    )


def _fields(question: SystemOneQuestion, answer: Answer) -> Json:
    """`confidence` is as llama-server defines it: 0 for an even spread, and 1 for certainty."""
    shares = answer.among_labels()
    count, best = len(shares), int(shares.argmax())
    if isinstance(question, ChoiceQuestion):
        return {
            "choice": list(question.criteria)[best],
            "probabilities": dict(zip(question.criteria, shares, strict=True)),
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
