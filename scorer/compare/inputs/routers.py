"""The models of a llama-server in router mode, which loads each one when it is asked for it."""

import asyncio
from contextlib import suppress
from typing import Any

from scorer.addresses import parse_address
from scorer.errors import ScorerError
from scorer.server.api import Json
from scorer.server.props import Props


def models(address: str, key: str | None) -> dict[str, bool]:
    """Whether each is loaded, by its name. Empty for any other server, or if none answers."""
    with suppress(ScorerError):  # opening it as a model gives that error
        if Props.parse(_ask(address, key, "/props")).is_router:
            listed = _ask(address, key, "/v1/models")["data"]
            return {entry["id"]: entry["status"]["value"] != "unloaded" for entry in listed}
    return {}


def unload(address: str, key: str | None, name: str) -> None:
    with suppress(ScorerError):  # it may have failed to load
        _ask(address, key, "/models/unload", {"model": name})


def _ask(address: str, key: str | None, path: str, body: Json | None = None) -> Any:
    from scorer.server.client import Client  # aiohttp is slow to import

    async def ask() -> Any:
        client = Client(parse_address(address).root, key)
        try:
            return await client(path, body)
        finally:
            await client.close()

    return asyncio.run(ask())
