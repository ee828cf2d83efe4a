"""Opens the target that a harness names: a model, a running scoreproxy or a bare llama-server."""

import re
from collections.abc import Mapping
from typing import Any

from proxy.harness.local import LocalTarget
from proxy.harness.remote import RemoteTarget
from scorer import InputError
from scorer.addresses import parse_address
from scorer.opening.names import is_address
from scorer.server.api import Refusal

Target = LocalTarget | RemoteTarget

CONCURRENCY = 2
RETRIES = 8


def as_address(base_url: str) -> str:
    """A `base_url` is never a model's name, so it may be a bare port or a bare host."""
    if base_url.isdecimal():
        return f":{base_url}"
    return base_url if is_address(base_url) else f"http://{base_url}"


def refuse_secrets(arguments: Mapping[str, Any]) -> None:
    """Harnesses save a model's arguments with their results."""
    if "api_key" in arguments:
        raise InputError("put the key in LLAMA_API_KEY, since arguments are saved with the results")
    if any(re.match(r"https?://[^/]*@", str(value)) for value in arguments.values()):
        raise InputError("an address with a password would be saved with the results")


def open_target(
    name: str, model: str | None, retries: int, concurrency: int, settings: dict[str, Any]
) -> Target:
    """`model` picks a router's model, and `settings` are for `Scorer`."""
    if not is_address(name):
        return LocalTarget(name, None, concurrency, 0, settings | {"name": model})
    address = parse_address(name).root
    try:
        target = RemoteTarget(address, model, settings.get("api_key"), retries, concurrency)
    except Refusal as refusal:
        if refusal.status != 404:  # a bare llama-server lacks our routes
            raise
        return LocalTarget(name, address, concurrency, retries, settings | {"name": model})
    if misplaced := sorted(settings.keys() - {"api_key"}):
        raise InputError(
            f"unknown model argument {', '.join(misplaced)}; the scorer's settings apply only "
            "to a GGUF file, and a running scoreproxy has its own"
        )
    return target
