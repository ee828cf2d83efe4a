"""An HTTP client that retries, and that stays with one model."""

from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

_CONNECT_TIMEOUT = 30


class ModelChanged(RuntimeError):
    pass


class Client:
    def __init__(self, base_url: str, key: str | None, retries: int, connections: int) -> None:
        self.fingerprint: str | None = None
        self._base = base_url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._session = requests.Session()
        if key:
            self._session.headers["Authorization"] = f"Bearer {key}"
        retry = Retry(
            total=retries,
            backoff_factor=0.5,
            status_forcelist=(429, 502, 503, 504),
            allowed_methods=None,  # scoring changes nothing, so a POST may be repeated
            raise_on_status=False,
        )
        self._session.mount(self._base, HTTPAdapter(max_retries=retry, pool_maxsize=connections))

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response = self._session.request(
            "GET" if body is None else "POST",
            self._base + path,
            json=body,
            timeout=(_CONNECT_TIMEOUT, None),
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
