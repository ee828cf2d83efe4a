"""Holds the routes that we answer to the same key, CORS and Host rules as llama-server's own.

llama-server is the judge: each request's own headers are sent to its /props, which is cheap, wakes
nothing and loads nothing. So there is no copy of its rules to fall out of step.
"""

import hmac
import time
from typing import NamedTuple

from multidict import CIMultiDict

from proxy.config.addresses import Address
from proxy.config.settings import Settings
from proxy.http.errors import ApiError, UpstreamError
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props
from scorer.tasks import spawn

_REMEMBERED_SECONDS = 1.0
_REMEMBERED_CALLERS = 64


class Admission(NamedTuple):
    props: Props | None  # None without an upstream
    cors: CIMultiDict[str]


class Guard:
    def __init__(self, settings: Settings, upstream: Upstream | None) -> None:
        self._upstream = upstream
        self._key = settings.key_for_clients()
        self._last_seen: Props | None = None
        self._admitted: dict[tuple[tuple[str, str], ...], tuple[Admission, float]] = {}
        self.known_to_refuse = bool(self._key or settings.key_for_upstream())

    def recall(self, caller: Caller) -> Admission | None:
        """A moment ago, these very headers were admitted. It holds if the same process runs."""
        admission, since = self._admitted.get(tuple(caller.headers.items()), (None, 0.0))
        return admission if time.monotonic() - since < _REMEMBERED_SECONDS else None

    async def admit(self, caller: Caller) -> Admission:
        if self._upstream is None:
            self._check_key(caller)
            return Admission(None, CIMultiDict())
        try:
            async with self._upstream.call("/props", caller) as response:
                props = Props.parse(self._upstream.parse(await response.read()))
        except UpstreamError as error:
            self.known_to_refuse |= error.status in (401, 403)
            if error.status == 404:
                _refuse_client_url(self._upstream.address)
            raise
        if props != self._last_seen:
            self._last_seen = props
            self._admitted.clear()
            spawn(self.admit(Caller()))  # learns whether this llama-server lets anyone in
        headers = response.headers.items()
        cors = CIMultiDict(h for h in headers if h[0].lower().startswith("access-control-"))
        if len(self._admitted) >= _REMEMBERED_CALLERS:
            self._admitted.clear()
        admission = Admission(props, cors)
        self._admitted[tuple(caller.headers.items())] = admission, time.monotonic()
        return admission

    def _check_key(self, caller: Caller) -> None:
        given = caller.headers.get("Authorization") or caller.headers.get("X-Api-Key", "")
        given_bytes = given.removeprefix("Bearer ").encode(errors="surrogateescape")
        if self._key and not hmac.compare_digest(given_bytes, self._key.encode()):
            raise ApiError(401, "Invalid API Key")


def _refuse_client_url(address: Address) -> None:
    """Only once it has failed, since /v1 may also be llama-server's --api-prefix."""
    prefix, v1, _ = f"{address.url.path}/".rpartition("/v1/")
    if v1:
        root = Address(address.url.with_path(prefix))
        message = f"there is no llama-server under {address}; leave out /v1: --upstream {root}"
        raise ApiError(502, message) from None
