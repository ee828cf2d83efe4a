"""`field_logprobs`: the score of each value of a JSON answer, and of each of its other options."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import orjson

from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError
from proxy.routes.chat.conversation import Conversation
from proxy.routes.labels import answering
from proxy.upstream.contents import Content
from scorer.errors import InputError
from scorer.text import fields
from scorer.text.fields import Field, JsonAnswer
from scorer.text.json_schemas import Schema, spelled
from scorer.text.labels import Answer

NAME = "field_logprobs"


def schema_of(body: Json) -> Json:
    """From wherever llama-server reads it."""
    found, given = body.get("json_schema"), body.get("response_format")
    if isinstance(given, dict) and given.get("type") in ("json_object", "json_schema"):
        holder = given.get("json_schema", given)
        found = holder.get("schema", found or {}) if isinstance(holder, dict) else None
    if not isinstance(found, dict):
        raise ApiError(400, f"{NAME} needs a response_format of JSON, with its schema", NAME)
    return found


async def check(chat: Conversation) -> None:
    """Refuses what cannot be scored, before anything is generated."""
    if chat.request.post_sampling_probs or chat.request.max_tokens == 0:
        raise ApiError(400, f"{NAME} excludes post_sampling_probs and a max_tokens of 0", NAME)
    try:
        Schema(schema_of(chat.fields)).check(chat.exchange.state.settings.limits.logprobs)
    except InputError as error:
        raise ApiError(400, f"{NAME}: {error}", "response_format") from None
    await chat.binding()


def count_known(contents: Sequence[Content]) -> int | None:
    """The number of leading tokens whose ids are known. None if any later one is known too."""
    count = len([*takewhile(lambda content: content["id"] is not None, contents)])
    return None if any(content["id"] is not None for content in contents[count:]) else count


async def scored(chat: Conversation, text: str | None, contents: Sequence[Content]) -> list[Json]:
    """`text` is the message's content, and `contents` has an entry for each generated token."""
    binding, bounds = await chat.binding(), chat.exchange.state.settings.limits
    ids, prompt = [content["id"] for content in contents[: count_known(contents) or 0]], None
    with suppress(*FAILURES):  # as with any gap, a finished reply must not be lost
        prompt = (await chat.checked_prompt()).ids
    given = schema_of(chat.fields), JsonAnswer(prompt, ids, text or ""), bounds.logprobs
    found = await binding.model.apply(fields.plan, binding.framing, *given)
    answers: list[Answer] = []
    if plans := [field.plan for field in found if field.plan]:
        with suppress(*FAILURES):
            answers = await answering.answer(binding, plans)
    remaining = iter(answers)
    entries = [_entry(one, next(remaining, None) if one.plan else None, contents) for one in found]
    chat.exchange.mark_gaps(entries)
    return entries


def _entry(field: Field, answer: Answer | None, contents: Sequence[Content]) -> Json:
    path, value, options, *_ = field.value
    entry: Json = {"path": _writable(path), "value": _writable(value), "logprob": None}
    if options is None:
        own = [contents[index]["logprob"] for index in field.tokens or ()]
        return entry | {"logprob": math.fsum(own) if own and None not in own else None}
    shares = answer.among_labels().tolist() if answer else [None] * len(options)
    if answer:
        entry["logprob"] = float(answer.logprobs[[*map(spelled, options)].index(spelled(value))])
    listed = [{"value": o, "probability": p} for o, p in zip(options, shares, strict=True)]
    return entry | {"mass": answer.mass if answer else None, "options": listed}


def _writable(value: Any) -> Any:
    """A model can write half of a surrogate pair as an escape, or an integer of any length."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return orjson.Fragment(str(value)) if type(value) is int else value
