"""The JSON object around a reply's list of choices or results."""

import time
import uuid
from collections.abc import AsyncIterator

import orjson
from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.pacing import paced
from proxy.models.binding import Binding

_PIECE = 2**20  # bytes; a longer reply is sent in pieces, and never joined in memory


async def head(binding: Binding, prefix: str = "cmpl", kind: str = "text_completion") -> Json:
    own = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    return own | await binding.identity()


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def listing_response(before: Json, name: str, members: list[bytes], after: Json) -> web.Response:
    """Sends the fields `before`, a list of encoded `members`, and at least one field `after`."""
    start, end = orjson.dumps(before | {name: []})[:-2], b"]," + orjson.dumps(after)[1:]
    parts = [start, *[part for member in members for part in (b",", member)][1:], end]
    size, kind = sum(map(len, parts)), "application/json; charset=utf-8"
    body = b"".join(parts) if size < _PIECE else _pieces(parts[::-1])
    return web.Response(body=body, headers={"Content-Type": kind, "Content-Length": str(size)})


async def _pieces(backwards: list[bytes]) -> AsyncIterator[bytes]:
    async for _ in paced(range(len(backwards))):
        part = backwards.pop()  # so that what has been sent is freed
        async for start in paced(range(0, len(part), _PIECE)):
            yield part[start : start + _PIECE]
