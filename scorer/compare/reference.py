"""A saved reference: a ZIP of JSON and NumPy arrays, which docs/compare.md describes.

These files get published, so nothing in one is trusted until it has been checked.
"""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
import orjson
from numpy.lib import format as npy
from pydantic import TypeAdapter, ValidationError

from scorer.compare import files, questions
from scorer.compare.corpus import WINDOW, Corpus
from scorer.compare.divergence import PREDICTION, SKETCH, SLOTS, Doubles, Records
from scorer.compare.models import Identity, Pieces
from scorer.compare.questions import Strict, Task
from scorer.errors import InputError

FORMAT = "scoreproxy-reference"
VERSION = 1

_TASKS = TypeAdapter(list[Task])
_TYPES: dict[str, np.dtype[Any]] = {
    "tokens": np.dtype("<i4"),
    "scored": np.dtype("u1"),
    "windows": WINDOW,
    "pieces": np.dtype("u1"),
    "piece_lengths": np.dtype("<u4"),
    "spare": np.dtype("u1"),
    "answers": np.dtype("<f8"),
    "sketches": SKETCH,
}
_ROWS_AT_ONCE = 1024
# Prompts with shared examples pack well, but only a hostile file unpacks to more than this.
_MOST_GROWTH, _ALWAYS_ALLOWED = 100, 2**26
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, OSError, RuntimeError)


class Header(Strict):
    format: Literal["scoreproxy-reference"]
    version: Literal[1]
    model: Identity
    add_bos: bool | None
    files: list[str]
    notes: list[str]
    llama_cpp_python: str


@dataclass(frozen=True)
class Inputs:
    """All that a candidate is asked."""

    corpus: Corpus
    tasks: list[Task]
    pieces: Pieces
    add_bos: bool | None

    def digest(self, fingerprint: str, llama_cpp_python: str) -> str:
        """Equal for two runs that would save the same scores."""
        corpus = self.corpus
        digest = hashlib.sha256(
            orjson.dumps([VERSION, fingerprint, llama_cpp_python, corpus.files])
        )
        for array in (corpus.tokens, corpus.scored, corpus.windows):
            digest.update(array.tobytes())
        digest.update(_TASKS.dump_json(self.tasks))
        return digest.hexdigest()


def is_archive(path: Path) -> bool:
    """By its first bytes, so that one which is cut short is still named for what it is."""
    try:
        with path.open("rb") as stream:
            return stream.read(2) == b"PK"
    except OSError:
        return False


def write(
    path: Path,
    header: Header,
    inputs: Inputs,
    answers: Doubles,
    sketches: Iterable[bytes],
    compress: bool,
) -> None:
    corpus, pieces = inputs.corpus, inputs.pieces
    arrays = {
        "tokens": corpus.tokens,
        "scored": corpus.scored,
        "windows": corpus.windows,
        "pieces": np.frombuffer(b"".join(pieces.spellings), np.uint8),
        "piece_lengths": list(map(len, pieces.spellings)),
        "spare": pieces.spare,
        "answers": answers,
    }
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with files.replacing(path) as stream, zipfile.ZipFile(stream, "w", method, True, 1) as archive:

        def add(name: str, parts: Iterable[bytes], count: int | None = None) -> None:
            suffix = ".json" if count is None else ".npy"
            with archive.open(name + suffix, "w", force_zip64=True) as member:
                if count is not None:
                    layout = {"descr": npy.dtype_to_descr(_TYPES[name]), "shape": (count,)}
                    npy.write_array_header_1_0(member, layout | {"fortran_order": False})
                for part in parts:
                    member.write(part)

        add("header", [header.model_dump_json(indent=1).encode()])
        add("tasks", [_TASKS.dump_json(inputs.tasks)])
        for name, values in arrays.items():
            array = np.asarray(values, _TYPES[name])
            add(name, [array.tobytes()], len(array))
        add("sketches", sketches, corpus.sketches)


