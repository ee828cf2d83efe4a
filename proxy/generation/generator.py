"""Has llama-server generate from our token ids, one request for each sample."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import aiohttp

from proxy.generation import alignment
from proxy.generation.backlog import Backlog
from proxy.generation.gaps import GapFiller
from proxy.generation.readings import EVIDENCE
from proxy.generation.sample import Sample, offsets_in, without_cut_character
from proxy.generation.stream import Placed, StreamReader
from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import GeneratingRequest
from proxy.models.binding import Binding
from proxy.upstream.client import Upstream
from proxy.upstream.contents import unscored
from scorer.text.prompts import Prompt

# Fields that we act on, or that would change the shape of the native reply.
_NOT_FORWARDED = frozenset(
    {
        *("best_of", "echo", "input_extra", "logprobs", "max_completion_tokens", "max_tokens"),
        *("messages", "n", "n_cmpl", "n_predict", "n_probs", "post_sampling_probs", "prompt"),
        *("response_fields", "return_progress", "seed", "stream_options", "suffix", "top_logprobs"),
    }
)


def native_fields(fields: Json) -> Json:
    """What llama-server's native route may see of a client's request."""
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
        self._binding = binding
        self._upstream = upstream
        self._request = request
        self._top = top
        self._slots = asyncio.Semaphore(binding.served.props.slots)
        self._fields = native_fields(fields) | {"return_tokens": True, "stop": request.stop}
        if request.max_tokens is not None:
            self._fields["n_predict"] = request.max_tokens
        vocabulary = binding.vocabulary
        self._end_tokens = binding.served.infill.tokens(vocabulary).end_tokens() if fim else []
        # llama-server stops at the tokens that libllama found, but not at those from a setting.
        if unknown := [
            vocabulary.spelling(t) for t in self._end_tokens if t not in vocabulary.end_tokens
        ]:
            self._fields |= {"stop": [*request.stop, *unknown], "preserved_tokens": unknown}

    def _body(self, prompt: Prompt, sample: int, stream: bool) -> Json:
        seed = self._request.seed_of(sample)
        seeded = {} if seed is None else {"seed": seed}
        top = max(self._top, EVIDENCE) if stream and self._top else self._top
        return self._fields | seeded | {"prompt": prompt.ids, "stream": stream, "n_probs": top}

    def _filler(self, prompt: Prompt) -> GapFiller:
        return GapFiller.after(prompt, self._binding, self._request, self._top)

    async def native_reply(self, prompt: Prompt, sample: int) -> Json:
        async with self._slots:
            body = self._body(prompt, sample, stream=False)
            reply: Json = await self._upstream.json("/completion", self._binding.caller, body)
        _check_ids(reply["tokens"], len(self._binding.vocabulary))
        return reply

    async def generate(self, prompt: Prompt, sample: int) -> Sample:
        vocabulary = self._binding.vocabulary
        reply = await self.native_reply(prompt, sample)
        tokens, contents = reply["tokens"], reply.get("completion_probabilities", [])
        text = without_cut_character(vocabulary, reply["content"], tokens)
        if tokens and tokens[-1] in self._end_tokens:  # spelled out only under --special
            text = text.removesuffix(vocabulary.spelling(tokens[-1]) or "")
        if self._top:
            run = alignment.of_reply(vocabulary, tokens, contents)
            contents = await self._filler(prompt).fill_reply(run)
        else:
            contents = [unscored(token, vocabulary.generated_piece(token)) for token in tokens]
        offsets = offsets_in(vocabulary, text, contents)
        return Sample(text, contents, offsets).finish(reply, len(tokens))

    @asynccontextmanager
    async def stream(self, prompt: Prompt, sample: int) -> AsyncIterator[AsyncIterator[Sample]]:
        """Entered once llama-server has accepted the request."""
        body = self._body(prompt, sample, stream=True)
        async with self._slots, self._upstream.call("/completion", self._binding.caller, body) as r:
            with closing(Backlog[Placed](self._filler(prompt))) as backlog:
                yield self._samples(r, backlog)

    async def _samples(
        self, response: aiohttp.ClientResponse, backlog: Backlog[Placed]
    ) -> AsyncIterator[Sample]:
        vocabulary = self._binding.vocabulary
        reader = StreamReader(vocabulary, self._end_tokens, self._request.stop)
        async for event in self._upstream.events(response):
            if event is None:
                continue
            _check_ids(event["tokens"], len(vocabulary))
            if (taken := reader.take(event)) is None:
                continue
            run, placed = taken
            late, contents = await backlog.push(run, placed)
            for earlier, entries in late:
                yield Sample("", entries, earlier.offsets(vocabulary, entries))
            sample = Sample(placed.text, contents, placed.offsets(vocabulary, contents))
            if event["stop"]:
                # Some builds count the whole last draft, even past the token that ended the text.
                filler = backlog.filler
                count = filler.count if filler.knows_all_ids else event["tokens_predicted"]
                sample.finish(event, count)
            yield sample
        if not reader.finished:
            raise ApiError(502, "llama-server ended its stream before the text was finished")


def _check_ids(tokens: list[Any], vocabulary: int) -> None:
    if max(tokens, default=0) >= vocabulary:
        raise ApiError(409, "llama-server generated a token that the scorer's model lacks")
