"""Finds the GGUF that a name stands for: a path, an Ollama model, or `org/repo:QUANT`."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from scorer import identity
from scorer.errors import LoadError
from scorer.library import hub, ollama

_NAME = re.compile(r"\w[\w.-]+(:\d+(?=/))?(/\w[\w.-]*){0,2}(:[\w.-]+)?")
_REPOSITORY = re.compile(r"(?:(?:hf|huggingface)\.co/)?([\w.-]+/[\w.-]+)(?::([\w.-]+))?")


class Found(NamedTuple):
    path: str
    adapters: Mapping[str, float] = {}  # that belong to the model, each with its scale


def is_name(model: str | os.PathLike[str]) -> bool:
    """A mistyped path must give "No such file", and never a search or a download."""
    if not isinstance(model, str) or os.path.lexists(model) or not _NAME.fullmatch(model):
        return False
    if ":" in model:
        return ".gguf:" not in model.lower()
    return not (model.lower().endswith(".gguf") or os.path.isdir(model.partition("/")[0]))


def find(model: str | os.PathLike[str]) -> Found:
    """Downloads a model of the Hugging Face Hub if it is not in the cache yet."""
    if not is_name(model):
        return Found(identity.absolute(model))
    name = str(model)
    if layers := ollama.find(name):
        return Found(layers.model, dict.fromkeys(layers.adapters, 1.0))
    if named := _REPOSITORY.fullmatch(name):
        return Found(hub.gguf(named[1], named[2]))
    raise LoadError(f"cannot read {name}: No such file, and {ollama.lacks(name)}")


def is_untagged_repository(model: str) -> bool:
    """Whether it is `org/repo`, which may hold a Transformers model as well as GGUFs."""
    named = _REPOSITORY.fullmatch(model) if is_name(model) else None
    return bool(named and model == named[1] and not ollama.find(model))
