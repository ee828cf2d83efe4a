"""The chat prompts of a harness's tasks. They are those of lm-eval's `hf`, except before choices.

A harness asks for a prompt before it says what the prompt is for. So each prompt has the template's
defaults, which suit generation, and keeps its chat, to be rendered again if choices follow it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scorer.errors import InputError
from scorer.text import templates, thinking
from scorer.text.templates import Chat, Message


class ChatPrompt(str):
    """lm-eval's cache of requests pickles this, so the chat comes back with the text."""

    chat: Chat


@dataclass
class ChatFormat:
    template: str | None
    special_tokens: Mapping[str, str | None]
    variables: dict[str, Any]

    @property
    def choice_variables(self) -> Mapping[str, Any]:
        return thinking.turned_off(Chat([], variables=self.variables)).variables

    def require(self) -> str:
        if not self.template:
            raise InputError(
                "this model has no chat template, so it is probably a base model: leave out "
                "--apply_chat_template, or name a Jinja file in the model argument chat_template"
            )
        return templates.require(self.template)

    def render(self, messages: list[Message], add_generation_prompt: bool) -> ChatPrompt:
        """Without a generation prompt, the last message begins the answer, and is left open."""
        try:
            return self._render([*map(dict, messages)], add_generation_prompt)
        except InputError:
            if [message["role"] for message in messages[:2]] != ["system", "user"]:
                raise
        # The template takes no system turn. `hf` leaves it out, and with it a task's description.
        system, first, *others = map(dict, messages)
        first["content"] = f"{system['content'].rstrip()}\n\n{first['content']}"
        return self._render([first, *others], add_generation_prompt)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> ChatPrompt:
        chat = Chat(messages, add_generation_prompt, not add_generation_prompt, self.variables)
        prompt = ChatPrompt(templates.render(self.require(), self.special_tokens, chat))
        prompt.chat = chat
        return prompt

    def for_choices(self, context: str) -> str:
        """The prompt after which choices are scored, in place of this one."""
        if thinking.is_on(self.variables):
            return str(context)
        if not isinstance(context, ChatPrompt):
            if self._would_think(context):
                raise InputError(
                    "this task changes the chat's prompt, which ends where the model would think, "
                    "so its choices would be scored as reasoning. Pass enable_thinking=False in "
                    "the model's arguments, or a template whose prompt ends where the answer starts"
                )
            return context
        try:
            return thinking.render(self.template, self.special_tokens, context.chat)
        except thinking.WouldThink:
            raise InputError(
                "this chat template opens a thinking block and cannot turn it off, so choices "
                "would be scored as reasoning. Use a task that generates, with think_end_token, or "
                "name a template that closes the block in the model argument chat_template"
            ) from None

    def _would_think(self, context: str) -> bool:
        """Whether a text holds a generation prompt that choices must not follow."""
        given = self.template, self.special_tokens, self.variables
        header = thinking.headers(*given, off=False)[0]
        if not (header and context.endswith(header)):
            return False
        direct = thinking.headers(*given)
        return thinking.ends_in_thinking(header) or header != direct[0] + thinking.missing(direct)
