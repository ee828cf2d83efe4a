"""The HTTP client of the library and the harnesses. It is imported late, since aiohttp is slow."""

import contextlib
import os
import urllib.request
from functools import cached_property
from typing import Any

import aiohttp
import orjson

from scorer.addresses import Address
from scorer.errors import LoadError, Unavailable
from scorer.server.api import Json, Refusal

KEY_VARIABLES = ("SCOREPROXY_UPSTREAM_API_KEY", "LLAMA_API_KEY", "OPENAI_API_KEY")
_KEEP_ALIVE = 2.0  # llama-server closes a connection after 5 idle seconds
_PASSING = (429, 502, 503, 504)


def connector(address: Address) -> aiohttp.BaseConnector:
    if address.socket:
        return aiohttp.UnixConnector(address.socket, limit=0, keepalive_timeout=_KEEP_ALIVE)
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)


class Client:
    """`model` is a router's name for the model.

    Without a `key`, the first of `KEY_VARIABLES` that is set stands in. It may be meant for
    another service, so it is sent only once the server has asked for a key.
    """

    def __init__(self, address: Address, key: str | None = None, model: str | None = None) -> None:
        self.address = address
        self._key = key
        self._named = {"model": model} if model else {}
        self._proxy = None
        if not (address.is_local or urllib.request.proxy_bypass(address.url.host or "")):
            self._proxy = urllib.request.getproxies().get(address.url.scheme)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30)
        return aiohttp.ClientSession(connector=connector(self.address), timeout=timeout)

    async def close(self) -> None:
        await self._session.close()

    async def __call__(self, path: str, body: Json | None = None) -> Any:
        try:
            # llama-server may close a kept connection just as a request arrives.
            with contextlib.suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await self._ask(path, body, self._key)
            return await self._ask(path, body, self._key)
        except aiohttp.ClientError:  # its text could hold the URL's password
            cure = "start a server there, or correct the address"
            raise LoadError(f"nothing answers at {self.address}: {cure}", retry_after=0) from None

    async def _ask(self, path: str, body: Json | None, key: str | None) -> Any:
        # A password in the URL takes the Authorization header. llama-server reads the other too.
        header = "X-Api-Key" if self.address.url.user else "Authorization"
        async with self._session.request(
            "GET" if body is None else "POST",
            self.address.url / path.removeprefix("/"),
            params=self._named if body is None else None,
            data=None if body is None else orjson.dumps(body | self._named),
            headers={header: f"Bearer {key}"} if key else None,
            proxy=self._proxy,
        ) as response:
            status, data = response.status, await response.read()
        if status == 401 and not key and (found := _key_in_environment()):
            self._key = found
            return await self._ask(path, body, found)
        message = "its reply is not one of llama-server's"
        with contextlib.suppress(ValueError, KeyError, TypeError):
            reply = orjson.loads(data)
            if status == 200:
                return reply
            message = reply["error"]["message"]
        if status in _PASSING:
            wait = response.headers.get("Retry-After", "")
            reason = f"{self.address} answered {status}: {message}"
            raise Unavailable(reason, int(wait) if wait.isdecimal() else 0)
        cure = "; put its key in LLAMA_API_KEY, or pass api_key" if status == 401 else ""
        raise Refusal(status, f"{message}{cure}")


def _key_in_environment() -> str | None:
    return next(filter(None, map(os.environ.get, KEY_VARIABLES)), None)
