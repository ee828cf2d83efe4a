"""The flags that several commands have, and types of flags, for argparse."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any


def at_least(lowest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {lowest}")
        return int(text)

    return number


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('expected a JSON object: {"enable_thinking": false}')


_SHARED: dict[str, dict[str, Any]] = {
    "--version": {"action": "version", "version": f"%(prog)s {version('scoreproxy')}"},
    "--settings": {"metavar": "K=V,…", "help": "the scorer's, such as threads=8,gpu_layers=20"},
    "--config": {"metavar": "YAML", "help": "the proxy's file of settings"},
    "--json": {"metavar": "FILE", "type": Path, "help": "write all results"},
    "--overwrite": {"action": "store_true", "help": "replace any output, and start again"},
    "--chat-template-args": {
        "metavar": "JSON",
        "type": _json_object,
        "default": {},
        "help": "variables for the chat template",
    },
}


def share(add: Callable[..., object], *names: str) -> None:
    """`add` is a parser's or a group's `add_argument`."""
    for name in names:
        add(name, **_SHARED[name])
