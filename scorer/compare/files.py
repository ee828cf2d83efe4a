"""Finds and reads the input files, and writes the output files."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from scorer.errors import InputError


class InputFile(NamedTuple):
    path: Path
    name: str  # results get published, so this has folders only where two files need them


def find(arguments: Sequence[Path]) -> list[InputFile]:
    """Lists each file once. A folder gives its files at any depth, except for hidden ones."""
    found: dict[Path, InputFile] = {}
    for given in arguments:
        files = [InputFile(given, given.name)]
        if given.is_dir():
            inside = sorted(path.relative_to(given) for path in given.rglob("*") if path.is_file())
            shown = [path for path in inside if not any(p.startswith(".") for p in path.parts)]
            files = [InputFile(given / path, path.as_posix()) for path in shown]
            if not files:
                raise InputError(f"the folder {given} holds no files")
        for file in files:
            found.setdefault(file.path.resolve(), file)
    uses = Counter(file.name for file in found.values())
    return [InputFile(p, as_text(n if uses[n] == 1 else str(p))) for p, n in found.values()]


def as_text(name: str) -> str:
    """Replaces the bytes of a file name that are not UTF-8, since JSON cannot hold them."""
    return os.fsencode(name).decode(errors="replace")


def read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: text cannot hold a zero byte; save it as UTF-8")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_prose(path: Path) -> str:
    """Drops the blank lines at both ends, since those depend on the editor that saved it."""
    return re.sub(r"\A\s*\n", "", read(path)).rstrip()


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Puts a place, such as "chats.jsonl, line 3", before the message of an input error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        place = path.resolve()
        if place in taken:
            raise InputError(f"cannot write {path}: this run already reads or writes that file")
        if place.exists() and not place.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device")
        if not (place.parent.is_dir() and os.access(place.parent, os.W_OK)):
            raise InputError(f"cannot write {path}: its folder is missing or read-only")
        if place.suffix == ".gguf":
            raise InputError(f"cannot write {path}: a name that ends in .gguf may be a model's")
        taken.add(place)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes to a temporary name first, so that the file appears whole or not at all."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.writing")  # a fixed name, so killed runs leave only one
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
