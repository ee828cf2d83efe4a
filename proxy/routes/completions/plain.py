"""A completion as one reply. Its prompts are scored while llama-server generates."""

from itertools import chain

import orjson
from aiohttp import web

from proxy.generation.sample import Sample
from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.replies import named
from proxy.replies.envelope import listing_response
from proxy.replies.logprobs import ScoredPrompt, joined
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange
from scorer.tasks import both, together


async def answer(exchange: Exchange, completion: Completion) -> web.Response:
    request, generator, count = completion.request, completion.generator, completion.request.samples
    jobs = (generator.generate(p, n) for p in completion.prompts for n in range(count) if generator)
    (prompts, drawn), generated = await both(completion.score(), together(jobs))
    samples = generated or drawn
    choices: list[bytes] = []
    async for place, prompt in paced(enumerate(prompts)):
        kept = samples[place * count : (place + 1) * count]
        if count > request.n:
            kept = sorted(kept, key=lambda sample: -sample.mean_logprob)[: request.n]
        async for sample in paced(kept):
            if request.logprobs is not None:
                exchange.mark_gaps(sample.contents)
            choice = await _choice(completion, prompt, sample)
            choices.append(orjson.dumps({"index": len(choices)} | choice))
    closing = {"usage": completion.usage(samples)}
    if timings := samples[0].timings:
        closing["timings"] = timings
    return listing_response(completion.head, "choices", choices, closing)


async def _choice(completion: Completion, prompt: ScoredPrompt, sample: Sample) -> Json:
    request = completion.request
    text = prompt.text + sample.text if request.echo else sample.text
    choice: Json = {"text": text, "logprobs": None, "finish_reason": sample.finish_reason}
    if request.logprobs is not None:
        before = prompt.arrays(completion.key, request.logprobs) if request.echo else ()
        choice["logprobs"] = await joined(chain(before, [completion.arrays(sample, prompt)]))
    if (top := request.prompt_top(len(completion.binding.vocabulary))) is not None:
        choice["prompt_logprobs"] = await prompt.prompt_logprobs(top)
    if prompt.result and named.width(request):
        choice[named.REPLY_FIELD] = named.encoded(request, prompt.prompt, prompt.result.named)
    if request.return_token_ids:
        choice |= {"prompt_token_ids": prompt.prompt.sent, "token_ids": sample.tokens}
    return choice
