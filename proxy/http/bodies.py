"""Parses and validates request bodies. Whatever is wrong with one becomes a 400."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from proxy.config.settings import Limits
from proxy.http.errors import ApiError
from proxy.http.pacing import paced
from proxy.http.packing import pack_ids
from scorer.worker.pool import WorkerPool

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)
Json = dict[str, Any]
Raw = bytes | bytearray

# Half a UTF-16 pair, or under `surrogateescape` up to three bytes of a UTF-8 character.
_CUT_CHARACTER = re.compile(r"\A[\ud800-\udfff]{1,3}|[\ud800-\udfff]{1,3}\Z")
# In these fields `false` could mean 0 or "not set", so it is refused and not guessed at.
_AMOUNTS = ("max_tokens", "max_completion_tokens", "n_predict", "seed", "temperature", "scale")
_SEARCH_STEP, _LONGEST_KEY = 2**17, 64
# Beyond these sizes, parsing or validating takes over a few milliseconds, so a worker does it.
_MANY_BYTES = 2**22
_MANY_VALUES = 50_000
_FEW_VALUES = 5_000
_DEEPEST_PICKLE = 250
_TOO_DEEP = "the body is nested deeper than limits.json_depth"


class Body(NamedTuple):
    raw: Raw
    workers: WorkerPool | None  # None if the body is small enough for the event loop
    fields: Json  # empty unless the body is a JSON object; token ids are packed in arrays
    flaw: str | None = None  # why the JSON is invalid; `fields` is then only good for routing
    has_many_values: bool = False

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """For work that grows with the body. The function and its arguments must be picklable."""
        if self.workers:
            return await self.workers.run(len(self.raw), function, *args)
        return function(*args)


async def parse(raw: Raw, limits: Limits, workers: WorkerPool) -> Body:
    is_large = _is_large(raw, min(_MANY_VALUES, limits.json_values))
    body = Body(raw, workers if is_large else None, {})
    return Body(raw, body.workers, *await body.compute(_parse_within, raw, is_large, limits))


def any_given(*names: str, also: str | None = None) -> re.Pattern[bytes]:
    """Finds a key with one of these names in JSON, unless its value is null or false.

    It may find too much, such as a nested key, but never too little: a letter written as an
    escape counts as a match. `also` is one more pattern to find.
    """
    key = rf'"(?:{"|".join(names)})"(?!\s*:\s*(?:null|false))'
    return re.compile("|".join(filter(None, [key, r"\\u00[5-7]", also])).encode())


async def may_hold(raw: Raw, pattern: re.Pattern[bytes]) -> bool:
    """Searches a large body in steps. A small one is quicker to parse, so it always may."""
    if len(raw) <= _SEARCH_STEP:
        return True
    async for start in paced(range(0, len(raw), _SEARCH_STEP)):
        if pattern.search(raw, start, start + _SEARCH_STEP + _LONGEST_KEY):
            return True
    return False


def _is_large(raw: Raw, values: int) -> bool:
    return len(raw) > _MANY_BYTES or (len(raw) > values and sum(map(raw.count, b",[{")) > values)


def _parse_within(raw: Raw, is_large: bool, limits: Limits) -> tuple[Json, str | None, bool]:
    fields, flaw = _parse(raw)
    pack_ids(fields)
    values = 0
    for depth, level in enumerate(_levels(fields) if is_large else ()):
        if (values := values + sum(map(len, level))) > limits.json_values:
            message = f"the body holds more than limits.json_values, {limits.json_values}"
            raise ApiError(413, message)
        if depth > _DEEPEST_PICKLE:
            raise ApiError(400, _TOO_DEEP)
    return fields, flaw, values > _FEW_VALUES


def _parse(raw: Raw) -> tuple[Json, str | None]:
    data, flaw = raw[3:] if raw.startswith(codecs.BOM_UTF8) else raw, None
    try:
        fields = orjson.loads(data)
    except ValueError as error:
        # llama-server may accept this body, and answer a request for scores with a 200 that has
        # none. So we read it with a laxer parser, to learn whether it asks for scores.
        flaw = f"the body is not valid JSON: {error}"
        try:
            fields = json.loads(data.decode(errors="replace"))
        except RecursionError:
            raise ApiError(400, _TOO_DEEP) from None
        except ValueError:
            fields = {}
    return (fields, flaw) if isinstance(fields, dict) else ({}, "the body must be a JSON object")


def is_given(fields: Json, name: str) -> bool:
    """Whether a field has a value. 0 is one, while null, false and empty values are not."""
    value = fields.get(name)
    return bool(value) or type(value) in (int, float)


async def without_cut_characters(body: Body, limits: Limits) -> Body:
    """Editors cut text by UTF-16 units or by bytes, and leave part of a character at either end."""
    if body.flaw and (raw := await body.compute(_repaired, body.raw)):
        parsed = await body.compute(_parse_within, raw, bool(body.workers), limits)
        return Body(raw, body.workers, *parsed)
    return body


def _repaired(raw: Raw) -> bytes | None:
    def trimmed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: trimmed(member) for name, member in value.items()}
        if isinstance(value, list):
            return [trimmed(member) for member in value]
        return _CUT_CHARACTER.sub("", value) if isinstance(value, str) else value

    try:
        return json.dumps(trimmed(json.loads(raw.decode("utf-8-sig", "surrogateescape")))).encode()
    except (ValueError, RecursionError):
        return None


async def validate(schema: type[Schema], body: Body, max_depth: int) -> Schema:
    """Also corrects `body.fields` where a value has the wrong type but a clear meaning."""
    if body.flaw:
        raise ApiError(400, body.flaw)
    if not body.has_many_values:
        return _validate(schema, body.fields, max_depth)[0]
    request: Schema
    request, fields = await body.compute(_validate, schema, body.fields, max_depth)
    body.fields.clear()
    body.fields.update(fields)
    return request


def _validate(schema: type[Schema], fields: Json, max_depth: int) -> tuple[Schema, Json]:
    if any(islice(_levels(fields), max_depth, None)):
        raise ApiError(400, f"{_TOO_DEEP}, {max_depth}")
    while True:
        try:
            return schema.model_validate({k: v for k, v in fields.items() if v is not None}), fields
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
        if problem := next((p for p in problems if not _respell(fields, p)), None):
            place = ".".join(map(str, problem["loc"]))[:200]
            message = problem["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{place}: {message}" if place else message, place or None)


def _respell(fields: Json, problem: ErrorDetails) -> bool:
    """Corrects a value such as 1 for true, or 2.0 for 2. Returns whether it could."""
    if not problem["type"].endswith("_type"):
        return False
    *path, name = problem["loc"]
    holder: Any = fields
    try:
        for part in path:
            holder = holder[part]
        value = holder[name]
    except (LookupError, TypeError):  # a validator has reshaped it
        return False
    if problem["type"] == "bool_type":
        if type(value) is bool or value not in (0, 1):
            return False
        holder[name] = bool(value)
    elif problem["type"] == "int_type" and type(value) is float and value.is_integer():
        holder[name] = int(value)
    elif isinstance(holder, dict) and not is_given(holder, str(name)) and name not in _AMOUNTS:
        del holder[name]
    else:
        return False
    return True


def _levels(fields: Json) -> Iterator[list[Any]]:
    """The objects and lists at each depth."""
    level: list[Any] = [fields]
    while level:
        yield level
        members = (item.values() if isinstance(item, dict) else item for item in level)
        # This test skips a long list of numbers without a Python loop.
        nesting = (values for values in members if {list, dict} & set(map(type, values)))
        level = [item for values in nesting for item in values if isinstance(item, list | dict)]


def dump(fields: Json) -> bytes:
    try:
        return orjson.dumps(fields, default=list)
    except TypeError:  # orjson writes fewer levels than it reads
        raise ApiError(400, _TOO_DEEP) from None
