"""A prompt's template with blanks for users' text, which stays text whatever it spells."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scorer.text import templates, thinking
from scorer.text.markup import Markup
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer


@dataclass
class Form:
    """`source` is Jinja, and `name` is what an error calls it.

    With `as_turn`, the filled form is a user's message, and the prompt is that chat up to its
    answer. `variables` are the chat template's.
    """

    source: str
    name: str
    chat_template: str | None
    as_turn: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    _markup: Markup | None = None


def fill(tokenizer: Tokenizer, form: Form, values: Mapping[str, Any]) -> str:
    """The prompt for a `Question` that `is_escaped`.

    A template that prints a missing or null value fails, since its prompt would have a hole.
    """
    vocabulary = tokenizer.vocabulary
    markup = form._markup = form._markup or Markup(vocabulary, [form.source, form.chat_template])
    special_tokens = templates.special_tokens_of(vocabulary)
    constants = {name: text or "" for name, text in special_tokens.items()}

    def render(change: Callable[[str], str]) -> str:
        text = templates.run(form.source, constants | _changed(values, change), form.name, True)
        if not form.as_turn:
            return text
        chat = Chat([{"role": "user", "content": text}], variables=form.variables)
        return thinking.render(form.chat_template, special_tokens, chat)

    prompt = render(markup.escape)
    if _changed(values, markup.harmless) != values:
        markup.check(prompt, render(markup.harmless))
    return prompt


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {change(str(name)): _changed(member, change) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_changed(member, change) for member in value]
    if isinstance(value, str):
        return change(value)
    return value if value is None or isinstance(value, int | float) else change(str(value))
