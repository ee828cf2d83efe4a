"""A JSON reply that is mostly one long list."""

from collections.abc import AsyncIterator

import orjson
from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.errors import json_response
from proxy.http.pacing import paced

_PIECE = 2**20  # bytes


def listing_response(before: Json, name: str, members: list[bytes], after: Json) -> web.Response:
    """An object whose list `name` is already encoded. A long one is sent in pieces, uncopied."""
    if sum(map(len, members)) < _PIECE:
        return json_response(before | {name: list(map(orjson.Fragment, members))} | after)
    parts = [orjson.dumps(before | {name: []})[:-2]]
    parts += (part for member in members for part in (member, b","))
    parts[-1] = b"]," + orjson.dumps(after)[1:]
    headers = {
        "Content-Type": "application/json; charset=utf-8",
        "Content-Length": str(sum(map(len, parts))),
    }
    return web.Response(body=_pieces(parts[::-1]), headers=headers)


async def _pieces(backwards: list[bytes]) -> AsyncIterator[bytes]:
    async for _ in paced(range(len(backwards))):
        part = backwards.pop()  # what has been sent is freed
        async for start in paced(range(0, len(part), _PIECE)):
            yield part[start : start + _PIECE]