class Reference:
    """Opening one checks all of it. Its sketches stay on disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading():
            self._archive = zipfile.ZipFile(path)  # kept open, in case the file is replaced
            try:
                self._read()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._archive.close()

    def sketches(self, counts: Iterable[int]) -> Iterator[Records]:
        """The next so many, for each count."""
        with self._reading(), self._open("sketches") as (member, _):
            for count in counts:
                yield np.frombuffer(member.read(int(count) * SKETCH.itemsize), SKETCH, count)

    def _read(self) -> None:
        members = self._archive.infolist()
        most = _MOST_GROWTH * self._path.stat().st_size + _ALWAYS_ALLOWED
        _require(sum(member.file_size for member in members) <= most, "it unpacks to too much")
        methods = {member.compress_type for member in members}
        _require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "unknown compression")
        self.header = self._header()
        pieces, tasks = self._pieces(), _TASKS.validate_json(self._bytes("tasks.json"))
        corpus = self._corpus(len(pieces.spellings))
        _require(corpus.rows or tasks, "it holds nothing to score")
        self.inputs = Inputs(corpus, tasks, pieces, self.header.add_bos)
        self.answers: Doubles = self._array("answers")
        choices = questions.count_choices(questions.all_of(tasks))
        _require(len(self.answers) == choices, "its answers do not match its questions")
        _require(_are_logprobs(self.answers), "an answer's score is no log-probability")
        predictions = self._predictions(corpus.sketches, len(pieces.spellings))
        self.predictions = predictions[np.cumsum(corpus.copies) - corpus.copies]

    def _header(self) -> Header:
        fields = orjson.loads(self._bytes("header.json"))
        _require(isinstance(fields, dict) and fields.get("format") == FORMAT, "another format")
        if (version := fields.get("version")) != VERSION:
            raise InputError(
                f"{self._path} has format version {version!r:.20}, and this scoreproxy reads "
                f"version {VERSION}; upgrade it, or save the reference again"
            )
        return Header.model_validate(fields)

    def _pieces(self) -> Pieces:
        data, lengths = self._array("pieces").tobytes(), self._array("piece_lengths")
        spare, ends = self._array("spare"), np.cumsum(lengths).tolist()
        fits = len(spare) == len(lengths) > 0 and ends[-1] == len(data)
        _require(fits, "its vocabulary is inconsistent")
        spellings = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return Pieces(spellings, spare.astype(bool).tolist())

    def _corpus(self, vocabulary: int) -> Corpus:
        tokens, windows, names = self._array("tokens"), self._array("windows"), self.header.files
        scored, lengths = self._array("scored").astype(bool), windows["length"]
        corpus = Corpus(tokens, scored, windows, names, self.header.notes)
        _require(_within(tokens, vocabulary), "a token is outside the vocabulary")
        _require(
            (lengths > 1).all()
            and lengths.sum() == len(tokens) == len(scored)
            and not scored[corpus.starts].any()
            and scored[corpus.starts + lengths - 1].all()
            and np.array_equal(np.unique(windows["file"]), np.arange(len(names))),
            "its windows do not match its tokens",
        )
        return corpus

    def _predictions(self, rows: int, vocabulary: int) -> Records:
        with self._open("sketches") as (_, count):
            _require(count == rows, "its sketches do not match its tokens")
        predictions = np.empty(rows, PREDICTION)
        starts = range(0, rows, _ROWS_AT_ONCE)
        parts = self.sketches(min(_ROWS_AT_ONCE, rows - start) for start in starts)
        for start, part in zip(starts, parts, strict=True):
            _require(_are_distributions(part, vocabulary), "a sketch is no distribution")
            predictions[start : start + len(part)] = part[list(PREDICTION.names or ())]
        return predictions

    def _bytes(self, name: str) -> bytes:
        with self._archive.open(name) as member:
            return member.read(self._archive.getinfo(name).file_size)

    def _array(self, name: str) -> Records:
        with self._open(name) as (member, count):
            return np.frombuffer(member.read(count * _TYPES[name].itemsize), _TYPES[name], count)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """A member at the start of its values, and their number. No other type is ever built."""
        info = self._archive.getinfo(f"{name}.npy")
        with self._archive.open(info) as member:
            _require(npy.read_magic(member) == (1, 0), f"{name} has another NPY version")
            shape, _, kind = npy.read_array_header_1_0(member)
            _require(kind == _TYPES[name] and len(shape) == 1, f"{name} has another type")
            size = info.file_size - member.tell()
            _require(shape[0] * kind.itemsize == size, f"{name} has another length")
            yield member, shape[0]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*_DAMAGE, TokenError, SyntaxError, TypeError) as error:  # NPY headers are Python
            cause = str(error.args[0] if isinstance(error, KeyError) else error)
            if isinstance(error, ValidationError):
                problem = error.errors()[0]
                cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            raise InputError(
                f"{self._path} is damaged, or is no saved reference: {cause}"
            ) from None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _within(values: Records, stop: int) -> bool:
    return bool(((values >= 0) & (values < stop)).all())


def _are_logprobs(values: Records) -> bool:
    return bool((np.isfinite(values) & (values < 1e-3)).all())


def _are_distributions(sketches: Records, vocabulary: int) -> bool:
    if not (
        all(_within(sketches[name], vocabulary) for name in ("ids", "best"))
        and all(_are_logprobs(sketches[name]) for name in ("logprobs", "logprob", "best_logprob"))
        and _within(sketches["head"], SLOTS)
        and _within(sketches["tail_mass"], 2)
    ):
        return False
    in_head = np.arange(SLOTS) < sketches["head"][:, None]
    masses = np.exp(sketches["logprobs"]).sum(axis=1, where=in_head) + sketches["tail_mass"]
    return bool(np.allclose(masses, 1, atol=1e-3))
