"""A chat request, and the prompt that llama-server makes of it."""

import random
from functools import partial

from proxy.generation.ending import find_end_token
from proxy.generation.gaps import GapFiller
from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import ChatRequest
from proxy.models.binding import Binding
from proxy.replies import named
from proxy.routes.exchange import Exchange
from proxy.upstream.contents import Content
from scorer.tasks import Once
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

    async def check(self) -> None:
        """Refuses a request that is past a limit, before anything is generated."""
        request, bounds = self.request, self.exchange.state.settings.limits
        limits.check(bounds, "samples", request.n, "n")
        if request.logprob_token_ids or request.asks_about_prompt:
            vocabulary = (await self.binding()).vocabulary
            limits.check_scores(bounds, request, vocabulary)
            named.check(bounds, request, vocabulary)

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
        text = (await upstream.json("/apply-template", binding.caller, self.fields))["prompt"]
        body, bos = {"content": text, "add_special": True}, binding.vocabulary.bos
        ids = (await upstream.json("/tokenize", binding.caller, body))["tokens"]
        spells_bos = text.startswith(binding.vocabulary.spelling(bos) or "")
        return Prompt(ids, added=int(ids[:1] == [bos] and not spells_bos))

    async def checked_prompt(self) -> Prompt:
        """The served prompt, after a check of its length against that in llama-server's reply."""
        prompt = await self.served_prompt()
        if self.prompt_tokens != prompt.length:
            raise ApiError(
                409,
                f"llama-server made {self.prompt_tokens} tokens of these messages and scoreproxy "
                f"{prompt.length}; score the rendered text on /v1/completions instead",
            )
        return prompt

    def filler(self) -> GapFiller:
        end_token = partial(find_end_token, self.exchange.upstream, self.fields, self.top)
        prompt = None if self.request.has_media else self.checked_prompt
        return GapFiller(self.binding, prompt, self.request, self.top, end_token)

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
