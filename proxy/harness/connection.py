"""The library's HTTP client for a harness: it blocks, retries and says why."""

import logging
import weakref
from typing import Any

import tenacity

from scorer.addresses import Address
from scorer.errors import ServerChanged, Unavailable
from scorer.library.loop import BackgroundLoop
from scorer.server.api import Json
from scorer.server.client import Client

log = logging.getLogger(__name__)


class Connection:
    """Our requests change nothing, so even a POST is retried."""

    def __init__(
        self, address: Address, key: str | None, retries: int, model: str | None = None
    ) -> None:
        self._client, self._retries = Client(address, key, model), retries
        self._loop = BackgroundLoop(self._client.close)
        self.close = weakref.finalize(self, self._loop.close)

    def __call__(self, path: str, body: Json | None = None) -> Any:
        return retrying(self._retries)(lambda: self._loop.run(self._client(path, body)))


def retrying(retries: int) -> tenacity.Retrying:
    def delay(state: tenacity.RetryCallState) -> float:
        """The seconds until the next try. The first failure of a request is logged."""
        error = state.outcome and state.outcome.exception()
        if state.attempt_number == 1 and retries:
            log.warning("%s. Trying again, up to %d times", error, retries)
        return max(tenacity.wait_exponential(0.5, max=120)(state), getattr(error, "retry_after", 0))

    is_passing = tenacity.retry_if_exception(
        lambda error: isinstance(error, Unavailable) and not isinstance(error, ServerChanged)
    )
    stop = tenacity.stop_after_attempt(retries + 1)
    return tenacity.Retrying(retry=is_passing, stop=stop, wait=delay, reraise=True)
