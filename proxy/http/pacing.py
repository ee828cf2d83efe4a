"""Keeps a long body or reply from holding up other clients."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.001
_turn = asyncio.Lock()


async def yield_to_loop() -> None:
    """Only one long job resumes in each iteration of the event loop, however many there are."""
    async with _turn:
        await asyncio.sleep(0)


async def paced(steps: Iterable[T]) -> AsyncIterator[T]:
    """Yields the steps, and pauses for other requests after each millisecond of work."""
    since = time.monotonic()
    for step in steps:
        yield step
        if time.monotonic() - since > _TURN_SECONDS:
            await yield_to_loop()
            since = time.monotonic()
