"""What plain and streamed completions share: the prompts, and who scores and who generates."""

import random
from dataclasses import dataclass
from typing import Any

from proxy.generation import alignment
from proxy.generation import sample as samples
from proxy.generation.gaps import GapFiller
from proxy.generation.generator import Generator
from proxy.generation.sample import Sample
from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.http.schemas import CompletionRequest
from proxy.models.binding import Binding
from proxy.replies import envelope, logprobs
from proxy.replies.logprobs import Columns, Key, ScoredPrompt
from proxy.routes.exchange import Exchange
from proxy.upstream.contents import to_entry
from scorer.text import fim, prompts
from scorer.text.prompts import Prompt
from scorer.work import Draws

# Each sampling field, with the values at which it does nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_p", "typical_p", "repeat_penalty", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "mirostat"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range", "ignore_eos"), (0,)),
    **dict.fromkeys(("top_k", "top_n_sigma"), (0, -1)),
    **dict.fromkeys(("stop", "logit_bias", "grammar", "samplers"), ("", [], {})),
    "adaptive_target": (-1,),
    "json_schema": (),
}


def _samples_plainly(fields: Json) -> bool:
    return all(fields.get(name) in (None, *neutral) for name, neutral in _NEUTRAL.items())


@dataclass
class Completion:
    binding: Binding
    request: CompletionRequest
    prompts: list[Prompt]
    head: Json
    generator: Generator | None  # None where the scorer answers alone
    scorer_cached: int = 0

    @classmethod
    async def prepare(cls, exchange: Exchange, request: CompletionRequest) -> "Completion":
        bounds = exchange.state.settings.limits
        limits.check(bounds, "samples", request.samples, "best_of" if request.best_of else "n")
        limits.check(bounds, "prompts", len(request.prompt) * request.samples, "prompt")
        limits.check(bounds, "logprobs", request.logprobs, "logprobs")
        binding = await exchange.bind(request)
        limits.check_scores(bounds, request, binding.vocabulary)
        fields = (await exchange.body()).fields

        model, framing, reserved = binding.model, binding.framing, int(request.max_tokens != 0)
        if request.echo or request.prompt_logprobs is not None:
            quota = limits.echoed_tokens(bounds, request.samples, _top(request, binding))
            framing = framing._replace(tokens=quota)
        if infill := await exchange.infill(binding, request):
            prepared = await model.apply(
                fim.prepare, framing, request.prompt, infill, reserved, "prompt"
            )
        else:
            prepared = await model.apply(
                prompts.prepare, framing, request.prompt, reserved, "prompt"
            )

        tokens = min(max(request.max_tokens or 0, 1), framing.max_length) * len(prepared)
        if request.echo or request.prompt_logprobs is not None:
            tokens += sum(prompt.length for prompt in prepared)
        widest = max(_top(request, binding), len(request.logprob_token_ids))
        limits.check_reply(bounds, tokens * request.samples, widest)

        one_plain_token = request.max_tokens == 1 and _samples_plainly(fields)
        names_alone = request.logprob_token_ids and exchange.state.upstream is None
        generator = None
        if request.max_tokens != 0 and not (
            one_plain_token and (request.scores_prompt or names_alone)
        ):
            scored = request.logprobs is not None or request.samples > request.n
            # The hidden ids of a stream are told by their scores.
            scored = scored or (request.stream and request.return_token_ids)
            top = max(request.logprobs or 0, 1) if scored else 0
            generator = Generator(exchange.upstream, binding, request, fields, top, bool(infill))
        return cls(binding, request, prepared, await envelope.head(binding), generator)

    async def score(self) -> list[tuple[ScoredPrompt, list[Sample]]]:
        """The scorer's part: each prompt, with its samples unless llama-server makes them."""
        request, vocabulary = self.request, self.binding.vocabulary
        nothing = [Sample(finish_reason="length")] * request.samples
        if not request.scores_prompt and (self.generator or request.max_tokens == 0):
            return [(ScoredPrompt(vocabulary, prompt, None), nothing) for prompt in self.prompts]
        spans = [
            prompt.span(1 if request.scores_prompt else prompt.length)._replace(draws=self._draws())
            async for prompt in paced(self.prompts)
        ]
        results = await self.binding.score(spans, _top(request, self.binding))
        self.scorer_cached = sum(result.cached_tokens for result in results)
        scored = []
        async for prompt, result in paced(zip(self.prompts, results, strict=True)):
            drawn = [samples.from_scorer(vocabulary, entry) for entry in result.drawn.entries()]
            for sample in drawn if request.logprob_token_ids else ():
                filler = GapFiller.after(prompt, self.binding, request, top=1)
                sample.contents = await filler.fill_reply(alignment.of_contents(sample.contents))
            scored.append((ScoredPrompt(vocabulary, prompt, result.scores), drawn or nothing))
        return scored

    def _draws(self) -> Draws | None:
        request = self.request
        if self.generator or request.max_tokens == 0:
            return None
        uniforms = (random.Random(request.seed_of(n)).random() for n in range(request.samples))
        temperature = 1.0 if request.temperature is None else request.temperature
        return Draws(temperature, tuple(uniforms), self.binding.vocabulary.suppressed)

    @property
    def key(self) -> Key:
        return logprobs.keys(self.binding.vocabulary, self.request.return_tokens_as_token_ids)

    @property
    def has_content(self) -> bool:
        return self.request.logprobs is not None and not self.request.echo

    def arrays(self, sample: Sample, shift: int) -> Columns:
        named, key = self.request.logprob_token_ids, self.key
        top = len(named) + 1 if named else self.request.logprobs or 0

        def key_if_known(token: int | None) -> str:
            return "" if token is None else key(token)

        entries = [to_entry(content) for content in sample.contents]
        offsets = [shift + offset for offset in sample.offsets]
        columns = logprobs.arrays(entries, offsets, key_if_known, top)
        if self.has_content:
            columns["content"] = [
                content | {"top_logprobs": content["top_logprobs"][:top]}
                for content in sample.contents
            ]
        return columns

    def usage(self, by_prompt: list[list[Sample]]) -> Json:
        generated = sum(sample.tokens_generated for group in by_prompt for sample in group)
        upstream_cached = sum(group[0].tokens_cached for group in by_prompt)
        cached = (
            self.scorer_cached
            if self.request.scores_prompt or not self.generator
            else upstream_cached
        )
        return envelope.usage(sum(prompt.length for prompt in self.prompts), generated, cached)


def _top(request: CompletionRequest, binding: Binding) -> int:
    return max(request.logprobs or 0, request.prompt_top(len(binding.vocabulary)) or 0)
