"""A model's chat template, applied as lm-eval's `hf` applies it."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from proxy.harness.target import warning_once
from scorer import InputError
from scorer.text import templates
from scorer.text.templates import Chat, Message, TemplateRefusal

log = logging.getLogger(__name__)

_THINKING_TAGS = {
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
_XML_THINKING_TAG = re.compile(r"</((?:\w+[:|])?think\w*)>")  # </think>, </seed:think>


@dataclass
class ChatFormat:
    template: str | None
    special_tokens: Mapping[str, str | None]
    variables: dict[str, Any]

    def require(self) -> str:
        if not self.template:
            raise InputError(
                "this model has no chat template, so it is probably a base model: leave out "
                "--apply_chat_template, or name a Jinja file in the model argument chat_template"
            )
        return templates.require(self.template)

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        """Without a generation prompt, the last message begins the answer, and is left open."""
        try:
            return self._render(messages, add_generation_prompt)
        except TemplateRefusal as refusal:
            others = [message for message in messages if message["role"] != "system"]
            if len(others) == len(messages):
                raise
            text = self._render(others, add_generation_prompt)
            warning_once(log, f"the system turn is left out, as `hf` does, since {refusal}")
            return text

    def _render(self, messages: list[Message], add_generation_prompt: bool, **changes: Any) -> str:
        variables = self.variables | changes
        chat = Chat(messages, add_generation_prompt, not add_generation_prompt, variables)
        return templates.render(self.require(), self.special_tokens, chat)

    def warn_of_thinking(self, contexts: Iterable[str]) -> None:
        """Warns once if choices are scored at a point where the model would be thinking."""
        probe: list[Message] = [{"role": "user", "content": "?"}]
        try:  # what the template puts after a question, as it is and with thinking turned off
            header = self._render(probe, True).rpartition("?")[2]
            direct = self._render(probe, True, enable_thinking=False).rpartition("?")[2]
        except InputError:
            return
        cure = "use a task that generates, with think_end_token"
        if direct != header and not self._is_thinking(direct):
            cure = "pass enable_thinking=False in --model_args"
        closes = any(end in direct and end not in header for end in self._tags().values())
        for context in contexts:
            if header in context and self._is_thinking(context):
                problem = "inside an open thinking block"
            elif closes and context.endswith(header):
                problem = "where this model would begin to think"
            else:
                continue
            log.warning("choices are scored %s, so they will mislead; %s", problem, cure)
            return

    def _tags(self) -> dict[str, str]:
        """The tags that open a thinking block in this template, each with its closing tag."""
        source = self.template or ""
        known = {start: end for start, end in _THINKING_TAGS.items() if start in source}
        return known | {f"<{name}>": f"</{name}>" for name in _XML_THINKING_TAG.findall(source)}

    def _is_thinking(self, text: str) -> bool:
        return any(text.rfind(start) > text.rfind(end) for start, end in self._tags().items())
