"""Checks where the results will go before the run, and writes each file whole.

Without `--overwrite`, a file is replaced only if nothing can be lost: it is empty, or it is a
report of ours that nobody has changed. A report proves that by a checksum of itself.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from scorer.errors import InputError, ScorerError

CHECKSUM = "scoreproxy-0000000000000000"  # a report holds this, and `write_report` fills it in
_CHECKSUMS = re.compile(rb"scoreproxy-[0-9a-f]{16}")
_LARGEST_REPORT = 2**28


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


def require_free(path: Path) -> None:
    if path.exists() and (size := path.stat().st_size):
        content = path.read_bytes() if size <= _LARGEST_REPORT else b""
        if not (_CHECKSUMS.search(content) and _with_checksum(content) == content):
            raise InputError(f"{path} already exists; name another output, or pass --overwrite")


def write_report(path: Path, text: str, overwrites: bool) -> None:
    if not overwrites:
        require_free(path)  # it may have been changed during the run
    with replacing(path) as stream:
        stream.write(_with_checksum(text.encode()))


def _with_checksum(content: bytes) -> bytes:
    checksum = hashlib.sha256(_CHECKSUMS.sub(b"", content)).hexdigest()[:16]
    return _CHECKSUMS.sub(f"scoreproxy-{checksum}".encode(), content)


def digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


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
