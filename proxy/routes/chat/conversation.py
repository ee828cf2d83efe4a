"""A chat request, and the prompt that llama-server makes of it."""

from dataclasses import dataclass

from proxy.generation import ending
from proxy.generation.gaps import GapFiller
from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import ChatRequest
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from proxy.upstream.contents import Content
from scorer.tasks import Once
from scorer.text.prompts import Prompt

VERBOSE = "__verbose"


@dataclass
class Conversation:
    exchange: Exchange
    request: ChatRequest
    fields: Json
    prompt_tokens: int | None = None  # as llama-server counted them, once it has answered

    def __post_init__(self) -> None:
        request = self.request
        is_listed = request.logprobs and not request.logprob_token_ids
        self.top = max(request.top_logprobs, 1) if is_listed else 1
        # llama-server refuses these beside tools on a stream. We ask by `n_probs`.
        self.fields = {
            k: v for k, v in self.fields.items() if k not in ("logprobs", "top_logprobs")
        }
        self._binding: Once[Binding] = Once()
        self._prompt: Once[Prompt] = Once()

    async def check(self) -> None:
        """Refuses, before anything is generated, what is past a limit."""
        request, bounds = self.request, self.exchange.state.settings.limits
        limits.check(bounds, "samples", request.n, "n")
        if request.logprob_token_ids or request.prompt_logprobs is not None:
            limits.check_scores(bounds, request, (await self.binding()).vocabulary)

    def asking_for(self, top: int) -> Json:
        """The body for llama-server. `verbose` appends its native reply, where it is honoured."""
        return self.fields | {"n_probs": top, "post_sampling_probs": False, "verbose": True}

    async def binding(self) -> Binding:
        """Opened late, since a reply with nothing missing needs no model on our side."""
        return await self._binding.get(lambda: self.exchange.bind(self.request))

    async def served_prompt(self) -> Prompt:
        return await self._prompt.get(self._render)

    async def _render(self) -> Prompt:
        binding = await self.binding()
        reply = await self.exchange.upstream.json("/apply-template", binding.caller, self.fields)
        text, vocabulary = reply["prompt"], binding.vocabulary
        body = {"content": text, "add_special": True}
        ids = (await self.exchange.upstream.json("/tokenize", binding.caller, body))["tokens"]
        spelled = text.startswith(vocabulary.spelling(vocabulary.bos) or "")
        return Prompt(ids, added=int(ids[:1] == [vocabulary.bos] and not spelled))

    async def checked_prompt(self) -> Prompt:
        """The served prompt, checked against the count in llama-server's reply."""
        prompt = await self.served_prompt()
        if self.prompt_tokens != prompt.length:
            raise ApiError(
                409,
                f"llama-server made {self.prompt_tokens} tokens of these messages and scoreproxy "
                f"{prompt.length}; score the rendered text on /v1/completions instead",
            )
        return prompt

    def filler(self) -> GapFiller:
        async def prompt() -> Prompt | None:
            return None if self.request.has_media else await self.checked_prompt()

        async def find_end_token(ids: list[int]) -> Content | None:
            upstream, binding = self.exchange.upstream, await self.binding()
            return await ending.find_end_token(upstream, binding, self.fields, self.top, ids)

        return GapFiller(self.binding, prompt, self.request, self.top, find_end_token)

    def describe(self, choice: Json, contents: list[Content]) -> None:
        """Gives a choice what the request asks to know about its tokens."""
        request = self.request
        shown = None if request.logprob_token_ids else request.top_logprobs

        if request.logprobs:
            entries = [c | {"top_logprobs": c["top_logprobs"][:shown]} for c in contents]
            if request.return_tokens_as_token_ids:
                entries = [_called_by_id(entry) for entry in entries]
            choice["logprobs"] = {"content": entries}
        else:
            choice.pop("logprobs", None)
        if request.return_token_ids:
            choice["token_ids"] = [content["id"] for content in contents]


def _called_by_id(content: Content) -> Content:
    changes: Content = {} if content["id"] is None else {"token": f"token_id:{content['id']}"}
    if "top_logprobs" in content:
        changes["top_logprobs"] = [_called_by_id(other) for other in content["top_logprobs"]]
    return content | changes
