"""POST /scoreproxy/labels: `Scorer.score_labels` on HTTP."""

import orjson
from aiohttp import web

from proxy.http import limits
from proxy.http.label_schemas import LabelsRequest
from proxy.http.pacing import paced
from proxy.replies.envelope import listing_response
from proxy.routes.exchange import Exchange
from proxy.routes.labels import answering
from proxy.routes.rendering import Renderer
from scorer.errors import about_item
from scorer.library.results import LabelScores
from scorer.text import labels
from scorer.text.labels import Question
from scorer.text.templates import Chat


async def score_labels(exchange: Exchange) -> web.Response:
    request = await exchange.parse(LabelsRequest)
    limits.check(exchange.state.settings.limits, "logprobs", len(request.labels), "labels")
    answering.check_size(exchange, "prompts", len(request.prompts), len(request.labels))
    binding = await exchange.bind(request)
    renderer, questions = Renderer(exchange, binding), []
    with answering.naming(exchange, "prompts"):
        async for index, prompt in paced(enumerate(request.prompts)):
            with about_item(index):
                if isinstance(prompt, Chat):
                    chat = prompt._replace(variables=request.chat_template_kwargs)
                    prompt = await renderer.up_to_answer(await renderer.marked(chat))
            questions.append(Question([prompt], request.labels))
        plans = await binding.model.apply(labels.plan, binding.framing, questions)
    answers = await answering.answer(binding, plans)
    results = [orjson.dumps(LabelScores.of(answer)) async for answer in paced(answers)]
    usage = {"usage": answering.usage(plans, answers)}
    return listing_response(await binding.identity(), "results", results, usage)
