"""Keeps the rendering of a long reply from holding up other clients."""

import asyncio

_turn = asyncio.Lock()


async def yield_to_loop() -> None:
    """However many long renderings run, one goes on in each turn of the event loop."""
    async with _turn:
        await asyncio.sleep(0)
