"""Parses a server's address: :PORT, HOST:PORT, a URL, or the path of a unix socket."""

import ipaddress
import os
import re
from dataclasses import dataclass

from yarl import URL

from scorer.errors import InputError

_NEW_DEFAULT_PORT = 9931
_ADDRESS = re.compile(r"(https?://|unix:).*|.*\.sock|([\w.-]*|\[[\w:.]+\])(?<!\.gguf):\d+(/.*)?")
_CLIENT_PATH = re.compile(r"(/v1)?(/chat)?(/completions)?/*$")


@dataclass(frozen=True)
class Address:
    url: URL  # with a unix socket, this only gives the Host header
    socket: str | None = None

    def __str__(self) -> str:
        """It leaves out a password."""
        return f"unix:{self.socket}" if self.socket else str(self.url.with_user(None)).rstrip("/")

    @property
    def root(self) -> "Address":
        """Without the path that OpenAI's clients add, such as /v1 or /v1/completions."""
        path = _CLIENT_PATH.sub("", self.url.raw_path, count=1)
        return Address(self.url.with_path(path, encoded=True), self.socket)

    @property
    def port_hint(self) -> str:
        """Advice to append to a message which says that no llama-server answers here."""
        if self.socket or self.url.port == _NEW_DEFAULT_PORT:
            return ""
        return f" (newer llama-server builds listen on {_NEW_DEFAULT_PORT}, older ones on 8080)"

    @property
    def is_local(self) -> bool:
        try:
            return bool(self.socket) or ipaddress.ip_address(self.url.host or "").is_loopback
        except ValueError:
            return self.url.host == "localhost"


def looks_like_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def parse_address(text: str) -> Address:
    text = text.strip()
    is_url = text.startswith(("http://", "https://"))
    if not is_url and (text.startswith(("unix:", "/", "./", "~")) or text.endswith(".sock")):
        path = text.removeprefix("unix://").removeprefix("unix:")
        return Address(URL("http://localhost"), os.path.abspath(os.path.expanduser(path)))
    if text.startswith(":") or text.isdigit():
        text = f"127.0.0.1:{text.removeprefix(':')}"
    try:
        url = URL(text if is_url else f"http://{text}")
        has_port = url.explicit_port is not None
    except ValueError:
        url, has_port = URL(), False
    if not url.host or not (is_url or has_port) or url.query_string:
        raise InputError("expected :PORT, HOST:PORT, an http(s) URL or the path of a unix socket")
    return Address(url)
