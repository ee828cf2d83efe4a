"""Has llama-server's /completion generate from our token ids, with one request for each sample."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import replace

from proxy.generation import alignment
from proxy.generation.backlog import Backlog
from proxy.generation.candidates import MIN_TOP_K
from proxy.generation.gaps import GapFiller
from proxy.generation.sample import Sample, without_cut_character
from proxy.generation.stream import CompletionReader
from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import GeneratingRequest
from proxy.models.binding import Binding
from proxy.upstream.client import Upstream
from scorer.text.prompts import Prompt

ENDED_EARLY = "llama-server ended its stream before the text was finished"
# Fields that we act on ourselves, or that would change the shape of /completion's reply.
_NOT_FORWARDED = {
    *("best_of", "echo", "input_extra", "logprobs", "max_completion_tokens", "max_tokens"),
    *("messages", "n", "n_cmpl", "n_predict", "n_probs", "post_sampling_probs", "prompt"),
    *("response_fields", "return_progress", "seed", "stream_options", "suffix", "top_logprobs"),
    "prompt_logprob_token_ids",
}


def native_fields(fields: Json) -> Json:
    """The fields of a client's request that go on to /completion."""
    return {k: v for k, v in fields.items() if k not in _NOT_FORWARDED and v is not None}


class Generator:
    """`top` is the number of alternatives to get, and 0 if no scores are wanted."""

    def __init__(
        self,
        upstream: Upstream,
        binding: Binding,
        request: GeneratingRequest,
        fields: Json,
        top: int,
        fim: bool,
    ) -> None:
        self._upstream, self._binding, self._request, self._top = upstream, binding, request, top
        self._slots = asyncio.Semaphore(binding.served.props.slots)
        self._fields = native_fields(fields) | {"return_tokens": True, "stop": request.stop}
        if request.max_tokens is not None:
            self._fields["n_predict"] = request.max_tokens
        self._vocabulary = vocabulary = binding.vocabulary
        if vocabulary.is_recurrent and (request.n > 1 or request.max_tokens == 1):
            # Build 9222 aborts if such a model gets a prompt again after a reply of one token.
            self._fields["cache_prompt"] = False
        self._fim_ends = ends = binding.served.infill.tokens(vocabulary).end_tokens() if fim else []
        # llama-server does not stop at FIM tokens that only our settings name, so we spell them.
        if texts := [vocabulary.spelling(t) for t in ends if t not in vocabulary.end_tokens]:
            self._fields |= {"stop": [*request.stop, *texts], "preserved_tokens": texts}

    def _body(self, prompt: Prompt, sample: int, stream: bool) -> Json:
        seed = self._request.seed_of(sample)
        seeded = {} if seed is None else {"seed": seed}
        top = max(self._top, MIN_TOP_K) if stream and self._top else self._top
        return self._fields | seeded | {"prompt": prompt.ids, "stream": stream, "n_probs": top}

    def _checked(self, reply: Json) -> Json:
        if max(reply["tokens"], default=0) >= len(self._vocabulary):
            raise ApiError(409, "llama-server generated a token that the scorer's model lacks")
        return reply

    async def native_reply(self, prompt: Prompt, sample: int) -> Json:
        async with self._slots:
            body, caller = self._body(prompt, sample, stream=False), self._binding.caller
            return self._checked(await self._upstream.json("/completion", caller, body))

    async def generate(self, prompt: Prompt, sample: int) -> Sample:
        vocabulary, reply = self._vocabulary, await self.native_reply(prompt, sample)
        tokens, contents = reply["tokens"], reply.get("completion_probabilities", [])
        result = Sample(without_cut_character(vocabulary, reply["content"], tokens))
        if tokens and tokens[-1] in self._fim_ends:  # llama-server spells it out under --special
            result.text = result.text.removesuffix(vocabulary.spelling(tokens[-1]) or "")
        filler = GapFiller(self._binding, prompt, self._request, self._top)
        contents = await filler.fill_reply(alignment.of_reply(vocabulary, tokens, contents))
        result.set_entries(vocabulary, contents)
        result.finish(reply, len(tokens))
        return result

    async def stream(self, prompt: Prompt, sample: int) -> AsyncIterator[Sample]:
        """The parts of one sample. The first is empty: it says that llama-server has accepted."""
        body, caller = self._body(prompt, sample, stream=True), self._binding.caller
        reader = CompletionReader(self._vocabulary, self._fim_ends, self._request.stop)
        filler, part = GapFiller(self._binding, prompt, self._request, self._top), Sample()
        async with self._slots, self._upstream.call("/completion", caller, body) as response:
            yield Sample()
            with closing(Backlog[Sample](filler)) as backlog:
                async for event in self._upstream.events(response):
                    if event is None or not (taken := reader.take(self._checked(event))):
                        continue
                    group, part = taken
                    for ready, contents in await backlog.push(group, part):
                        ready.set_entries(self._vocabulary, contents)
                        if ready is not part:  # these entries are late, and their text has gone
                            yield replace(ready, text="")
                    if event["stop"]:
                        # Some builds count all of the last draft, even past the end of the text.
                        count = filler.count if filler.knows_all_ids else event["tokens_predicted"]
                        part.finish(event, count)
                    yield replace(part)  # a copy, since its entries may be set while it is queued
        if not part.finish_reason:
            raise ApiError(502, ENDED_EARLY)
