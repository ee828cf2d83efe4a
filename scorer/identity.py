"""Which weights a score comes from: versions of files, their digests, and the fingerprint."""

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from scorer import memo
from scorer.errors import LoadError
from scorer.tasks import start_thread

log = logging.getLogger(__name__)

_COARSEST_CLOCK = 2 * 10**9
_FIRST_SHARD = re.compile(r"-00001-of-(\d{5})\.gguf$")
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class FileVersion(NamedTuple):
    """A file's identity and times, which change when it is written to or replaced."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int = 0  # ctime, which even a write that restores the mtime moves
    device: int = 0

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        try:
            stat = os.stat(path)
        except OSError as error:
            raise _unreadable(error) from None
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_dev)

    def is_current(self) -> bool:
        """It ignores the ctime, which chmod and ln move too. `overwritten` decides those cases."""
        return (now := self.now()) is not None and now._replace(changed=self.changed) == self

    def now(self) -> "FileVersion | None":
        try:
            return FileVersion.of(self.path)
        except LoadError:
            return None

    def require_current(self) -> None:
        if not self.is_current():
            raise LoadError(f"{self.path} changed while it was read; try again", retry_after=1)

    def is_settled(self) -> bool:
        """False if it changed so recently that a coarse clock could hide another write."""
        return time.time_ns() - self.changed > _COARSEST_CLOCK


class OpenFile:
    """Notices a write to a loaded file. Removing or replacing the file does no harm."""

    def __init__(self, version: FileVersion) -> None:
        self._version = version
        try:
            self._descriptor = os.open(version.path, os.O_RDONLY)
        except OSError as error:
            raise _unreadable(error) from None

    def require_unchanged(self) -> None:
        version, now = self._version, os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (version.size, version.modified):
            raise changed_while_loaded(version)


class Adapter(NamedTuple):
    file: FileVersion
    scale: float

    @classmethod
    def of(cls, path: str, scale: float) -> "Adapter":
        # Rounded to float32 as in libllama, so that 0.1 equals the value that llama-server lists.
        return cls(FileVersion.of(absolute(path)), float(np.float32(scale)))

    @classmethod
    def on_server(cls, id: int, path: str, scale: float) -> "Adapter":
        """An adapter that only llama-server can read. Its id there stands in for the inode."""
        return cls(FileVersion(path, id, 0, 0), float(np.float32(scale)))

    @property
    def server_id(self) -> int:
        return self.file.inode


def absolute(path: str | os.PathLike[str]) -> str:
    """Child processes have another working directory."""
    return os.path.abspath(os.path.expanduser(path))


def first_shard(path: str) -> str:
    return _SHARD_NUMBER.sub("-00001", path)


def shards(path: str) -> list[str]:
    """The paths of a GGUF's shards, given the first one's. Most have only that one."""
    paths = [path]
    if shard := _FIRST_SHARD.search(path):
        stem, total = path[: shard.start()], shard[1]
        paths += [f"{stem}-{n:05}-of-{total}.gguf" for n in range(2, int(total) + 1)]
    return paths


def versions(path: str) -> tuple[FileVersion, ...]:
    """The version of a GGUF, or of each of its shards."""
    return tuple(FileVersion.of(part) for part in shards(path))


async def fingerprint(
    weights: Sequence[FileVersion], adapters: Iterable[Adapter], overrides: Mapping[str, object]
) -> str:
    """Starts with the GGUF's SHA-256, so that it can be checked against a download page."""
    changes = await describe(adapters)
    if overrides:
        changes.append(",".join(f"{name}={value}" for name, value in overrides.items()))
    tail = "-" + hashlib.sha256(" ".join(changes).encode()).hexdigest()[:8] if changes else ""
    return f"sp-{(await digest(weights))[:16]}{tail}"


async def overwritten(files: Iterable[FileVersion]) -> FileVersion | None:
    """Finds a file that has its old size and mtime but new bytes, as after `cp -p`.

    Hashing must have started when the file was opened. A file is read again only if its ctime
    has moved.
    """
    for file in files:
        moved = (now := file.now()) and now != file and file.is_current()
        if now and moved and await digest([now]) != await digest([file]):
            return file
    return None


def changed_while_loaded(file: FileVersion) -> LoadError:
    return LoadError(
        f"{file.path} was changed while it was loaded, so its scores would mix two models; load "
        "it again, in llama-server too if that serves it",
        retry_after=1,
    )


async def describe(adapters: Iterable[Adapter]) -> list[str]:
    """Names each adapter by its digest, so that its path makes no difference."""
    return [f"{await digest([adapter.file])}*{adapter.scale}" for adapter in adapters]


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
    hashing = _hashings[file] = start_thread(_sha256, file)
    return hashing


def _sha256(file: FileVersion) -> str:
    key, is_settled = ("sha256", file), file.is_settled()
    if known := memo.recall(key):
        return known
    log.info("hashing %s for its fingerprint, once", file.path)
    try:
        with open(file.path, "rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(error) from None
    file.require_current()
    if is_settled and file.now() == file:
        memo.remember(key, found)
    return found


def _unreadable(error: OSError) -> LoadError:
    return LoadError(f"cannot read {error.filename}: {error.strerror}")
