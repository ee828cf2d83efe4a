"""Finds what a name stands for: a server, a path, an Ollama model, or a model on the Hub."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from scorer import identity
from scorer.addresses import looks_like_address
from scorer.errors import LoadError
from scorer.opening import folders, hub, ollama

_NAME = re.compile(r"\w[\w.-]+(:\d+(?=/))?(/\w[\w.-]*){0,2}(:[\w.-]+)?")
_REPOSITORY = re.compile(r"(?:(?:hf|huggingface)\.co/)?([\w.-]+/[\w.-]+)(?::([\w.-]+))?")


class Found(NamedTuple):
    path: str
    adapters: Mapping[str, float] = {}  # that belong to the model, each with its scale
    projector: Callable[[], str | None] = lambda: None  # it may have to be downloaded


def is_address(model: str | os.PathLike[str]) -> bool:
    """`box:8080` is a server, unless Ollama holds a model of that name."""
    if not isinstance(model, str) or not looks_like_address(model):
        return False
    return not (os.path.isfile(model) or os.path.isdir(model) or ollama.find(model))


def is_name(model: str | os.PathLike[str]) -> bool:
    """A mistyped path must give "No such file", and never a search or a download."""
    if not isinstance(model, str) or os.path.lexists(model) or not _NAME.fullmatch(model):
        return False
    if ":" in model:
        return ".gguf:" not in model.lower() and not is_address(model)
    return not (model.lower().endswith(".gguf") or os.path.isdir(model.partition("/")[0]))


def find(model: str | os.PathLike[str], prefers_original: bool = False) -> Found:
    """Downloads a model of the Hugging Face Hub if it is not in the cache yet.

    `org/repo` may hold a Transformers model as well as GGUFs, and `prefers_original` picks that.
    """
    if not is_name(model):
        return Found(identity.absolute(model))
    name = str(model)
    if prefers_original and is_untagged_repository(name):
        return Found(folders.download(name))
    if layers := ollama.find(name):
        return Found(layers.model, dict.fromkeys(layers.adapters, 1.0), lambda: layers.projector)
    if named := _REPOSITORY.fullmatch(name):
        path, projector = hub.gguf(named[1], named[2])
        return Found(path, projector=projector)
    raise LoadError(f"cannot read {name}: No such file, and {ollama.lacks(name)}")


def is_untagged_repository(model: str) -> bool:
    named = _REPOSITORY.fullmatch(model) if is_name(model) else None
    return bool(named and model == named[1] and not ollama.find(model))
