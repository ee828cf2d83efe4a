"""Holds the routes that we answer to the same key, CORS and Host rules as llama-server's own.

Each request's headers are sent to llama-server's /props, which is cheap and does not wake it. If it
refuses them, so do we. That way we keep no copy of its rules, which could become outdated.
"""

import hmac
import re
import time
from typing import NamedTuple

from multidict import CIMultiDict

from proxy.config.settings import Settings
from proxy.http.errors import ApiError, UpstreamError
from proxy.upstream.client import Caller, Upstream
from scorer.addresses import Address
from scorer.server.props import Props
from scorer.tasks import spawn

_REMEMBERED_SECONDS = 1.0
_REMEMBERED_CALLERS = 64
# /predict calls any other route, and llama-server decodes escapes such as %u0074 that we do not.
_TOOLS = re.compile(r"/(tools|cors-proxy|predict)/*($|[#?\0])|%u", re.IGNORECASE)


class Admission(NamedTuple):
    props: Props | None  # None without an upstream
    cors: CIMultiDict[str]


class Guard:
    def __init__(self, settings: Settings, upstream: Upstream | None) -> None:
        self._upstream = upstream
        self._key = settings.key_for_clients()
        self._closes_tools = not (settings.listen.is_local or settings.allow_unauthenticated_tools)
        self._last_seen: Props | None = None
        self._admitted: dict[tuple[tuple[str, str], ...], tuple[Admission, float]] = {}
        self.known_to_refuse = bool(self._key or settings.key_for_upstream())

    def recall(self, caller: Caller) -> Admission | None:
        """The admission that the same headers got within the last second, if any."""
        admission, since = self._admitted.get(tuple(caller.headers.items()), (None, 0.0))
        return admission if time.monotonic() - since < _REMEMBERED_SECONDS else None

    async def admit(self, caller: Caller) -> Admission:
        if self._upstream is None:
            self._check_key(caller)
            return Admission(None, CIMultiDict())
        admission = await self._ask(self._upstream, caller)
        is_new_server = admission.props != self._last_seen
        if is_new_server and not self.known_to_refuse:
            spawn(self._ask(self._upstream, Caller()))  # finds out whether it needs a key
        if is_new_server or len(self._admitted) >= _REMEMBERED_CALLERS:
            self._admitted.clear()
        self._last_seen = admission.props
        self._admitted[tuple(caller.headers.items())] = admission, time.monotonic()
        return admission

    async def keep_tools_closed(self, path: str) -> None:
        """llama-server runs shell tools without a key only on loopback, which we would undo."""
        upstream = self._upstream
        if not (
            self._closes_tools and upstream and upstream.address.is_local and _TOOLS.search(path)
        ):
            return
        try:
            await upstream.json("/props", Caller())
        except UpstreamError as error:
            if error.status == 401:  # it checks each request's key itself
                return
        raise ApiError(
            403,
            "scoreproxy listens beyond loopback and llama-server has no API key, so its tools are "
            "closed; start it with --api-key, or on a trusted network set "
            "allow_unauthenticated_tools",
        )

    async def _ask(self, upstream: Upstream, caller: Caller) -> Admission:
        try:
            async with upstream.call("/props", caller) as response:
                props = upstream.props(upstream.parse(await response.read()))
        except UpstreamError as error:
            self.known_to_refuse |= error.status in (401, 403)
            if error.status == 404:
                _refuse_client_url(upstream.address)
            raise
        cors = (h for h in response.headers.items() if h[0].lower().startswith("access-control-"))
        return Admission(props, CIMultiDict(cors))

    def _check_key(self, caller: Caller) -> None:
        given = caller.headers.get("Authorization") or caller.headers.get("X-Api-Key", "")
        given_bytes = given.removeprefix("Bearer ").encode(errors="surrogateescape")
        if self._key and not hmac.compare_digest(given_bytes, self._key.encode()):
            raise ApiError(401, "Invalid API Key")


def _refuse_client_url(address: Address) -> None:
    """Called only after a 404, since /v1 could also be llama-server's real --api-prefix."""
    if str(root := address.root) != str(address):
        message = f"there is no llama-server under {address}; leave out /v1: --upstream {root}"
        raise ApiError(502, message) from None
