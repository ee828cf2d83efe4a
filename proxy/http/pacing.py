"""Keeps the rendering of a long reply from holding up other clients."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

import orjson
from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.errors import json_response

T = TypeVar("T")

_TURN_SECONDS = 0.001
_PIECE = 2**20  # bytes
_turn = asyncio.Lock()


async def yield_to_loop() -> None:
    """However many long renderings run, one goes on in each turn of the event loop."""
    async with _turn:
        await asyncio.sleep(0)


async def paced(steps: Iterable[T]) -> AsyncIterator[T]:
    """Lets others in whenever the work on these has taken a while."""
    since = time.monotonic()
    for step in steps:
        yield step
        if time.monotonic() - since > _TURN_SECONDS:
            await yield_to_loop()
            since = time.monotonic()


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
