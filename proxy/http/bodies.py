"""Reads request bodies, and turns what is wrong with one into a 400."""

import codecs
import json
from typing import Any, NamedTuple, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, ValidationError

from proxy.http.errors import ApiError

Schema = TypeVar("Schema", bound=BaseModel)
Json = dict[str, Any]


class Body(NamedTuple):
    raw: bytes
    fields: Json  # empty unless the body is a JSON object
    flaw: str | None = None  # why these fields tell whose request it is, and nothing more


async def read(request: web.Request, limit: int) -> bytes:
    chunks, size = [], 0
    if (request.content_length or 0) <= limit:
        async for chunk in request.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
        else:
            return b"".join(chunks)
    raise ApiError(413, f"the request body is larger than limits.body_size, {limit} bytes")


def parse(raw: bytes) -> Body:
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
            raise ApiError(400, "the body is nested deeper than limits.json_depth") from None
        except ValueError:
            fields = {}
    if not isinstance(fields, dict):
        return Body(raw, {}, "the body must be a JSON object")
    return Body(raw, fields, flaw)


def validate(schema: type[Schema], body: Body, max_depth: int) -> Schema:
    if body.flaw:
        raise ApiError(400, body.flaw)
    if _is_deeper(body.fields, max_depth):
        raise ApiError(400, f"the body is nested deeper than limits.json_depth, {max_depth}")
    try:
        return schema.model_validate({k: v for k, v in body.fields.items() if v is not None})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = ".".join(map(str, problem["loc"]))[:200]
        message = problem["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place}: {message}" if place else message, place or None) from None


def _is_deeper(fields: Json, limit: int) -> bool:
    level: list[Any] = [fields]
    for _ in range(limit):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        # Lists of ids are most of a body, and this passes over them at C speed.
        nesting = (values for values in members if {list, dict} & set(map(type, values)))
        level = [item for values in nesting for item in values if isinstance(item, list | dict)]
        if not level:
            return False
    return True


def dump(fields: Json) -> bytes:
    try:
        return orjson.dumps(fields)
    except TypeError:  # orjson writes fewer levels than it reads
        raise ApiError(400, "the body is nested deeper than limits.json_depth") from None
