"""An HTTP client that retries, says why, and stays with one model."""

import itertools
import logging
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 30
_PASSING_STATUSES = (429, 502, 503, 504)
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 120
_LOST = (requests.ConnectionError, requests.exceptions.ChunkedEncodingError)


class ModelChanged(RuntimeError):
    pass


class Client:
    """A `direct` one ignores the environment's HTTP proxies."""

    def __init__(
        self, base_url: str, key: str | None, retries: int, connections: int, direct: bool = False
    ) -> None:
        self.fingerprint: str | None = None
        self._base = base_url
        self._origin = base_url.partition("/scoreproxy/models/")[0].rpartition("@")[2]
        self._retries = retries
        self._session = requests.Session()
        self._session.trust_env = not direct
        if key:
            self._session.headers["Authorization"] = f"Bearer {key}"
        self._session.mount(self._base, HTTPAdapter(pool_maxsize=connections))

    def close(self) -> None:
        self._session.close()

    def is_healthy(self) -> bool:
        try:
            return bool(self._send("/health", None).ok)
        except requests.ConnectionError:
            return False

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response = self._send_with_retries(path, body)
        if response.status_code == 404 and path.startswith("/scoreproxy/"):
            is_llama_server = response.headers.get("Server") == "llama.cpp"
            found = "llama-server itself" if is_llama_server else "another server"
            raise RuntimeError(
                f"{self._origin} is {found}, and not scoreproxy. Set base_url to scoreproxy's own "
                "address (127.0.0.1:8081 unless --listen names another), or score the file with "
                "no server: --model_args pretrained=MODEL.gguf"
            )
        if not response.ok:
            raise RuntimeError(f"{path} answered {response.status_code}: {response.text[:2000]}")
        return response.json()

    def ask_model(self, path: str, body: dict[str, Any]) -> Any:
        """The first reply pins the model, and any later one from another model is refused."""
        reply = self.ask(path, body)
        self.fingerprint = self.fingerprint or reply["system_fingerprint"]
        if reply["system_fingerprint"] != self.fingerprint:
            raise ModelChanged(
                f"the served model changed in mid-run, from {self.fingerprint} to "
                f"{reply['system_fingerprint']}; its scores would not be comparable"
            )
        return reply

    def _send(self, path: str, body: dict[str, Any] | None) -> requests.Response:
        method, timeout = "GET" if body is None else "POST", (_CONNECT_TIMEOUT, None)
        return self._session.request(method, self._base + path, json=body, timeout=timeout)

    def _send_with_retries(self, path: str, body: dict[str, Any] | None) -> requests.Response:
        """Scoring changes nothing, so a POST may be repeated."""
        for attempt in itertools.count():
            delay = min(_FIRST_DELAY * 2**attempt, _LONGEST_DELAY)
            try:
                response = self._send(path, body)
            except _LOST:
                cause = (
                    f"nothing answers at {self._origin}: start scoreproxy there, correct base_url, "
                    "or score a file with no server through pretrained=MODEL.gguf"
                )
                if attempt == self._retries:
                    raise requests.ConnectionError(cause) from None
            else:
                if response.status_code not in _PASSING_STATUSES or attempt == self._retries:
                    break
                cause = f"{path} answered {response.status_code}: {response.text[:500]}"
                asked = response.headers.get("Retry-After", "")
                delay = max(delay, int(asked)) if asked.isdecimal() else delay
            if not attempt:
                log.warning("%s. Trying again, up to %d times", cause, self._retries)
            time.sleep(delay)
        return response
