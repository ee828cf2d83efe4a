"""Prompts that have a chat model answer a multiple-choice question with one label."""

import string
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scorer.errors import InputError, about_item
from scorer.text import labels, prompts, templates, thinking
from scorer.text.labels import Plan, Question
from scorer.text.markup import Markup
from scorer.text.prompts import Framing
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer


class Decision(NamedTuple):
    instructions: str
    options: dict[str, str]  # each label with its description, which may be empty
    request: str  # how to answer

    @classmethod
    def choice(cls, instructions: str, options: Sequence[str]) -> "Decision":
        letters = string.ascii_uppercase
        if len(options) <= len(letters):
            lettered = dict(zip(letters, options, strict=False))
            return cls(instructions, lettered, "Answer with the letter of one option only.")
        numbered = {str(number): text for number, text in enumerate(options, 1)}
        return cls(instructions, numbered, "Answer with the number of one option only.")

    @classmethod
    def score(cls, instructions: str, levels: Sequence[str]) -> "Decision":
        numbered = {str(number): text for number, text in enumerate(levels)}
        return cls(instructions, numbered, "Answer with the number of one level only.")

    @classmethod
    def yes_or_no(cls, instructions: str, yes: str, no: str) -> "Decision":
        return cls(instructions, {"Yes": yes, "No": no}, "Answer Yes or No only.")

    def message(self, state: str) -> str:
        """The state comes first, so that all the questions about it share its KV."""
        listed = "\n".join(f"{label}: {text}" for label, text in self.options.items() if text)
        return "\n\n".join(filter(None, [state, self.instructions, listed, self.request]))


def plan(
    tokenizer: Tokenizer,
    framing: Framing,
    template: str,
    variables: Mapping[str, Any],
    state: str,
    decisions: Sequence[Decision],
) -> tuple[list[Plan], set[int]]:
    """Also returns the markup tokens that can open a part of a reply, such as `<think>`."""
    markup, start = Markup(tokenizer.vocabulary, [template]), uuid.uuid4().hex

    def render(message: str) -> str:
        # A generation prompt may leave reasoning open, or end before a channel's header. A finished
        # reply shows all that the template puts before an answer.
        messages = [{"role": "user", "content": message}, {"role": "assistant", "content": start}]
        chat = thinking.turned_off(Chat(messages, False, False, variables))
        before, found, _ = templates.render_one(tokenizer, template, chat).rpartition(start)
        if not found:
            raise InputError("the chat template drops the assistant's reply")
        return before

    prompts.check_sources(tokenizer.vocabulary, framing, [state], "state")
    harmless, questions, size = render("message"), [], 0
    for index, decision in enumerate(decisions):
        with about_item(index):
            prompt = render(markup.escape(decision.message(state)))
            markup.check(prompt, harmless)
        prompts.check_size(framing, size := size + len(prompt))
        questions.append(Question([prompt], list(decision.options), is_escaped=True))
    openers = markup.tokens - tokenizer.vocabulary.end_tokens
    return labels.plan(tokenizer, framing, questions), openers
