"""Finds the input files, and turns their bytes into text."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from scorer.errors import InputError, ScorerError

# The most characters in a row, or in a plain text file: thirty times "War and Peace". Without a
# limit, a small compressed file could take all memory.
ROW_LIMIT = 100_000_000

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_DATA_SETS = (".parquet", ".arrow", ".jsonl", ".ndjson")
# The Hugging Face Hub and `save_to_disk` put these beside a data set's rows.
_ABOUT_A_DATA_SET = {"readme.md", "license", "license.md", "license.txt", "state.json"}
_ABOUT_A_DATA_SET |= {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}


class FileLayout(NamedTuple):
    """What the user has said about a file, where its content leaves a doubt."""

    named: tuple[str, ...] = ()  # the columns that flags name
    no_header: bool = False
    tsv_quotes: str | None = None  # "text" or "csv"
    plain: bool = False  # it is one text, even if it looks like rows


class InputFile(NamedTuple):
    path: Path
    name: str  # results get published, so this has folders only where two files need them
    argument: int = 0  # the files of one folder share this number
    is_metadata: bool = False  # it describes the data set in its folder, and is no part of it
    layout: FileLayout = FileLayout()

    @property
    def suffix(self) -> str:
        return _suffix(self.path)


def _suffix(path: Path) -> str:
    """`.jsonl` for `rows.jsonl.gz` too."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def find(arguments: Sequence[Path]) -> list[InputFile]:
    """Lists each file once. A folder gives its files at any depth, except for hidden ones."""
    found: dict[str, InputFile] = {}
    for number, given in enumerate(arguments):
        files = _inside(given, number) if given.is_dir() else [InputFile(given, given.name, number)]
        for file in files:
            with reading(file.path):
                file.path.stat()
            found.setdefault(os.path.realpath(file.path), file)
    uses = Counter(file.name for file in found.values())
    return [
        file._replace(name=as_text(file.name if uses[file.name] == 1 else str(file.path)))
        for file in found.values()
    ]


def _inside(folder: Path, argument: int) -> list[InputFile]:
    # A link that leads nowhere is listed, so that it gives an error and is not silently missed.
    inside = (p for p in folder.rglob("*") if p.is_file() or (p.is_symlink() and not p.exists()))
    relative = sorted(path.relative_to(folder) for path in inside)
    shown = [path for path in relative if not any(p.startswith(".") for p in path.parts)]
    if not shown:
        raise InputError(f"the folder {folder} holds no files")
    is_data_set = any(_suffix(path) in _DATA_SETS for path in shown)
    metadata = _ABOUT_A_DATA_SET if is_data_set else set()
    caches = {cache for path in shown for cache in _caches_beside(folder / path)}
    return [
        InputFile(folder / path, path.as_posix(), argument, is_metadata)
        for path in shown
        for is_metadata in [path.name.lower() in metadata or folder / path in caches]
    ]


def _caches_beside(state: Path) -> set[Path]:
    """`datasets` lists a saved set's files in state.json, and caches each `map` beside them."""
    if state.name != "state.json":
        return set()
    try:
        listed = json.loads(state.read_bytes())["_data_files"]
        own = {state.with_name(file["filename"]) for file in listed}
    except (ValueError, LookupError, TypeError):  # it is another program's
        return set()
    if missing := sorted(path for path in own if not path.exists()):
        raise InputError(f"{missing[0]} is missing, though state.json lists it")
    return set(state.parent.glob("*.arrow")) - own


def as_text(name: str) -> str:
    """Replaces the bytes of a file name that are not UTF-8, since JSON cannot hold them."""
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any failure to read it. Each decompressor has errors of its own."""
    try:
        yield
    except ScorerError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from None


def decoded(stream: IO[bytes]) -> IO[str]:
    """A byte that is not UTF-8 is kept for `require_text`, so that only its own row is bad.

    Line ends are kept too, since those inside a quoted cell are part of its text.
    """
    return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")


def too_long(place: object, what: str = "this row", cure: str = "") -> InputError:
    return InputError(f"{place}: {what} is over the limit of {ROW_LIMIT:,} characters{cure}")


def require_text(text: str, path: Path | None = None) -> str:
    """With `path`, the text is that whole file, and an error gives the line."""

    def refusal(offset: int, problem: str) -> InputError:
        line = text.count("\n", 0, offset) + 1
        return InputError(f"{path}, line {line}: {problem}" if path else problem)

    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise refusal(error.start, "this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise refusal(text.index("\0"), "text cannot hold a zero byte; save it as UTF-8")
    return text


def read(path: Path) -> str:
    """The whole of a small text file."""
    with reading(path), path.open("rb") as stream:
        text = require_text(io.StringIO(decoded(stream).read(), newline=None).read(), path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Puts a place, such as "chats.jsonl, line 3", before the message of an input error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
