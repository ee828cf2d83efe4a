"""The images of one call or request.

In text an image is a *marker*, and among ids it is one *image token*, past the vocabulary's end:

    content   "Is ", <image 0>, " red?"
    text      "Is 41...0700000000 red?"
    ids       [6470, 216, 49152, 2382, 47]      for a vocabulary of 49,152

So templates and the rules of `scorer/text` treat it as a special token, and only an engine expands
it. A marker starts with random digits of its album, so no text can spell one.
"""

import copy
import os
import re
import secrets
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.images import decoding
from scorer.text.vocabulary import Tokenizer
from scorer.work import Image

_URL = re.compile(r"data:|[a-z][a-z\d+.-]+://", re.IGNORECASE)
_DIGITS = 8  # of an image's number. Digits survive a template's `trim`, `upper` and `tojson`


class Markers(NamedTuple):
    start: str
    count_: int

    def of(self, number: int) -> str:
        return f"{self.start}{number:0{_DIGITS}}"


class Album:
    def __init__(self) -> None:
        self._start = str(10**24 + secrets.randbelow(10**24))
        self._numbers: dict[Hashable, int] = {}
        self._images: list[Image | Path] = []  # a file is read again when its turn comes

    def __len__(self) -> int:
        return len(self._images)

    @property
    def markers(self) -> Markers:
        return Markers(self._start, len(self))

    def image(self, number: int) -> Image:
        image = self._images[number]
        return decoding.of_path(image) if isinstance(image, Path) else image

    def marker(self, key: Hashable) -> str | None:
        number = self._numbers.get(key)
        return None if number is None else self.markers.of(number)

    def keep(self, key: Hashable, image: Image | Path) -> str:
        """Returns the image's marker. `key` is what it was read from."""
        same = image if isinstance(image, Path) else (image.digest,)
        self._numbers[key] = number = self._numbers.setdefault(same, len(self))
        if number == len(self):
            self._images.append(image)
        return self.markers.of(number)

    def add(self, source: Any) -> str:
        """Reads a path, bytes, a data URL, a PIL image, or an image as `datasets` stores it."""
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
            return self.marker(data) or self.keep(data, decoding.of_bytes(data))
        if isinstance(source, str) and _URL.match(source):
            return self.marker(source) or self.keep(source, decoding.of_url(source))
        if isinstance(source, str | os.PathLike):
            path = Path(os.path.abspath(os.path.expanduser(source)))
            if not self.marker(path):
                decoding.of_path(path)
            return self.keep(path, path)
        from PIL import Image as pillow

        if not isinstance(source, pillow.Image):
            found = type(source).__name__
            reason = f"an image must be a path, bytes or a PIL image, and this {found} is not"
            raise InputError(reason, "messages")
        image = decoding.of_picture(source)  # each time, since its owner may have drawn on it
        return self.keep((image.digest,), image)


class ImageTokenizer:
    """A `Tokenizer` that knows an album's markers. As libmtmd does, it splits the text at them."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        self._tokenizer, self._first = tokenizer, len(tokenizer.vocabulary)
        self._marker = re.compile(rf"{markers.start}(\d{{{_DIGITS}}})")
        self.vocabulary = vocabulary = copy.copy(tokenizer.vocabulary)
        numbers = range(markers.count_)
        vocabulary.pieces = vocabulary.pieces + [markers.of(n).encode() for n in numbers]
        vocabulary.special = vocabulary.special | {self._first + n for n in numbers}
        vocabulary.longest_piece = max(vocabulary.longest_piece, len(markers.of(0)))

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._marker.split(text)):
            if index % 2:
                ids.append(self._first + int(piece))
            elif piece:
                ids += self._tokenizer.encode(piece, parse_special)
        return ids
