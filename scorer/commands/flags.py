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


def with_escapes(text: str) -> str:
    """Few shells make it easy to type a line break or a tab."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


_SHARED: dict[str, dict[str, Any]] = {
    "--version": {"action": "version", "version": f"%(prog)s {version('scoreproxy')}"},
    "--settings": {"metavar": "K=V,…", "help": "the scorer's, such as threads=8,gpu_layers=20"},
    "--config": {"metavar": "YAML", "help": "the proxy's file of settings"},
    "--json": {"metavar": "FILE", "type": Path, "help": "write all results"},
    "--overwrite": {"action": "store_true", "help": "replace any output, and start again"},
    "--plain": {"action": "store_true", "help": "read each file as one text, a table or JSON too"},
    "--no-header": {"action": "store_true", "help": "name a table's columns column_1, column_2, …"},
    "--tsv-quotes": {
        "choices": ("text", "csv"),
        "help": "whether a TSV's quotes are text, or enclose cells (default: as the file shows)",
    },
    "--separator": {
        "metavar": "TEXT",
        "type": with_escapes,
        "help": "goes between a context and its continuation, such as ' ' or '\\n'",
    },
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
