"""Opens the model that a `Scorer` is given: a GGUF's path or name, or a llama-server's URL."""

import warnings
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from scorer.errors import InputError, LoadError
from scorer.identity import Adapter
from scorer.library import inputs, names
from scorer.library.inputs import Lora, Path
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.server.api import Refusal
from scorer.server.model import ServerModel
from scorer.server.props import Props, listed_adapter, listed_model
from scorer.tasks import in_thread
from scorer.worker.local import LocalModel

SERVER_SETTINGS = ("server_slots", "cache_size", "max_context", "stall_timeout")


class Opened(NamedTuple):
    model: Model
    options: ScorerOptions
    adapters: tuple[Adapter, ...]


def is_url(model: Path) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://"))


async def open_file(
    stack: AsyncExitStack,
    path: Path,
    add_bos: bool | None,
    lora: Lora | None,
    settings: Mapping[str, Any],
) -> Opened:
    checked = inputs.settings(settings)  # before a download, which may take an hour
    found = await in_thread(names.find, path)
    options = ScorerOptions.of(inputs.model_path(found.path), checked, add_bos)
    adapters = inputs.adapters(dict(found.adapters.items())) + inputs.adapters(lora)
    opened = Opened(LocalModel(options), options, adapters)
    stack.push_async_callback(opened.model.close)
    return opened


async def open_server(
    stack: AsyncExitStack,
    url: str,
    add_bos: bool | None,
    key: str | None,
    name: str | None,
    settings: Mapping[str, Any],
) -> Opened:
    from scorer.server.client import Client

    options = ScorerOptions((), inputs.settings(settings), add_bos)
    for setting in settings.keys() - SERVER_SETTINGS:
        raise InputError(f"{setting} applies to a GGUF file, and not to a llama-server", setting)
    client = Client(url, key, name)
    stack.push_async_callback(client.close)
    try:
        props = Props.parse(await client("/props"))
    except Refusal as refusal:
        raise LoadError(str(refusal)) from None
    if props.is_router:
        names = ", ".join(entry["id"] for entry in (await client("/v1/models"))["data"])
        raise InputError(f"this llama-server is a router; name one of its models: {names}", "model")
    entry = listed_model(await client("/v1/models"), name)
    file = PureWindowsPath(props.model_path)
    if name not in (None, file.name, file.stem, entry.get("id"), *entry.get("aliases", ())):
        warnings.warn(
            f"{name} is not served; these will be the scores of {file.name}", stacklevel=1
        )
    listed = await client("/lora-adapters")
    adapters = tuple(listed_adapter(entry, entry["scale"]) for entry in listed if entry["scale"])
    model = ServerModel(client, props, name, options)
    return Opened(model, options, adapters)
