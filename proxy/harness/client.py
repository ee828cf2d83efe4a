"""An HTTP client that retries, says why, and refuses to go on with another model."""

import contextlib
import logging
from typing import Any

import requests
import tenacity

from scorer import ScorerError

log = logging.getLogger(__name__)

_TIMEOUT = (30, None)  # seconds to connect, and no limit for the answer
_NO_SERVER = "A GGUF file needs no server; for lm-eval, pass pretrained=MODEL.gguf"


class ServerError(ScorerError, RuntimeError):
    """A server refused a request, or is not the kind of server that we need."""


class NoAnswer(ScorerError, requests.ConnectionError):  # type: ignore[misc]
    pass


class ModelChanged(ServerError):
    pass


class BareLlamaServer(RuntimeError):
    """The address is a llama-server's, with no proxy in front of it."""


class _Busy(ServerError):
    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0


def root_url(base_url: str) -> str:
    """A server's root URL, from a port, HOST:PORT, or a URL that ends in /v1/completions."""
    if base_url.startswith(":") or base_url.isdecimal():
        base_url = f"127.0.0.1:{base_url.removeprefix(':')}"
    url = base_url if "://" in base_url else f"http://{base_url}"
    return url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")


class Client:
    """Our requests change nothing, so even a POST is retried. `direct` ignores HTTP_PROXY."""

    def __init__(
        self, base_url: str, key: str | None, retries: int, connections: int, direct: bool = False
    ) -> None:
        self.fingerprint = ""
        self._base = base_url
        self._origin = base_url.partition("/scoreproxy/models/")[0].rpartition("@")[2]
        self._session = requests.Session()
        self._session.trust_env = not direct
        if key:
            self._session.headers["Authorization"] = f"Bearer {key}"
        self._session.mount(self._base, requests.adapters.HTTPAdapter(pool_maxsize=connections))
        is_transient = tenacity.retry_if_exception_type((requests.ConnectionError, _Busy))
        self.ask = retrying(retries, is_transient).wraps(self._ask_once)

    def close(self) -> None:
        self._session.close()

    def is_healthy(self) -> bool:
        with contextlib.suppress(requests.ConnectionError, RuntimeError):
            return bool(self._ask_once("/health"))
        return False

    def ask_model(self, path: str, body: dict[str, Any]) -> Any:
        """As `ask`, but the reply must come from the same model as the first one did."""
        reply = self.ask(path, body)
        self.fingerprint = self.fingerprint or reply["system_fingerprint"]
        if reply["system_fingerprint"] != self.fingerprint:
            raise ModelChanged(
                f"the served model changed in mid-run, from {self.fingerprint} to "
                f"{reply['system_fingerprint']}; its scores would not be comparable"
            )
        return reply

    def _ask_once(self, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            method = "GET" if body is None else "POST"
            response = self._session.request(method, self._base + path, json=body, timeout=_TIMEOUT)
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            raise NoAnswer(
                f"nothing answers at {self._origin}: start a server there, or correct the address. "
                + _NO_SERVER
            ) from None
        if response.ok:
            return response.json()
        if response.status_code == 404 and path.startswith("/scoreproxy/"):
            if response.headers.get("Server") == "llama.cpp":
                raise BareLlamaServer
            raise ServerError(
                f"{self._origin} is not scoreproxy or llama-server. Correct the address "
                f"(scoreproxy is at 127.0.0.1:8081 unless --listen names another). {_NO_SERVER}"
            )
        message = f"{path} answered {response.status_code}: {response.text[:2000]}"
        if response.status_code in (429, 502, 503, 504):
            raise _Busy(message, response.headers.get("Retry-After", ""))
        raise ServerError(message)


def retrying(retries: int, is_transient: tenacity.retry_base) -> tenacity.Retrying:
    def delay(state: tenacity.RetryCallState) -> float:
        """The seconds until the next try. The first failure of a request is logged."""
        error = state.outcome and state.outcome.exception()
        if state.attempt_number == 1 and retries:
            log.warning("%s. Trying again, up to %d times", error, retries)
        return max(tenacity.wait_exponential(0.5, max=120)(state), getattr(error, "retry_after", 0))

    stop = tenacity.stop_after_attempt(retries + 1)
    return tenacity.Retrying(retry=is_transient, stop=stop, wait=delay, reraise=True)
