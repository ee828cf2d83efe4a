"""Renders a chat template to the text that Transformers gives for it."""

import functools
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, NoReturn, TypeVar

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scorer.errors import InputError
from scorer.text import probes
from scorer.text.probes import MarkedChat
from scorer.text.vocabulary import Tokenizer, Vocabulary

T = TypeVar("T")
Message = Mapping[str, Any]
_Form = Callable[[Sequence[Message]], list[dict[str, Any]]]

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


def render(
    template: str | None,
    special_tokens: Mapping[str, str | None],
    chat: Chat,
    checks_tools: bool = False,
) -> str:
    """Refuses a chat of which the template loses a message, or with `checks_tools` a tool or call.

    The template comes from a downloaded file, so it runs in a sandbox and gets only JSON.
    """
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
    variables["messages"] = messages = _arranged(source, variables, checks_tools)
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
        raise InputError(
            "a message's content must be text; this call takes no such media", "messages"
        )
    reasoning = next((fields[name] for name in _REASONING if name in fields), None)
    if reasoning is not None:
        fields = {"thinking": reasoning} | fields | {"reasoning_content": reasoning}
    return fields


def _is_text_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def cached_if_short(function: Callable[[str, str], T]) -> Callable[[str, str], T]:
    """Keeps recent results for a template and some JSON. A request's JSON may be 100 MB."""
    cached = functools.lru_cache(maxsize=64)(function)
    return lambda source, given: (cached if len(given) < 2**16 else function)(source, given)


def _arranged(source: str, variables: dict[str, Any], checks_tools: bool) -> list[dict[str, Any]]:
    """The messages with their content in a form that the template reads."""
    messages = variables["messages"]
    probe = MarkedChat.of(messages, variables["tools"], checks_tools)
    # An answer that the template drops is for `omissions.py` and `_mark_end` to report.
    excused = len(messages) - 1 if messages[-1]["role"] == "assistant" else None
    marked = variables | {"messages": probe.messages, "tools": probe.tools}
    form, lost = _best_form(source, json.dumps([marked, probe.markers]))
    if lost := [what for what in lost if not what.startswith(f"message {excused},")]:
        raise probes.refusal(lost)
    return form(messages)


@cached_if_short
def _best_form(source: str, probed: str) -> tuple[_Form, list[str]]:
    """The first form that loses least, and what it loses."""
    variables, markers = json.loads(probed)
    probe, tried = MarkedChat(variables["messages"], None, markers), dict[_Form, list[str]]()
    for form in (probes.as_given, probes.as_strings, probes.as_parts):
        with suppress(InputError):
            tried[form] = probe.lost(run(source, variables | {"messages": form(probe.messages)}))
            if not tried[form]:
                return form, []
    if probes.as_strings not in tried:  # it refuses the chat, or demands exact values
        return probes.as_strings, []
    return min(tried.items(), key=lambda item: len(item[1]))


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


def run(
    source: str, variables: Mapping[str, Any], name: str = "the chat template", strict: bool = False
) -> str:
    """With `strict`, printing a value that is missing or null is an error."""
    try:
        return _compile(source, strict).render(variables)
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


def _present(value: object) -> object:
    # `{{ x if y }}` gives one with no name, which stands for nothing.
    if isinstance(value, jinja2.Undefined) and value._undefined_name is not None:
        value._fail_with_undefined_error()
    return _refuse("it prints a value that is null") if value is None else value


@functools.lru_cache(maxsize=8)
def _compile(source: str, strict: bool = False) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    environment.finalize = _present if strict else None
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
