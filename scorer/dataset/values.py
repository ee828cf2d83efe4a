"""Spells a row's values for a format that lacks their type."""

import base64
import json
from datetime import date, time


def as_json(value: object) -> str:
    """JSON has no NaN or infinity, so those become null."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=_spelled, allow_nan=False)
    except ValueError:
        return as_json(
            json.loads(json.dumps(value, default=_spelled), parse_constant=lambda _: None)
        )
    return _encodable(text)


def as_text(value: object) -> str:
    is_json = isinstance(value, dict | list | tuple | int | float)
    return as_json(value) if is_json else _encodable(_spelled(value))


def _spelled(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _encodable(text: str) -> str:
    """Half of a surrogate pair is not UTF-8. It becomes the escape that JSON has for it."""
    return text.encode(errors="backslashreplace").decode()
