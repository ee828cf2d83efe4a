"""Opens a model by its name, on the engine that the name calls for."""

import importlib.util
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from scorer.addresses import parse_address
from scorer.errors import InputError, LoadError, did_you_mean
from scorer.identity import Adapter, FileVersion
from scorer.model import Model
from scorer.opening import folders, names
from scorer.options import ScorerOptions, ScorerSettings
from scorer.original.messages import OriginalOptions, OriginalSettings
from scorer.original.model import OriginalModel
from scorer.server.api import Refusal
from scorer.server.model import ServerModel
from scorer.server.props import Props, listed_adapter, listed_model, require_served
from scorer.tasks import in_thread
from scorer.worker.local import LocalModel

S = TypeVar("S", bound=ScorerSettings)
Path = str | os.PathLike[str]
Lora = Path | Mapping[Path, float]

_FOR_A_SERVER = ("api_key", "name", "server_slots", "cache_size", "max_context", "stall_timeout")
_FOR_TRANSFORMERS = (
    *("max_memory", "trust_remote_code", "threads", "gpu_layers", "device_margin", "max_context"),
    *("cache_size", "load_timeout", "stall_timeout"),
)
_FOR_A_GGUF = ("lora", *ScorerSettings.model_fields)
_PYTORCH = ("accelerate", "torch", "transformers")


class Opened(NamedTuple):
    model: Model
    options: ScorerOptions
    adapters: tuple[Adapter, ...] = ()


def arguments_taken(name: Path, prefers_original: bool = False) -> Collection[str]:
    """The arguments of `open_model` that apply to a model of this name. It downloads nothing."""
    if names.is_address(name):
        return _FOR_A_SERVER
    is_original = prefers_original and names.is_untagged_repository(str(name))
    return _FOR_TRANSFORMERS if is_original or _is_folder(name) else _FOR_A_GGUF


async def open_model(
    stack: AsyncExitStack, name: Path, add_bos: bool | None, arguments: Mapping[str, Any]
) -> Opened:
    """`arguments` are those of `Scorer`, and None leaves one unset. `stack` closes the model."""
    given = {key: value for key, value in arguments.items() if value is not None}
    taken = arguments_taken(name)
    for key in sorted(given.keys() - taken):
        if key not in (*_FOR_A_SERVER, *_FOR_TRANSFORMERS, *_FOR_A_GGUF):
            raise InputError(f"unknown setting {key}{did_you_mean(key, taken)}", key)
        raise InputError(f"{key} does not apply to {_KINDS[taken]}", key)
    if names.is_address(name):
        opened = await _open_server(stack, str(name), add_bos, **given)
    elif _is_folder(name):
        opened = _open_original(stack, names.find(name).path, add_bos, given)
    else:
        opened = await _open_gguf(name, add_bos, **given)
    stack.push_async_callback(opened.model.close)
    return opened


_KINDS: dict[Collection[str], str] = {
    _FOR_A_SERVER: "a llama-server, which has its own settings and adapters",
    _FOR_TRANSFORMERS: "a Transformers model",
    _FOR_A_GGUF: "a GGUF file",
}


def _is_folder(name: Path) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def _checked(kind: type[S], given: Mapping[str, Any]) -> S:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    raise InputError(f"{name}: {problem['msg'].removeprefix('Value error, ')}", name)


async def _open_gguf(
    name: Path, add_bos: bool | None, /, lora: Lora | None = None, **given: Any
) -> Opened:
    settings = _checked(ScorerSettings, given)  # before a download, which may take an hour
    found = await in_thread(names.find, name)
    own = lora if isinstance(lora, Mapping) else {lora: 1.0} if lora else {}
    scales = (*found.adapters.items(), *own.items())
    adapters = tuple(Adapter.of(os.fspath(path), scale) for path, scale in scales if scale)
    options = ScorerOptions.of(found.path, settings, add_bos)
    return Opened(LocalModel(options, find_projector=found.projector), options, adapters)


async def _open_server(
    stack: AsyncExitStack,
    address: str,
    add_bos: bool | None,
    /,
    api_key: str | None = None,
    name: str | None = None,
    **given: Any,
) -> Opened:
    from scorer.server.client import Client

    options = ScorerOptions((), _checked(ScorerSettings, given), add_bos)
    client = Client(parse_address(address).root, api_key, name)
    stack.push_async_callback(client.close)
    try:
        props, listing = Props.parse(await client("/props")), await client("/v1/models")
        if props.is_router:
            known = ", ".join(entry["id"] for entry in listing["data"])
            reason = f"this llama-server is a router; name one of its models: {known}"
            raise InputError(reason, "model")
        require_served(name, props.model_path, listed_model(listing, name))
        listed = await client("/lora-adapters")
    except Refusal as refusal:
        cause = "it is not scoreproxy or llama-server" if refusal.status == 404 else refusal
        raise LoadError(f"cannot score on {client.address}: {cause}") from None
    adapters = tuple(listed_adapter(entry, entry["scale"]) for entry in listed if entry["scale"])
    return Opened(ServerModel(client, props, name, options), options, adapters)


def _open_original(
    stack: AsyncExitStack, folder: str, add_bos: bool | None, given: Mapping[str, Any]
) -> Opened:
    files = tuple(FileVersion.of(str(file)) for file in folders.files(folder))
    if missing := ", ".join(name for name in _PYTORCH if importlib.util.find_spec(name) is None):
        cure = "install scoreproxy with its extra [transformers]"
        raise LoadError(f"{folder} is a Transformers model, which needs {missing}: {cure}")
    settings = _checked(OriginalSettings, given)
    # The weights load within a command, and a process that is silent for longer is stopped.
    patience = max(settings.stall_timeout, settings.load_timeout)
    # The Transformers process makes this folder, since it can remove it if we are killed.
    scratch = os.path.join(tempfile.gettempdir(), f"scoreproxy-{secrets.token_hex(8)}")
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    options = OriginalOptions(
        files,
        settings.model_copy(update={"stall_timeout": patience}),
        add_bos,
        folder=folder,
        scratch=scratch,
        max_memory=settings.max_memory,
        trust_remote_code=settings.trust_remote_code,
    )
    return Opened(OriginalModel(options), options)
