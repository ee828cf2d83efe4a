"""Reads request bodies, and turns what is wrong with one into a 400."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from proxy.config.settings import Limits
from proxy.http.errors import ApiError
from proxy.http.pacing import yield_to_loop
from proxy.http.packing import pack_ids
from scorer.tasks import in_thread
from scorer.worker.pool import WorkerPool

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)
Json = dict[str, Any]

# Half a UTF-16 pair, or under `surrogateescape` up to three bytes of a UTF-8 character.
_CUT_CHARACTER = re.compile(r"\A[\ud800-\udfff]{1,3}|[\ud800-\udfff]{1,3}\Z")
# Here `false` could mean 0 as well as "not set".
_AMOUNTS = ("max_tokens", "max_completion_tokens", "n_predict", "seed", "temperature", "scale")
_FEW_BYTES = 2**15  # a longer body is read, and then parsed, in turns with other long work
# Beyond these sizes, parsing or validating takes over a few milliseconds, so a worker does it.
_MANY_BYTES = 2**22
_MANY_VALUES = 50_000
_FEW_VALUES = 5_000
_DEEPEST_PICKLE = 250
_TOO_DEEP = "the body is nested deeper than limits.json_depth"


class Body(NamedTuple):
    raw: bytes
    workers: WorkerPool | None  # None if the body is small enough for the event loop
    fields: Json  # empty unless the body is a JSON object; token ids are packed in arrays
    flaw: str | None = None  # why the JSON is invalid; `fields` is then only good for routing
    has_many_values: bool = False

    async def compute(self, function: Callable[..., T], *args: Any) -> T:
        """For work that grows with the body. The function and its arguments must be picklable."""
        if self.workers:
            return await self.workers.run(len(self.raw), function, *args)
        return function(*args)


async def read(request: web.Request, limits: Limits, workers: WorkerPool) -> Body:
    raw = await _receive(request, limits.body_size)
    is_large = _is_large(raw, min(_MANY_VALUES, limits.json_values))
    body = Body(raw, workers if is_large else None, {})
    return Body(raw, body.workers, *await body.compute(_parse_within, raw, is_large, limits))


async def _receive(request: web.Request, limit: int) -> bytes:
    chunks, size = [], 0
    if (request.content_length or 0) <= limit:
        async for chunk in request.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
            if size > _FEW_BYTES:
                await yield_to_loop()
        else:
            return await in_thread(b"".join, chunks) if size > _MANY_BYTES else b"".join(chunks)
    raise ApiError(413, f"the request body is larger than limits.body_size, {limit} bytes")


def _is_large(raw: bytes, values: int) -> bool:
    return len(raw) > _MANY_BYTES or (len(raw) > values and sum(map(raw.count, b",[{")) > values)


def _parse_within(raw: bytes, is_large: bool, limits: Limits) -> tuple[Json, str | None, bool]:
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


def _parse(raw: bytes) -> tuple[Json, str | None]:
    data, flaw = raw.removeprefix(codecs.BOM_UTF8), None
    try:
        fields = orjson.loads(data)
    except ValueError as error:
        # A body that only a laxer parser reads may still ask for scores. Passed on, it could
        # come back as a 200 without them.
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


def _repaired(raw: bytes) -> bytes | None:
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
    """Whether the value had a plain meaning. Each change leaves a value that needs no other."""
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
        # Lists of ids are most of a body, and this passes over them at C speed.
        nesting = (values for values in members if {list, dict} & set(map(type, values)))
        level = [item for values in nesting for item in values if isinstance(item, list | dict)]


def dump(fields: Json) -> bytes:
    try:
        return orjson.dumps(fields, default=list)
    except TypeError:  # orjson writes fewer levels than it reads
        raise ApiError(400, _TOO_DEEP) from None
