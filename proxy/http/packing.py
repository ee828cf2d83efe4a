"""Packs a body's token ids in arrays. Pickling or freeing long lists would block the loop."""

from array import array
from typing import Any


def pack_ids(fields: dict[str, Any]) -> None:
    """Changes `fields` in place, in every field where one of our routes takes ids."""
    items = fields.get("items")
    for holder in [fields, *(items if isinstance(items, list) else ())]:
        if isinstance(holder, dict):
            for name in holder.keys() & {"prompt", "tokens", "context", "query", "text"}:
                holder[name] = _packed(holder[name])
            for name in ("prompt", "prompts", "continuations", "items", "prompt_logprob_token_ids"):
                if isinstance(holder.get(name), list):
                    holder[name] = list(map(_packed, holder[name]))


def _packed(value: Any) -> Any:
    try:
        is_ids = isinstance(value, list) and set(map(type, value)) == {int}
        return array("i", value) if is_ids else value
    except OverflowError:
        return value
