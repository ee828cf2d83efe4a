"""Finds the files that llama-server names."""

import contextlib
import os
from collections.abc import Iterator

import psutil


def _folders_of_processes_naming(path: str) -> Iterator[str]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "llama" in process.name() and any(path in word for word in process.cmdline()):
                yield process.cwd()


def find(path: str, beside: str | None = None) -> str | None:
    """Resolves a path from llama-server, which may be relative or inside another container."""
    candidates = []
    if not os.path.isabs(path):
        candidates += [os.path.join(cwd, path) for cwd in _folders_of_processes_naming(path)]
    candidates.append(path)
    if beside:
        candidates.append(os.path.join(os.path.dirname(beside), os.path.basename(path)))
    return next((os.path.abspath(found) for found in candidates if os.path.isfile(found)), None)
