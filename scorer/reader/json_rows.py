"""Reads JSON Lines, and JSON files that hold rows one after another, in a list, or as a table."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from scorer.errors import InputError
from scorer.reader import files, orientations
from scorer.reader.files import InputFile
from scorer.reader.lines import Lines
from scorer.reader.rows import Row, is_message, numbered_names

_DEEPEST = 40  # Parquet's readers refuse about 50 levels of lists
_READ_AT_ONCE = 2**16
_START_OF_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined may each have a BOM
_DECODER = json.JSONDecoder()
_SKIPPER = json.JSONDecoder(parse_int=len)  # finds the end of a value that has too long a number


def starts_with_object(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*){0,2}\{\s*"', head))


def rows(file: InputFile, head: str, rest: IO[str]) -> Iterator[Row]:
    first, second = _first_lines(head)
    if file.suffix in (".jsonl", ".ndjson") and not second:
        has_lines = not first.lstrip().startswith("[")
    else:  # The second line counts too, so that a bad first row can be skipped like any other.
        has_bad_first = second[:1] == "{" and first.lstrip()[:1] != "["
        has_lines = bool(second) and (_parsed(first) is not None or has_bad_first)
    files.require_text(head[:2], file.path)  # UTF-16 shows there
    if has_lines:
        return _json_lines(Lines(file.path, head, rest))
    found = _document(file, _Text(file, head, rest))
    return (Row(f"row {number}", _columns(value)) for number, value in enumerate(found, 1))


def _first_lines(head: str) -> list[str]:
    lines = filter(str.strip, (found[0] for found in re.finditer(r"[^\r\n]+", head)))
    return [*islice(lines, 2), "", ""][:2]


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _columns(value: Any) -> dict[str, Any] | InputError:
    if isinstance(value, dict | InputError):
        return value
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, list):
        return InputError("a row must be an object")
    if orientations.holds_messages(value):
        return {"messages": value}
    return dict(zip(numbered_names(len(value)), value, strict=True))


def _json_lines(lines: Lines) -> Iterator[Row]:
    for line in lines:
        place = f"line {lines.number}"
        try:
            values = list(_values_in(line.rstrip("\r\n")))
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')}, at column {error.colno}"
            values = [InputError(f"this is not JSON ({reason})")]
        except RecursionError:
            values = [_too_deep()]
        for value in values:
            if isinstance(value, list) and value and not orientations.holds_messages(value):
                yield from (Row(f"{place}, row {n}", _columns(v)) for n, v in enumerate(value, 1))
            else:
                yield Row(place, _columns(value))


def _values_in(line: str) -> Iterator[Any]:
    end = 0
    while found := _START_OF_VALUE.search(line, end):
        value, end = _decoded(line, found.start())
        yield value


def _decoded(text: str, start: int) -> tuple[Any, int]:
    """A value and its end. One that is JSON but cannot be a row gives way to its error."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError:
        return InputError("a number has too many digits"), _SKIPPER.raw_decode(text, start)[1]
    try:
        source = files.require_text(text[start:end])
    except InputError as error:
        return error, end
    is_too_deep = source.count("[") + source.count("{") > _DEEPEST and _depth(value) > _DEEPEST
    return _too_deep() if is_too_deep else value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [one for one in level if isinstance(one, dict | list)]:
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        depth, level = depth + 1, list(chain.from_iterable(inner))
    return depth


def _too_deep() -> InputError:
    return InputError(f"this JSON is nested too deeply, beyond {_DEEPEST} levels")


class _Text:
    """Takes one JSON value after another from a file, and holds little more than that value."""

    def __init__(self, file: InputFile, head: str, rest: IO[str]) -> None:
        self._path, self._held, self._rest = file.path, head, rest
        self._position, self._lines_before, self.taken = 0, 0, 0

    def next_character(self) -> str:
        """Empty at the end. It is not taken."""
        while not (found := _START_OF_VALUE.search(self._held, self._position)):
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._position += is_next
        return is_next

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = _decoded(self._held, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._held) - 16
                if is_cut and self._read_more():
                    continue
                raise self.refusal(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise InputError(f"{self.place()}: {_too_deep()}") from None
            if end < len(self._held) or not self._read_more():  # a number may go on
                self.taken += end - self._position
                self._position = end
                return value

    def refusal(self, reason: str, position: int | None = None) -> InputError:
        return InputError(f"{self.place(position)}: this is not JSON ({reason})")

    def place(self, position: int | None = None) -> str:
        position = min(position or self._position, len(self._held.rstrip()))
        line = self._lines_before + self._held.count("\n", 0, position) + 1
        return f"{self._path}, line {line}"

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is not parsed too often."""
        size = len(self._held) - self._position
        if size > files.ROW_LIMIT:
            cure = '; pandas saves a table row by row with orient="records"'
            raise files.too_long(self.place(), "this value", cure)
        if more := self._rest.read(max(min(size, files.ROW_LIMIT + 1 - size), _READ_AT_ONCE)):
            self._lines_before += self._held.count("\n", 0, self._position)
            self._held, self._position = self._held[self._position :] + more, 0
        return bool(more)


def _document(file: InputFile, text: _Text) -> Iterator[Any]:
    is_first = True
    while text.next_character():
        if not text.take("["):
            value = text.value()
            is_alone = is_first and isinstance(value, dict) and not text.next_character()
            yield from orientations.rows_of(value, file.layout.named) if is_alone else [value]
        elif not text.take("]"):
            items, start = _items(text), text.taken
            first = next(items)
            if is_message(first) and {"content", "value", "tool_calls", "function_call"} & {*first}:
                chat = [first]
                for message in items:
                    chat.append(message)
                    if text.taken - start > files.ROW_LIMIT:
                        raise files.too_long(text.place())
                yield next((item for item in chat if isinstance(item, InputError)), chat)
            else:
                yield from chain([first], items)
        is_first = False


def _items(text: _Text) -> Iterator[Any]:
    yield text.value()
    while not text.take("]"):
        if not text.take(","):
            raise text.refusal("expected a comma, or the end of the list")
        yield text.value()
