"""Slow results that are kept on disk between runs. Losing or damaging them only costs time."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_FORMAT = 1


def recall(key: object) -> str | None:
    """Results are stored under the `repr` of `key`, so that must hold all that they depend on."""
    with contextlib.suppress(OSError, ValueError):
        value, _, checksum = _path(key).read_text(encoding="ascii").rpartition(" ")
        if checksum == _hash((key, value)):
            return value
    return None


def remember(key: object, value: str) -> None:
    path = _path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(f"{value} {_hash((key, value))}", encoding="ascii")
        os.replace(partial, path)


def _path(key: object) -> Path:
    return platformdirs.user_cache_path("scoreproxy") / f"memo-{_FORMAT}" / _hash(key)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
