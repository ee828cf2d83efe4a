"""A chat request, and the prompt that llama-server makes of it."""

from dataclasses import dataclass

from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.http.schemas import ChatRequest
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from scorer.tasks import Once
from scorer.text.prompts import Prompt


@dataclass
class Conversation:
    exchange: Exchange
    request: ChatRequest
    fields: Json

    def __post_init__(self) -> None:
        self.top = max(self.request.top_logprobs, 1) if self.request.logprobs else 1
        self._binding: Once[Binding] = Once()
        self._prompt: Once[Prompt] = Once()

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

    async def prompt_behind(self, reply: Json) -> Prompt:
        """The served prompt, checked against the count in llama-server's reply."""
        prompt, counted = await self.served_prompt(), reply["usage"]["prompt_tokens"]
        if counted != len(prompt.ids):
            raise ApiError(
                409,
                f"llama-server made {counted} tokens of these messages and scoreproxy "
                f"{len(prompt.ids)}; score the rendered text on /v1/completions instead",
            )
        return prompt

    def describe(self, choice: Json, tokens: list[int], contents: list[Json]) -> None:
        """Gives a choice what the request asks to know about its tokens."""
        request = self.request

        def named(content: Json) -> Json:
            by_id = request.return_tokens_as_token_ids
            return content | {"token": f"token_id:{content['id']}"} if by_id else content

        def entry(content: Json) -> Json:
            top = content["top_logprobs"][: request.top_logprobs]
            return named(content) | {"top_logprobs": [named(other) for other in top]}

        if request.logprobs:
            choice["logprobs"] = {"content": [entry(content) for content in contents]}
        else:
            choice.pop("logprobs", None)
        if request.return_token_ids:
            choice["token_ids"] = tokens
