"""Picks the models out of what a folder or a glob such as `repo/*.gguf` gives."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scorer import identity
from scorer.commands.settings import SEPARATOR
from scorer.compare.inputs import logged
from scorer.errors import InputError
from scorer.opening import folders
from scorer.opening.names import is_address
from scorer.reader.files import as_text

_KINDS = {
    **dict.fromkeys(("mmproj", "clip"), "a projector"),
    "imatrix": "an importance matrix",
    "adapter": "an adapter",
    "controlvector": "a control vector",
}
# These keys come first in a GGUF. The package `gguf` would take seconds to parse a whole header.
_KIND = re.compile(
    rb"general\.(?:type|architecture)\x08\0{3}.\0{7}(%b)" % "|".join(_KINDS).encode(), re.S
)
_DRAFT = re.compile("mtp-|dflash-|eagle3-|dspark-")
# `repo/*` gives these too. Any other file that is not a GGUF may be a mistake, and is refused.
_OLD_MATRIX = re.compile(r"imatrix.*\.dat$|imatrix$")
_ABOUT = re.compile(r"(README\.md|LICENSE.*|config\.json|params|template|.*\.(png|jpe?g|webp))$")


class Given(NamedTuple):
    source: str  # a path, a name or a URL
    settings: str | None


def select(arguments: Sequence[str]) -> tuple[list[Given], list[str]]:
    """The models, of which the first is the reference, and a note on each kind of file left out."""
    listed = [g for n, text in enumerate(arguments) for g in _expanded(_split(text), n == 0)]
    models, left_out, sources = [], dict[str, list[str]](), {given.source for given in listed}
    for source, settings in listed:
        first = identity.first_shard(source) if os.path.isfile(source) else source
        is_later_shard = first != source and first in sources
        if kind := "read with its first shard" if is_later_shard else _other_kind(source):
            left_out.setdefault(kind, []).append(as_text(Path(source).name))
        else:
            models.append(Given(first, settings))
            sources.add(first)
    notes = [
        f"Not a model of its own, but {k}: {', '.join(names)}." for k, names in left_out.items()
    ]
    if not models:
        raise InputError(f"no model is named. {' '.join(notes)}")
    return models, notes


def _split(text: str) -> Given:
    source, *own = [text] if os.path.exists(text) else SEPARATOR.split(text, maxsplit=1)
    return Given(os.path.expanduser(source), own[0] if own else None)


def _expanded(given: Given, is_first: bool) -> list[Given]:
    source, found = given.source, []
    if os.path.isdir(source):
        if not (is_first and folders.weights(Path(source))):
            found = glob.glob(os.path.join(glob.escape(source), "**", "*.gguf"), recursive=True)
            found += [] if folders.weights(Path(source)) else logged.folders(source)
    elif not (os.path.lexists(source) or is_address(source)):
        paths = glob.glob(source, recursive=True)  # Windows' shells leave this to the program
        found = [one.source for path in paths for one in _expanded(Given(path, None), False)]
    return [given._replace(source=path) for path in sorted(found)] or [given]


def _other_kind(path: str) -> str | None:
    name = Path(path).name
    with suppress(OSError), open(path, "rb") as stream:
        if (start := stream.read(2**14)).startswith(b"GGUF"):
            if kind := _KIND.search(start):
                return _KINDS[kind[1].decode()]
            return "a draft for speculative decoding" if _DRAFT.match(name) else None
        if _OLD_MATRIX.search(name):
            return _KINDS["imatrix"]
        if _ABOUT.match(name):
            return "a part of the repository's description"
    return None
