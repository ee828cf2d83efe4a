"""The library's client for llama-server. Only a URL imports it, since aiohttp loads slowly."""

import contextlib
from typing import Any

import aiohttp
import orjson
from yarl import URL

from scorer.errors import InputError, LoadError, Unavailable
from scorer.server.api import Json, Refusal

_KEEP_ALIVE = 2.0  # llama-server closes a connection after 5 idle seconds
_CLIENT_PATHS = ("/completions", "/chat", "/v1")


class Client:
    """`model` is a router's name for the model."""

    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        url = url.rstrip("/")
        for path in _CLIENT_PATHS:
            url = url.removesuffix(path)
        try:
            self._base = URL(url)
        except ValueError as error:
            raise InputError(f"that is not a valid URL: {error}", "model") from None
        self.address = str(self._base.with_user(None).with_query(None))
        self._named = {"model": model} if model else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    async def close(self) -> None:
        await self._session.close()

    async def __call__(self, path: str, body: Json | None = None) -> Any:
        try:
            # llama-server may close a kept connection just as a request arrives.
            with contextlib.suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await self._ask(path, body)
            return await self._ask(path, body)
        except aiohttp.ClientError:  # its text could hold the URL's password
            raise LoadError(f"no answer from llama-server at {self.address}") from None

    async def _ask(self, path: str, body: Json | None) -> Any:
        url = self._base / path.removeprefix("/")
        if body is None:
            asking = self._session.get(url, params=self._named)
        else:
            asking = self._session.post(url, data=orjson.dumps(body | self._named))
        async with asking as response:
            status, data = response.status, await response.read()
        try:
            reply = orjson.loads(data)
            if status == 200:
                return reply
            message = reply["error"]["message"]
        except (ValueError, KeyError, TypeError):
            raise LoadError(f"{self.address} did not answer as llama-server does") from None
        if status in Refusal.STATUSES:
            raise Refusal(status, message)
        cure = "; pass its key as api_key" if status == 401 else ""
        error = Unavailable if status == 503 else LoadError
        raise error(f"llama-server at {self.address} answered {status}: {message}{cure}")
