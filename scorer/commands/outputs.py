"""Checks where the results will go before the run, and writes each file whole."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from scorer.errors import InputError, ScorerError


def check(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = set(map(_identity, inputs))
    for path in outputs:
        place = _resolved(path)
        if place.is_symlink():
            raise InputError(f"cannot write {path}: it is a symbolic link that leads in a circle")
        if os.path.exists(place) and not place.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device")
        if not (os.path.isdir(place.parent) and os.access(place.parent, os.W_OK)):
            raise InputError(f"cannot write {path}: its folder is missing or read-only")
        for written in (place, _draft(place)):
            if _identity(written) in taken:
                shown = path if written is place else written
                raise InputError(
                    f"cannot write {shown}: this run already reads or writes that file"
                )
            taken.add(_identity(written))
        if place.suffix.lower() in (".gguf", ".safetensors"):
            raise InputError(
                f"cannot write {path}: a name ending in {place.suffix} may be a model's"
            )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes to a temporary name first, so that the file appears whole or not at all."""
    place = _resolved(path)
    draft = _draft(place)
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(place)
    except OSError as error:
        raise ScorerError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links


def _draft(place: Path) -> Path:
    return place.with_name(f"{place.name}.writing")  # a fixed name, so killed runs leave only one


def _identity(path: Path) -> object:
    """Two paths can name one file, as on a Mac or on Windows if they differ only in case."""
    with suppress(OSError):
        if (found := path.stat()).st_ino:
            return found.st_dev, found.st_ino
    return os.path.normcase(_resolved(path))
