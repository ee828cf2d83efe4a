"""A completion in one reply: scored and generated at once, then merged."""

from itertools import chain
from typing import Any

import orjson
from aiohttp import web

from proxy.generation.sample import Sample
from proxy.http.pacing import paced
from proxy.replies import logprobs
from proxy.replies.listing import listing_response
from proxy.replies.logprobs import ScoredPrompt
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange
from scorer.tasks import both, together


async def answer(exchange: Exchange, completion: Completion) -> web.Response:
    request = completion.request
    scored, generated = await both(completion.score(), _generate(completion))
    by_prompt = generated or [drawn for _, drawn in scored]
    choices: list[bytes] = []
    async for (prompt, _), group in paced(zip(scored, by_prompt, strict=True)):
        if request.samples > request.n:
            group = sorted(group, key=lambda sample: -sample.mean_logprob)[: request.n]
        async for sample in paced(group):
            if request.logprobs is not None:
                exchange.mark_gaps(sample.contents)
            choice = await _choice(completion, prompt, sample)
            choices.append(orjson.dumps({"index": len(choices)} | choice))
    closing = {"usage": completion.usage(by_prompt)}
    if timings := by_prompt[0][0].timings:
        closing["timings"] = timings
    return listing_response(completion.head, "choices", choices, closing)


async def _generate(completion: Completion) -> list[list[Sample]]:
    generator, count = completion.generator, completion.request.samples
    if generator is None:
        return []
    samples = await together(
        generator.generate(prompt, n) for prompt in completion.prompts for n in range(count)
    )
    return [samples[start : start + count] for start in range(0, len(samples), count)]


async def _choice(completion: Completion, prompt: ScoredPrompt, sample: Sample) -> dict[str, Any]:
    request = completion.request
    echoed = prompt.text if request.echo else ""
    choice: dict[str, Any] = {
        "text": echoed + sample.text,
        "logprobs": None,
        "finish_reason": sample.finish_reason,
    }
    if request.logprobs is not None:
        before = prompt.arrays(completion.key, request.logprobs) if request.echo else ()
        after = completion.arrays(sample, len(echoed))
        choice["logprobs"] = await logprobs.joined(chain(before, [after]))
    if (top := request.prompt_top(len(completion.binding.vocabulary))) is not None:
        choice["prompt_logprobs"] = await prompt.prompt_logprobs(top)
    if request.return_token_ids:
        choice["prompt_token_ids"] = prompt.prompt.sent
        choice["token_ids"] = sample.tokens
    return choice
