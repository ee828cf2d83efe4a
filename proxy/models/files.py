"""Finds the files that llama-server names, and hashes them."""

import asyncio
import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence

import psutil

from proxy.errors import ApiError
from proxy.tasks import Once
from scorer.messages import FileVersion

_FIRST_SHARD = re.compile(r"-00001-of-(\d{5})\.gguf$")
_digests: dict[FileVersion, Once[str]] = {}


def _folders_of_processes_naming(path: str) -> Iterator[str]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "llama" in process.name() and any(path in word for word in process.cmdline()):
                yield process.cwd()


def find(path: str, beside: str | None = None) -> str | None:
    """A path of llama-server's, which may be relative or belong to another container."""
    candidates = []
    if not os.path.isabs(path):
        candidates += [os.path.join(cwd, path) for cwd in _folders_of_processes_naming(path)]
    candidates.append(path)
    if beside:
        candidates.append(os.path.join(os.path.dirname(beside), os.path.basename(path)))
    return next((os.path.abspath(found) for found in candidates if os.path.isfile(found)), None)


def versions(path: str) -> tuple[FileVersion, ...]:
    """Of a GGUF, or of all its parts if it is split."""
    paths = [path]
    if shard := _FIRST_SHARD.search(path):
        stem, total = path[: shard.start()], shard[1]
        paths += [f"{stem}-{n:05}-of-{total}.gguf" for n in range(2, int(total) + 1)]
    try:
        return tuple(FileVersion.of(part) for part in paths)
    except OSError as error:
        raise _unreadable(error) from None


async def digest(files: Sequence[FileVersion]) -> str:
    """The SHA-256 of a file, or that of several files' digests."""
    digests = [await _digest_of(file) for file in files]
    return digests[0] if len(files) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


async def _digest_of(file: FileVersion) -> str:
    async def compute() -> str:
        hasher = hashlib.sha256()
        try:
            with open(file.path, "rb") as stream:
                # In steps, since a thread that hashed a whole model would hold up the exit.
                while block := await asyncio.to_thread(stream.read, 2**22):
                    await asyncio.to_thread(hasher.update, block)
        except OSError as error:
            raise _unreadable(error) from None
        if not file.is_current():
            raise ApiError(503, f"{file.path} changed while it was read", retry_after=1)
        return hasher.hexdigest()

    return await _digests.setdefault(file, Once()).get(compute)


def _unreadable(error: OSError) -> ApiError:
    message = f"cannot read {error.filename}: {error.strerror}; name the GGUF with --model"
    return ApiError(503, message, retry_after=5)
