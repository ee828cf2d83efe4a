"""Turns `messages` into the text that is scored or tokenized."""

import orjson

from proxy.http.errors import UpstreamError
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from proxy.routes.images import ImageReader
from scorer.errors import InputError
from scorer.text import templates, thinking
from scorer.text.probes import MarkedChat
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer


class Renderer:
    """Serves one request. llama-server renders where it can, since a chat gets that prompt."""

    def __init__(self, exchange: Exchange, binding: Binding) -> None:
        self.exchange, self.binding = exchange, binding
        self._template = binding.served.chat_template(binding.vocabulary)
        self._lost: dict[bytes, list[str]] = {}  # by probe
        self._headers: dict[bytes, tuple[str, str]] = {}  # by the template's variables
        self._images = ImageReader(exchange, binding)

    async def marked(self, chat: Chat) -> Chat:
        """The chat with a marker in place of each image, which the other methods need."""
        return chat._replace(messages=await self._images.marked(chat.messages))

    async def up_to_answer(self, chat: Chat) -> str:
        """The prompt after which choices are scored, with thinking off."""
        text = await self.as_served(thinking.turned_off(chat))
        if (key := orjson.dumps(chat.variables)) not in self._headers:
            apply = self.binding.model.apply
            self._headers[key] = await apply(_headers, self._template, chat._replace(messages=[]))
        return thinking.finished(text, chat, self._headers[key])

    async def as_served(self, chat: Chat) -> str:
        props, template = self.binding.served.props, self._template
        # Whatever a request says, llama-server leaves the last message open if and only if it is
        # the assistant's. For the other two cases we run llama-server's template ourselves.
        if self.exchange.state.upstream and chat.stays_open == chat.ends_with_assistant:
            if props.has_fallback_template:
                templates.require(template)
            text = await self._ask_server(chat)
            if not await self.lost_by_server(chat):
                return text
        templates.require(props.chat_template or template)
        return await self.binding.model.apply(_render, template, chat)

    async def lost_by_server(self, chat: Chat) -> list[str]:
        probe = MarkedChat.of(chat.messages, chat.variables.get("tools"), calls=True)
        variables = dict(chat.variables) | ({"tools": probe.tools} if probe.tools else {})
        marked = chat._replace(messages=probe.messages, variables=variables)
        if (key := orjson.dumps([*marked])) not in self._lost:
            try:
                self._lost[key] = probe.lost(await self._ask_server(marked))
            except InputError:  # the template demands exact values
                self._lost[key] = []
        return self._lost[key]

    async def _ask_server(self, chat: Chat) -> str:
        variables = dict(chat.variables)
        given = {
            "messages": chat.messages,
            "tools": variables.pop("tools", None),
            "chat_template_kwargs": variables,
            # Said outright, since the server may run with --no-prefill-assistant.
            "continue_final_message": chat.stays_open or chat.continue_final_message,
            "add_generation_prompt": False if chat.stays_open else chat.add_generation_prompt,
        }
        fields = {name: value for name, value in given.items() if value is not None}
        try:
            reply = await self.exchange.upstream.json(
                "/apply-template", self.binding.caller, fields
            )
        except UpstreamError as error:
            if error.status not in (400, 500):  # it reports a template's own refusal as a 500
                raise
            cause = error.payload()["error"]["message"]
            reason = f"llama-server cannot render these messages: {cause}"
            raise InputError(reason, "messages") from None
        text: str = reply["prompt"]
        # llama-server removes the template's own BOS from the text, since its tokenizer adds one.
        vocabulary = self.binding.vocabulary
        bos = vocabulary.spelling(vocabulary.bos) or ""
        is_cut = vocabulary.asks_for_bos and "bos_token" in (self._template or "")
        return bos + text if is_cut and not text.startswith(bos) else text


def _render(tokenizer: Tokenizer, template: str | None, chat: Chat) -> str:
    special_tokens = templates.special_tokens_of(tokenizer.vocabulary)
    return templates.render(template, special_tokens, chat, checks_tools=True)


def _headers(tokenizer: Tokenizer, template: str | None, chat: Chat) -> tuple[str, str]:
    special_tokens = templates.special_tokens_of(tokenizer.vocabulary)
    return thinking.headers(template, special_tokens, chat.variables)
