"""A model's settings on the command line, such as `threads=8,cache_type=q4_0`."""

import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from scorer.errors import InputError
from scorer.options import scaled_path
from scorer.reader import files

# A value may hold commas and colons (tensor_split=3,1), so only one before "name=" separates.
SEPARATOR = re.compile(r"[:,]\s*(?=[A-Za-z][\w-]*=)")


def pairs(text: str | None) -> list[tuple[str, str]]:
    found = []
    for name, _, value in (part.partition("=") for part in SEPARATOR.split(text or "") if text):
        if not value:
            raise InputError(f"expected settings such as threads=8,cache_type=q8_0, but got {name}")
        if (name := name.replace("-", "_")) == "cache_type":
            found += [(f"{name}_{side}", value.lower()) for side in "kv"]
        else:
            found.append((name, value))
    return found


def arguments_of(settings: list[tuple[str, str]]) -> dict[str, Any]:
    """For `Scorer`."""
    arguments: dict[str, Any] = {}
    for name, value in settings:
        if name == "lora":
            arguments.setdefault("lora", {}).update([scaled_path(value)])
        elif name == "chat_template":
            arguments[name] = files.read(Path(value).expanduser())
        elif name == "add_bos":
            try:
                arguments[name] = TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise InputError("add_bos must be true or false") from None
        elif name in ("model", "lazy", "self"):  # `Scorer` takes these, but they are not settings
            raise InputError(f"unknown setting {name}")
        else:
            arguments[name] = value
    return arguments


def template_files(settings: list[tuple[str, str]]) -> list[Path]:
    return [Path(value).expanduser() for name, value in settings if name == "chat_template"]
