"""Which weights a score comes from: versions of files, their digests, and the fingerprint."""

import asyncio
import hashlib
import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from scorer.errors import LoadError

_FIRST_SHARD = re.compile(r"-00001-of-(\d{5})\.gguf$")


class FileVersion(NamedTuple):
    """Tells a file from another one that later stands at the same path."""

    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        try:
            stat = os.stat(path)
        except OSError as error:
            raise _unreadable(error) from None
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def is_current(self) -> bool:
        try:
            return self == FileVersion.of(self.path)
        except LoadError:
            return False


class Adapter(NamedTuple):
    file: FileVersion
    scale: float

    @classmethod
    def of(cls, path: str, scale: float) -> "Adapter":
        # libllama holds a float32, so a listed and a requested 0.1 are one scale.
        return cls(FileVersion.of(path), float(np.float32(scale)))


def versions(path: str) -> tuple[FileVersion, ...]:
    """Of a GGUF, or of all its parts if it is split."""
    paths = [path]
    if shard := _FIRST_SHARD.search(path):
        stem, total = path[: shard.start()], shard[1]
        paths += [f"{stem}-{n:05}-of-{total}.gguf" for n in range(2, int(total) + 1)]
    return tuple(FileVersion.of(part) for part in paths)


async def fingerprint(
    weights: Sequence[FileVersion], adapters: Iterable[Adapter], overrides: Mapping[str, object]
) -> str:
    """Starts with the GGUF's SHA-256, so that it can be checked against a download page."""
    changes = [f"{await digest([adapter.file])}*{adapter.scale}" for adapter in adapters]
    if overrides:
        changes.append(",".join(f"{name}={value}" for name, value in overrides.items()))
    tail = "-" + hashlib.sha256(" ".join(changes).encode()).hexdigest()[:8] if changes else ""
    return f"sp-{(await digest(weights))[:16]}{tail}"


async def digest(files: Sequence[FileVersion]) -> str:
    """The SHA-256 of a file, or that of several files' digests."""
    hashings = [start_hashing(file) for file in files]
    digests = [h.result() if h.done() else await asyncio.wrap_future(h) for h in hashings]
    return digests[0] if len(files) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


_hashings: dict[FileVersion, Future[str]] = {}


def start_hashing(file: FileVersion) -> Future[str]:
    """Each version of a file is read once, unless that fails."""
    known = _hashings.get(file)
    if known and not (known.done() and known.exception()):
        return known
    hashing = _hashings[file] = Future()
    hashing.set_running_or_notify_cancel()  # a waiter who leaves cannot cancel it for the others

    def run() -> None:
        try:
            hashing.set_result(_sha256(file))
        except LoadError as error:
            hashing.set_exception(error)

    # A daemon, since a thread that hashes a whole model would hold up the exit.
    threading.Thread(target=run, name="sha256", daemon=True).start()
    return hashing


def _sha256(file: FileVersion) -> str:
    try:
        with open(file.path, "rb") as stream:
            hasher = hashlib.file_digest(stream, "sha256")
    except OSError as error:
        raise _unreadable(error) from None
    if not file.is_current():
        raise LoadError(f"{file.path} changed while it was read", retry_after=1)
    return hasher.hexdigest()


def _unreadable(error: OSError) -> LoadError:
    return LoadError(f"cannot read {error.filename}: {error.strerror}")
