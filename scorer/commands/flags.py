"""Types of flags, for argparse."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def at_least(lowest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {lowest}")
        return int(text)

    return number


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('expected a JSON object: {"enable_thinking": false}')
