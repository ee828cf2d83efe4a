"""A chat request, and the prompt that llama-server makes of it."""

import random
from collections.abc import Sequence
from typing import Any, cast

from proxy.generation.ending import find_end_token
from proxy.generation.gaps import GapFiller
from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import ChatRequest
from proxy.models.binding import Binding
from proxy.replies import named
from proxy.routes.exchange import Exchange
from proxy.routes.images import ImageReader
from proxy.upstream.contents import Content
from scorer.server.images import ImagePrompts
from scorer.tasks import Once
from scorer.text import prompts
from scorer.text.prompts import Prompt

# Asked for `verbose`, newer builds add /completion's form of the reply under this key. Only there
# does a chat list all its token ids, and the stop string that ended it.
VERBOSE = "__verbose"


class Conversation:
    def __init__(self, exchange: Exchange, request: ChatRequest, fields: Json) -> None:
        self.exchange, self.request = exchange, request
        # llama-server refuses the first two in a stream with tools, so we ask by `n_probs` instead.
        ours = ("logprobs", "top_logprobs", "field_logprobs", named.FIELD)
        self.fields = {k: v for k, v in fields.items() if k not in ours}
        is_listed = request.logprobs and not request.logprob_token_ids
        self.top = max(request.top_logprobs, 1) if is_listed else 1
        self.prompt_tokens: int | None = None  # as llama-server counted them, once it has answered
        self._seed = random.getrandbits(31)
        self._binding: Once[Binding] = Once()
        self._prompt: Once[Prompt] = Once()
        self._images: ImageReader | None = None
        self._marked: Once[Sequence[Any]] = Once()

    async def check(self) -> None:
        """Refuses a request that is past a limit, before anything is generated."""
        request, bounds = self.request, self.exchange.state.settings.limits
        limits.check(bounds, "samples", request.n, "n")
        if request.logprob_token_ids or request.asks_about_prompt:
            vocabulary = (await self.binding()).vocabulary
            limits.check_scores(bounds, request, vocabulary)
            named.check(bounds, request, vocabulary)
        if request.needs_scorer and request.has_media:
            await self.marked_messages()
            assert self._images
            self.fields["messages"] = self._images.as_read(request.messages)

    async def marked_messages(self) -> Sequence[Any]:
        """The messages with a marker in place of each image."""

        async def read() -> Sequence[Any]:
            as_sent = not self.request.needs_scorer
            self._images = ImageReader(self.exchange, await self.binding(), as_sent)
            return await self._images.marked(self.request.messages)

        return await self._marked.get(read)

    def asking_for(self, top: int) -> Json:
        """The body that asks llama-server for this chat, with `top` alternatives for each token."""
        return self.fields | {"n_probs": top, "post_sampling_probs": False, "verbose": True}

    async def seed_of(self, sample: int) -> int:
        """If the client gave none, we choose one, so that a sample can be generated again."""
        if (seed := self.request.seed_of(sample)) is not None:
            return seed
        default = (await self.exchange.admit()).seed
        return (self._seed if default is None else default) + sample

    def take_verbose(self, reply: Json) -> Json:
        """Takes the `VERBOSE` part out of a reply or chunk. It stays if the client asked for it."""
        return (reply.get if self.fields.get("verbose") else reply.pop)(VERBOSE, None) or {}

    async def binding(self) -> Binding:
        """Made on first use, since a reply without gaps needs no model on our side."""
        return await self._binding.get(lambda: self.exchange.bind(self.request))

    async def served_prompt(self) -> Prompt:
        """The messages as llama-server renders and tokenizes them."""
        return await self._prompt.get(self._render)

    async def _render(self) -> Prompt:
        binding, upstream = await self.binding(), self.exchange.upstream
        fields = self.fields | {"messages": await self.marked_messages()}
        text = (await upstream.json("/apply-template", binding.caller, fields))["prompt"]
        body, bos = {"content": text, "add_special": True}, binding.vocabulary.bos
        if self.request.has_media:
            start = bos if binding.vocabulary.asks_for_bos else None
            ids = await binding.model.apply(prompts.encode, text, start)
        else:
            ids = (await upstream.json("/tokenize", binding.caller, body))["tokens"]
        spells_bos = text.startswith(binding.vocabulary.spelling(bos) or "")
        return Prompt(ids, added=int(ids[:1] == [bos] and not spells_bos))

    async def checked_prompt(self) -> Prompt:
        """The served prompt, after a check of its length against that in llama-server's reply."""
        prompt = await self.served_prompt()
        if self.request.has_media and self.prompt_tokens is not None:
            (await self.binding()).expect_added_positions(self.prompt_tokens - prompt.length)
        elif self.prompt_tokens != prompt.length:
            raise ApiError(
                409,
                f"llama-server made {self.prompt_tokens} tokens of these messages and scoreproxy "
                f"{prompt.length}; score the rendered text on /v1/completions instead",
            )
        return prompt

    def filler(self) -> GapFiller:
        prompt = None if self.request.has_audio_or_video else self.checked_prompt
        return GapFiller(self.binding, prompt, self.request, self.top, self._end_token)

    async def _end_token(self, binding: Binding, ids: list[int]) -> Content | None:
        upstream, prompt = self.exchange.upstream, cast(object, ids)
        if self._images and self.request.has_media:
            served = upstream.api(binding.caller.model), binding.served.props, binding.vocabulary
            if not (
                prompt := await ImagePrompts(*served, self._images.by_token(), {}).spelled(ids)
            ):
                return None
        length = len(ids) + (self.prompt_tokens or 0) - (await self.served_prompt()).length
        return await find_end_token(upstream, self.fields, self.top, binding, prompt, length)

    def describe(self, choice: Json, contents: list[Content]) -> None:
        """Sets a choice's `logprobs` and `token_ids`, as far as the request asks for them."""
        if self.request.logprobs:
            choice["logprobs"] = {"content": [self._as_asked(content) for content in contents]}
        else:
            choice.pop("logprobs", None)
        if self.request.return_token_ids:
            choice["token_ids"] = [content["id"] for content in contents]

    def _as_asked(self, content: Content) -> Content:
        shown = None if self.request.logprob_token_ids else self.request.top_logprobs
        entries = [content, *content["top_logprobs"][:shown]]
        if self.request.return_tokens_as_token_ids and content["id"] is not None:
            entries = [entry | {"token": f"token_id:{entry['id']}"} for entry in entries]
        return dict(entries[0], top_logprobs=entries[1:])
