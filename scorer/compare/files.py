"""Reads the user's files, and writes ours."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from scorer.errors import InputError

_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class InputFile(NamedTuple):
    path: Path
    name: str  # for results, which get published: no more of the path than tells files apart


def find(arguments: Sequence[Path]) -> list[InputFile]:
    """Each file once. A folder gives all that it holds, at any depth, but for hidden files."""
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
    return [
        InputFile(p, as_text(name if uses[name] == 1 else str(p))) for p, name in found.values()
    ]


def as_text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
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
        raise InputError(f"{path}, line {line}: a zero byte, so not text; save it as UTF-8")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def read_prose(path: Path) -> str:
    """Without the blank lines at its ends, which depend on the editor."""
    return _LEADING_BLANK_LINES.sub("", read(path)).rstrip()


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
            raise InputError(f"cannot write {path}: that is a model's name")
        taken.add(place)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.writing")  # the next run reuses what a kill leaves
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
