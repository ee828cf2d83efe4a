"""Renders a chat up to the place where the answer starts, which is where choices are scored.

A thinking model's generation prompt leads into its reasoning, and a choice that is scored there
gets a number that means nothing. So, unless the user has turned thinking on:

1. The template's switches for thinking are turned off.
2. If the template writes more before a finished answer than in its generation prompt, that is
   added. gpt-oss writes the header of its final channel there, and Kimi K2 an empty block.
3. A prompt that still ends in an open thinking block is refused.

Generation, and a reply that is scored as a message, keep the template's defaults.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from scorer.errors import InputError
from scorer.text import templates
from scorer.text.templates import Chat, Message
from scorer.text.vocabulary import Tokenizer

SpecialTokens = Mapping[str, str | None]

# Each template reads at most two of these, and ignores the others.
_OFF = {"enable_thinking": False, "thinking": False, "reasoning": False, "thinking_budget": 0}
_TAG = re.compile(
    r"[<\[](?!/|\|END)[^<>\[\]\s]*think[^<>\[\]\s]*[>\]]"  # <think>, [THINK], <|START_THINKING|>
    r"|<\|channel>thought|analysis<\|message\|>|think<\|sep\|>|my reasoning steps:",
    re.IGNORECASE,
)
_REACH = 64  # characters in which a tag is looked for
_QUESTION, _ANSWER = "907100013317", "907100023317"


class WouldThink(InputError):
    """The prompt ends where the model would think, and the template has no switch for that."""


def is_on(variables: Mapping[str, Any]) -> bool:
    """Whether the user has asked for thinking."""
    return any(variables.get(name) for name in _OFF)


def turned_off(chat: Chat) -> Chat:
    """The chat with thinking off, unless the user has turned it on, or has begun the reasoning."""
    if is_on(chat.variables) or (chat.stays_open and _holds_reasoning(chat.messages[-1:])):
        return chat
    return chat._replace(variables=_OFF | dict(chat.variables))


def _holds_reasoning(messages: Sequence[Message]) -> bool:
    return any(
        "reasoning_content" in message or _TAG.search(str(message.get("content", ""))[:_REACH])
        for message in map(templates.normalised, messages)
    )


def render(template: str | None, special_tokens: SpecialTokens, chat: Chat) -> str:
    text = templates.render(template, special_tokens, turned_off(chat), checks_tools=True)
    return finished(text, chat, headers(template, special_tokens, chat.variables))


def render_one(tokenizer: Tokenizer, template: str | None, chat: Chat) -> str:
    return render(template, templates.special_tokens_of(tokenizer.vocabulary), chat)


def headers(
    template: str | None,
    special_tokens: SpecialTokens,
    variables: Mapping[str, Any],
    off: bool = True,
) -> tuple[str, str]:
    """What the template puts after a question: in a prompt, and before a finished answer."""
    if not (template and templates.is_jinja(template)):
        return "", ""
    given = templates.copy_as_json([special_tokens, (_OFF if off else {}) | dict(variables)])
    return _headers(template, json.dumps(given))


@templates.cached_if_short
def _headers(template: str, given: str) -> tuple[str, str]:
    special_tokens, variables = json.loads(given)
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    try:
        prompt = templates.render(template, special_tokens, Chat(turns[:1], True, False, variables))
        whole = templates.render(template, special_tokens, Chat(turns, False, False, variables))
    except InputError:  # it needs other messages, so nothing is known to be missing
        return "", ""
    return prompt.rpartition(_QUESTION)[2], whole.rpartition(_ANSWER)[0].rpartition(_QUESTION)[2]


def finished(text: str, chat: Chat, found: tuple[str, str]) -> str:
    """Steps 2 and 3. `text` is the rendering of `turned_off(chat)`, and `found` its `headers`."""
    if is_on(chat.variables) or chat.stays_open or chat.add_generation_prompt is False:
        return text
    if text.endswith(found[0]):
        text += missing(found)
    if ends_in_thinking(text):
        raise WouldThink(
            "this chat template opens a thinking block and cannot turn it off, so choices would be "
            "scored as reasoning. Score each choice as a reply, which is an assistant's message, "
            "or use a template that closes the block. To score the reasoning itself, set the "
            "template's variable enable_thinking to true",
            "messages",
        )
    return text


def missing(found: tuple[str, str]) -> str:
    """What stands between a prompt and a finished answer, unless that is only white space."""
    prompt, before_answer = found
    more = before_answer[len(prompt) :] if prompt and before_answer.startswith(prompt) else ""
    return more if more.strip() else ""


def ends_in_thinking(text: str) -> bool:
    return any(tag.end() == len(tag.string) for tag in _TAG.finditer(text[-_REACH:].rstrip()))


def is_known_to(template: str | None) -> bool:
    """Whether a template has any word of thinking, so that its model may think."""
    return bool(re.search("think|reasoning", template or "", re.IGNORECASE))
