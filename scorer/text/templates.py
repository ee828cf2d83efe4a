"""Renders a chat template to the text that Transformers gives for it."""

import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scorer.errors import InputError
from scorer.text.vocabulary import Tokenizer, Vocabulary

Message = Mapping[str, Any]

# Clients send a message's reasoning under any of these names. Templates read the first two.
_REASONING = ("reasoning_content", "thinking", "reasoning")


class TemplateRefusal(InputError):
    """The template does not take these messages, as some take no system turn."""


class Chat(NamedTuple):
    """By default a last message from the assistant stays open; any other is followed by a reply."""

    messages: Sequence[Message]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    variables: Mapping[str, Any] = {}  # such as enable_thinking or tools

    @property
    def ends_with_assistant(self) -> bool:
        return bool(self.messages) and self.messages[-1].get("role") == "assistant"

    @property
    def stays_open(self) -> bool:
        """Whether the text ends inside the last message, before its end-of-turn token."""
        if self.continue_final_message is None:
            return self.add_generation_prompt is None and self.ends_with_assistant
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError("continue_final_message excludes add_generation_prompt", "messages")
        return self.continue_final_message


def render(template: str | None, special_tokens: Mapping[str, str | None], chat: Chat) -> str:
    """The template comes from a downloaded file, so it runs in a sandbox and gets only JSON."""
    source = require(template)
    messages = [normalised(message) for message in copy_as_json(chat.messages)]
    if not messages:
        raise InputError("a chat must hold at least one message", "messages")
    stays_open = chat.stays_open
    variables = {
        **{name: token for name, token in special_tokens.items() if token is not None},
        "tools": None,
        "documents": None,
        **copy_as_json(chat.variables),
        "messages": messages,
        "add_generation_prompt": not stays_open and chat.add_generation_prompt is not False,
    }
    if not _reads_parts(source, variables):
        for message in filter(_has_parts, messages):
            # llama-server joins them in the same way.
            message["content"] = "\n".join(part["text"] for part in message["content"])
    if not stays_open:
        return run(source, variables)
    marker = _mark_end(messages[-1])
    before, found, after = run(source, variables).rpartition(marker)
    if not found:
        raise InputError("the chat template drops the last message, so it cannot stay open")
    # A template that trims the marker's space would have trimmed the message's too.
    return before if after.startswith(" ") else before.rstrip()


def render_one(tokenizer: Tokenizer, template: str | None, chat: Chat) -> str:
    return render(template, special_tokens_of(tokenizer.vocabulary), chat)


def special_tokens_of(vocabulary: Vocabulary) -> dict[str, str | None]:
    tokens = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos, "pad_token": vocabulary.pad}
    return {name: vocabulary.spelling(token) for name, token in tokens.items()}


def require(template: str | None) -> str:
    if not template:
        raise InputError(
            "this model has no chat template, so it is probably a base model; score plain text",
            "messages",
        )
    if not is_jinja(template):
        raise InputError("this model's chat template is a name, and not Jinja", "messages")
    return template


def is_jinja(template: str) -> bool:
    """llama.cpp also takes the names of its built-in formats, such as `llama3`."""
    return "{{" in template or "{%" in template


def copy_as_json(value: object) -> Any:
    def plain(other: object) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        raise InputError(f"a chat may hold only JSON values, and no {type(other).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain, ensure_ascii=False).encode())
    except UnicodeEncodeError:
        raise InputError("the chat holds half of a surrogate pair", "messages") from None


def normalised(message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError("each message must be an object with a role", "messages")
    fields = {name: value for name, value in message.items() if value is not None}
    content = fields.get("content", "")
    if not isinstance(content, str) and not _is_text_parts(content):
        raise InputError("a message's content must be text; media cannot be scored", "messages")
    reasoning = next((fields[name] for name in _REASONING if name in fields), None)
    if reasoning is not None:
        fields = {"thinking": reasoning} | fields | {"reasoning_content": reasoning}
    return fields


def _is_text_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _reads_parts(source: str, variables: dict[str, Any]) -> bool:
    """Whether the template renders content that is a list of parts, `[{"text": …}]`.

    Many expect a string. Given a list, they fail, leave the message out, or print the list
    itself. So the chat is rendered once with a marker as the text of each such message.
    """
    count, marker = sum(map(_has_parts, variables["messages"])), uuid.uuid4().hex
    marked = {"content": [{"type": "text", "text": marker}]}
    messages = [m | marked if _has_parts(m) else m for m in variables["messages"]]
    try:
        text = run(source, variables | {"messages": messages}) if count else ""
    except InputError:
        return False
    return len(re.findall(f"(?<!['\"]){marker}", text)) >= count


def _mark_end(message: dict[str, Any]) -> str:
    """Appends a unique word and a space, which show where the message ends in the rendered text."""
    marker, content = uuid.uuid4().hex, message.get("content")
    if isinstance(content, str):
        message["content"] += marker + " "
    elif content:
        content[-1]["text"] += marker + " "
    else:
        raise InputError("the last message has no content to go on from", "messages")
    return marker


def run(source: str, variables: Mapping[str, Any], name: str = "the chat template") -> str:
    try:
        return _compile(source).render(variables)
    except jinja2.TemplateError as error:
        raise TemplateRefusal(f"{name} failed: {error}", "messages") from None
    except Exception as error:  # a template is a program, and can fail in any way
        reason = f"{name} failed: {type(error).__name__}: {error}"
        raise InputError(reason, "messages") from None


def variables_of(source: str) -> set[str]:
    """The variables that a template reads. Raises ValueError if it is not valid Jinja."""
    try:
        return meta.find_undeclared_variables(_compile(source).environment.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
