"""Finds where each token starts in a text."""

import codecs
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

_Decoder = codecs.getincrementaldecoder("utf-8")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # every other byte of UTF-8 starts a character


def locate(text: str, pieces: Iterable[bytes], optional: Iterable[bool]) -> list[int]:
    """For each piece, the index of the character of `text` in which it starts.

    An optional piece is a control token, which the text may leave out. Pieces beyond the end of
    the text, such as those of a stop string, get the text's length.
    """
    decoder = _Decoder("replace")
    offsets, position, unfinished = [], 0, b""
    for piece, may_be_absent in zip(pieces, optional, strict=True):
        if not unfinished and piece.isascii():
            start, characters = position, piece.decode()
        else:
            # Bytes that this piece does not continue became replacement characters before it.
            abandoned = unfinished and piece and not _continues(unfinished, piece[0])
            start = position + (len(unfinished.decode(errors="replace")) if abandoned else 0)
            characters = decoder.decode(piece)
            unfinished = decoder.getstate()[0]
        if not text.startswith(characters, position):
            # Tokenizers drop whitespace beside special tokens, and control characters they lack.
            skipped = position
            while _may_be_dropped(text[skipped : skipped + 1]):
                if text.startswith(characters, skipped):
                    break
                skipped += 1
            if text.startswith(characters, skipped):
                start = position = skipped
            elif may_be_absent:
                characters = ""
        offsets.append(min(start, len(text)))
        position += len(characters)
    return offsets


def locate_all(text: str, pieces: list[bytes]) -> list[int]:
    """As `locate` with no optional piece, and much faster where they spell the text exactly."""
    data = b"".join(pieces)
    if data != text.encode(errors="replace") or not all(pieces):
        return locate(text, pieces, [False] * len(pieces))
    starts = list(accumulate(map(len, pieces), initial=0))[:-1]
    if data.isascii():
        return starts
    begins_character = np.frombuffer(data, np.uint8) & 0xC0 != 0x80
    offsets: list[int] = (np.cumsum(begins_character)[starts] - 1).tolist()
    return offsets


def locate_joined(pieces: list[bytes]) -> list[int]:
    """Where each piece starts in the text that they spell together."""
    return locate_all(b"".join(pieces).decode(errors="replace"), pieces)


def _may_be_dropped(character: str) -> bool:
    return character.isspace() or not character.isprintable()


def _continues(unfinished: bytes, byte: int) -> bool:
    try:
        _Decoder().decode(unfinished + bytes([byte]))
    except UnicodeDecodeError:
        return False
    return True


def whole_characters(data: bytes) -> str:
    """Decodes, leaving out a last character that is not complete."""
    return _Decoder("replace").decode(data)


def ends_of(pieces: Iterable[bytes], offsets: Iterable[int]) -> list[int]:
    """For each piece, the index that follows the character in which it ends.

    So the tokens that hold parts of one character all span that character, as in Transformers.
    """
    return [
        offset + bool(piece) + len(piece[1:].translate(None, _CONTINUATION_BYTES))
        for piece, offset in zip(pieces, offsets, strict=True)
    ]
