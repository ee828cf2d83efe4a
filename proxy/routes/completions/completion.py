"""What whole and streamed completions share: the prompts, and who scores and who generates."""

import random
from dataclasses import dataclass
from typing import Any

from proxy.generation.alignment import of_contents
from proxy.generation.gaps import GapFiller
from proxy.generation.generator import Generator
from proxy.generation.sample import Sample, from_scorer
from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.http.schemas import CompletionRequest
from proxy.models.binding import Binding
from proxy.replies import envelope, logprobs, named
from proxy.replies.logprobs import Columns, Key, ScoredPrompt
from proxy.routes.exchange import Exchange
from proxy.upstream.contents import to_entry
from scorer.text import fim, prompts
from scorer.text.prompts import Prompt
from scorer.work import Draws

# The scorer can sample one token with a temperature. These are llama-server's other sampling
# fields, each with the values at which it does nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_p", "typical_p", "repeat_penalty", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "mirostat"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range", "ignore_eos"), (0,)),
    **dict.fromkeys(("top_k", "top_n_sigma"), (0, -1)),
    **dict.fromkeys(("stop", "logit_bias", "grammar", "samplers"), ("", [], {})),
    "adaptive_target": (-1,),
    "json_schema": (),
}


@dataclass
class Completion:
    binding: Binding
    request: CompletionRequest
    prompts: list[Prompt]
    head: Json
    generator: Generator | None  # None if the scorer answers alone
    key: Key
    top: int  # the number of alternatives that the scorer is asked for
    scorer_cached: int = 0

    @classmethod
    async def prepare(cls, exchange: Exchange, request: CompletionRequest) -> "Completion":
        bounds = exchange.state.settings.limits
        limits.check(bounds, "samples", request.samples, "best_of" if request.best_of else "n")
        limits.check(bounds, "prompts", len(request.prompt) * request.samples, "prompt")
        limits.check(bounds, "logprobs", request.logprobs, "logprobs")
        binding = await exchange.bind(request)
        limits.check_scores(bounds, request, binding.vocabulary)
        named.check(bounds, request, binding.vocabulary)
        top = max(request.logprobs or 0, request.prompt_top(len(binding.vocabulary)) or 0)

        apply, framing = binding.model.apply, binding.framing
        reserved = int(request.max_tokens != 0)
        if lists_prompt := request.echo or request.asks_about_prompt:
            framing = framing._replace(tokens=limits.echoed_tokens(bounds, request.samples, top))
        if infill := await exchange.infill(binding, request):
            ready = await apply(fim.prepare, framing, request.prompt, infill, reserved, "prompt")
        else:
            ready = await apply(prompts.prepare, framing, request.prompt, reserved, "prompt")

        tokens = min(max(request.max_tokens or 0, 1), framing.max_length) * len(ready)
        tokens += sum(prompt.length for prompt in ready) if lists_prompt else 0
        widest = max(top, len(request.logprob_token_ids)) + named.width(request)
        limits.check_reply(bounds, tokens * request.samples, widest)
        generator = await _generator(exchange, binding, request, bool(infill))
        key = logprobs.keys(binding.vocabulary, request.return_tokens_as_token_ids)
        return cls(binding, request, ready, await envelope.head(binding), generator, key, top)

    async def score(self) -> tuple[list[ScoredPrompt], list[Sample]]:
        """The scorer's part: each prompt, and all samples unless llama-server generates them."""
        request, vocabulary = self.request, self.binding.vocabulary
        empty = [Sample(finish_reason="length")] * (len(self.prompts) * request.samples)
        if not (request.scores_prompt or self._draws()):
            return [ScoredPrompt(vocabulary, prompt, None) for prompt in self.prompts], empty
        is_echoed = request.echo and request.logprobs is not None
        scores_all = is_echoed or request.prompt_logprobs is not None
        spans = [
            named.span(request, prompt, scores_all)._replace(draws=self._draws())
            async for prompt in paced(self.prompts)
        ]
        results = await self.binding.score(spans, self.top)
        self.scorer_cached = sum(result.cached_tokens for result in results)
        scored, drawn = [], []
        async for prompt, result in paced(zip(self.prompts, results, strict=True)):
            scored.append(ScoredPrompt(vocabulary, prompt, result))
            for entry in result.drawn.entries():
                drawn.append(sample := from_scorer(vocabulary, entry))
                if request.logprob_token_ids:
                    filler = GapFiller(self.binding, prompt, request, top=1)
                    sample.contents = await filler.fill_reply(of_contents(sample.contents))
        return scored, drawn or empty

    def _draws(self) -> Draws | None:
        """The random numbers with which the scorer samples one prompt's next token, if it does."""
        request = self.request
        if self.generator or request.max_tokens == 0:
            return None
        uniforms = (random.Random(request.seed_of(n)).random() for n in range(request.samples))
        temperature = 1.0 if request.temperature is None else request.temperature
        return Draws(temperature, tuple(uniforms), self.binding.vocabulary.suppressed)

    def arrays(self, sample: Sample, prompt: ScoredPrompt) -> Columns:
        """The `logprobs` of generated tokens. With `echo`, their offsets follow the prompt's."""
        asked, contents = self.request.logprob_token_ids, sample.contents
        top = len(asked) + 1 if asked else self.request.logprobs or 0
        start = len(prompt.text) if self.request.echo else 0
        offsets = [start + offset for offset in sample.offsets]
        columns = logprobs.arrays(list(map(to_entry, contents)), offsets, self.key, top)
        if not self.request.echo:  # clients of llama-server read this instead of the arrays
            columns["content"] = [c | {"top_logprobs": c["top_logprobs"][:top]} for c in contents]
        return columns

    def usage(self, samples: list[Sample]) -> Json:
        cached = self.scorer_cached
        if self.generator and not self.request.scores_prompt:
            firsts = samples[:: self.request.samples]
            cached = sum((sample.timings or {}).get("cache_n", 0) for sample in firsts)
        generated = sum(sample.tokens_generated for sample in samples)
        return envelope.usage(sum(prompt.length for prompt in self.prompts), generated, cached)


async def _generator(
    exchange: Exchange, binding: Binding, request: CompletionRequest, is_fim: bool
) -> Generator | None:
    """None if nothing is generated, or only one token after a prompt that the scorer decodes."""
    fields = (await exchange.body()).fields
    is_plain = all(fields.get(name) in (None, *neutral) for name, neutral in _NEUTRAL.items())
    decodes = request.scores_prompt or (request.logprob_token_ids and not exchange.state.upstream)
    if request.max_tokens == 0 or (request.max_tokens == 1 and is_plain and decodes):
        return None
    # best_of ranks the samples by their scores, and a stream needs scores to find its hidden ids.
    needs_scores = request.samples > request.n or (request.stream and request.return_token_ids)
    top = max(request.logprobs or 0, 1) if request.logprobs is not None or needs_scores else 0
    return Generator(exchange.upstream, binding, request, fields, top, is_fim)
