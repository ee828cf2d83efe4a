"""The parts of a message that hold images, as OpenAI's clients and Transformers write them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from scorer.errors import InputError


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def source_of(part: Mapping[str, Any]) -> Any:
    """A URL, or in the library also a path, bytes or a PIL image."""
    given = (part.get(name) for name in ("image_url", "image", "url", "path"))
    source = next((value for value in given if value is not None), None)
    if isinstance(source, Mapping) and "url" in source:
        source = source["url"]
    if source is None:
        raise InputError("a message has a part for an image, with no image in it", "messages")
    return source


def _parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def images_in(messages: Sequence[Any]) -> Iterator[Any]:
    return (part for message in messages for part in _parts_of(message) if is_image(part))


def has_images(messages: Sequence[Any]) -> bool:
    return any(images_in(messages))


def with_markers(messages: Sequence[Any], marker: Callable[[Any], str]) -> list[Any]:
    """Each message that holds an image gets one string, with `marker(source)` in its place.

    As in llama-server, a line break stands between two texts, and none beside an image.
    """

    def joined(parts: Sequence[Any]) -> str:
        text, follows_text = "", False
        for part in parts:
            if is_image(part):
                text += marker(source_of(part))
            elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
                text += "\n" * (follows_text and bool(text)) + part["text"]
            else:
                raise InputError(
                    "only text and images can be scored, not audio or video", "messages"
                )
            follows_text = not is_image(part)
        return text

    return [
        {**message, "content": joined(parts)}
        if any(map(is_image, parts := _parts_of(message)))
        else message
        for message in messages
    ]
