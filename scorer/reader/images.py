"""Reads a row's `image` or `images` column, and puts its images into the row's chats."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scorer.errors import InputError
from scorer.reader import chats, messages
from scorer.reader.chats import Conversation
from scorer.reader.fields import Fields

COLUMNS = ("images", "image")
_PLACE = "<image>"  # as LLaVA's and LLaMA-Factory's sets mark it

Part = dict[str, Any]  # of a message


def of_cell(cell: Any, folder: Path | None) -> list[Part]:
    """A path, a data URL, bytes, an image as `datasets` stores it, or a list of those."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = messages.structure(cell)
    listed = cell if isinstance(cell, list) else [cell] * (cell not in (None, ""))
    return [_part(one, folder) for one in listed]


def _part(given: Any, folder: Path | None) -> Part:
    source = (given.get("bytes") or given.get("path")) if isinstance(given, dict) else given
    if not (source and isinstance(source, str | bytes)):
        raise InputError('an image must be a path, or an object with "bytes" or a "path"')
    if isinstance(source, bytes) or source.startswith("data:") or "://" in source:
        return {"type": "image", "image": source}
    try:
        with (path := _found(source, folder)).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the image {source[:200]}: {cause}") from None
    return {"type": "image", "image": path, "digest": digest}  # so a resumed run sees a change


def _found(name: str, folder: Path | None) -> Path:
    """Some sets name their files from their own folder, and some from the working one."""
    here, beside = (
        Path(os.path.abspath(base / os.path.expanduser(name)))
        for base in (Path(), folder or Path())
    )
    if here.is_file() and beside.is_file() and not here.samefile(beside):
        raise InputError(f"{name} could be {beside} or {here}; run the command in {folder}")
    for path in (beside, here):
        if path.is_file():
            return path
    raise InputError(f"cannot read the image {name[:200]}: there is no file at {beside}"[:500])


def take(fields: Fields, chat_columns: Sequence[str]) -> list[Part]:
    """Takes the images out of a row, and leaves a mark where a message has a part for one."""
    cells = [of_cell(fields.replace(name, None), fields.folder) for name in COLUMNS]
    if all(cells) and cells[0] != cells[1]:
        raise InputError('"image" and "images" hold different images; remove one of the columns')
    for name in chat_columns if any(cells) else ():
        chat = messages.decoded(fields.take(name))
        if chats.is_listed(listed := messages.structure(chat, is_text_allowed=True)):
            fields.replace(name, [_with_marks(messages.decoded(one)) for one in listed])
    return cells[0] or cells[1]


def _with_marks(message: Any) -> Any:
    def marked(part: Any) -> Any:
        is_image = isinstance(part, dict) and part.get("type") == "image"
        is_blank = is_image and not any(map(part.get, ("image", "url", "path")))
        return {"text": _PLACE} if is_blank else part

    content = message.get("content") if isinstance(message, dict) else None
    return message | {"content": [*map(marked, content)]} if isinstance(content, list) else message


def placed(chat: Conversation, images: list[Part]) -> Conversation:
    """With no marks, the images start the first message from the user, as in TRL."""
    turns = [dict(turn) for turn in chat.messages]
    marks = sum(turn["content"].count(_PLACE) for turn in turns)
    if not marks and (asked := next((t for t in turns if t["role"] == "user"), None)):
        asked["content"] = _PLACE * len(images) + asked["content"]
    elif marks != len(images):
        raise InputError(f"the chat has {marks} places for an image, and the row has {len(images)}")
    remaining = iter(images)

    def parts(text: str) -> Iterator[Part]:
        for index, piece in enumerate(text.split(_PLACE)):
            yield from [next(remaining)] if index else ()
            yield {"type": "text", "text": piece}

    for turn in turns:
        if _PLACE in turn["content"]:
            turn["content"] = [*parts(turn["content"])]
    return chat._replace(messages=turns)
