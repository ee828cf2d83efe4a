"""Opens the target that a harness names: a GGUF, a running scoreproxy or a bare llama-server."""

import os
from typing import Any

from proxy.harness.client import BareLlamaServer, root_url
from proxy.harness.local import LocalTarget
from proxy.harness.remote import RemoteTarget
from scorer import InputError
from scorer.library.opening import SERVER_SETTINGS

Target = LocalTarget | RemoteTarget

CONCURRENCY = 2
RETRIES = 8


class MisplacedArguments(InputError, TypeError):
    """A server was given settings that only a file takes."""


def open_server(
    address: str,
    model: str | None,
    api_key: str | None,
    retries: int,
    concurrency: int,
    settings: dict[str, Any],
) -> Target:
    """`model` picks a router's model. Only a bare llama-server takes `settings`."""
    url, key = root_url(address), api_key or os.environ.get("OPENAI_API_KEY")
    _refuse(settings.keys() - SERVER_SETTINGS)
    try:
        target = RemoteTarget(url, model, key, retries, concurrency)
    except BareLlamaServer:
        return LocalTarget(url, concurrency, settings | {"api_key": key, "name": model}, retries)
    _refuse(set(settings))
    return target


def _refuse(names: set[str]) -> None:
    if names:
        raise MisplacedArguments(
            f"unknown model argument {', '.join(sorted(names))}; the scorer's settings apply only "
            "to a GGUF file, and a running scoreproxy has its own"
        )
