"""A saved reference: a ZIP of JSON and NumPy arrays, which docs/compare.md describes.

People download these files from each other, so everything in one is checked before it is used.
"""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
import orjson
from numpy.lib import format as npy
from pydantic import TypeAdapter, ValidationError

from scorer.compare.inputs.corpus import Corpus, Sources, Window
from scorer.compare.inputs.models import Identity
from scorer.compare.inputs.questions import ANSWER, Strict, Task
from scorer.compare.measuring import divergence
from scorer.compare.measuring.divergence import SKETCH, SLOTS
from scorer.compare.measuring.noise import Noise
from scorer.compare.results import Array
from scorer.errors import InputError

_FORMAT, _VERSION = "scoreproxy-reference", 3
_TASKS = TypeAdapter(list[Task])
_TYPES: dict[str, Any] = {
    "tokens": "<i4",
    "scored": "u1",
    "windows": [("length", "<i4"), ("file", "<i4"), ("unit", "<i4")],
    "pieces": "u1",
    "piece_lengths": "<u4",
    "spare": "u1",
    "source_tokens": "<i4",
    "answers": "<f8",
    "greedy": "u1",
    "sketches": SKETCH,
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError)
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, TokenError)  # an NPY header is Python


class Header(Strict):
    format: str = _FORMAT
    version: Literal[1, 2, 3] = 3  # 2 differs from 3 only in counting first predictions as noise
    model: Identity
    add_bos: bool | None
    files: list[str]
    notes: list[str]
    llama_cpp_python: str  # empty for a Transformers model
    transformers: str | None = None
    noise_floor: Noise | None = None


def is_archive(path: Path) -> bool:
    """Looks only at the first bytes, so that a cut-off download is not taken for a GGUF."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(2) == b"PK"
    return False


def count_sketches(corpus: Corpus) -> int:
    return sum(int(window.sketch_counts().sum()) for window in corpus.windows)


def digest(corpus: Corpus) -> str:
    about = orjson.dumps([_VERSION, corpus.files, corpus.notes])
    parts = (about, *_packed_windows(corpus.windows).values(), *_documents(corpus).values())
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _documents(corpus: Corpus) -> dict[str, bytes]:
    sources = corpus.sources.model_dump_json().encode() if corpus.sources else b"null"
    return {"tasks.json": _TASKS.dump_json(corpus.tasks), "sources.json": sources}


def _packed_windows(windows: Sequence[Window]) -> dict[str, bytes]:
    records = [(len(window.tokens), window.file, window.unit) for window in windows]
    return {
        "tokens": b"".join(window.tokens.tobytes() for window in windows),
        "scored": b"".join(window.scored.tobytes() for window in windows),
        "windows": np.array(records, _TYPES["windows"]).tobytes(),
    }


def write(
    out: IO[bytes],
    header: Header,
    corpus: Corpus,
    answers: Array,
    sketches: Iterable[bytes],
    compress: bool,
) -> None:
    arrays = _packed_windows(corpus.windows) | {
        "pieces": b"".join(corpus.pieces),
        "piece_lengths": np.array(list(map(len, corpus.pieces)), "<u4").tobytes(),
        "spare": bytes(corpus.spare),
        "source_tokens": b"".join(tokens.tobytes() for tokens in corpus.source_tokens),
        "answers": answers["logprob"].tobytes(),
        "greedy": answers["is_greedy"].tobytes(),
    }
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    documents = {"header.json": header.model_dump_json(indent=1).encode(), **_documents(corpus)}
    with zipfile.ZipFile(out, "w", method, True, 1) as archive:
        add = partial(archive.open, mode="w", force_zip64=True)
        for name, data in documents.items():
            with add(name) as member:
                member.write(data)
        for name, data in arrays.items():
            with add(f"{name}.npy") as member:
                np.save(member, np.frombuffer(data, _TYPES[name]))
        with add("sketches.npy") as member:  # these can take gigabytes, so they are streamed
            layout = {"descr": SKETCH.descr, "shape": (count_sketches(corpus),)}
            npy.write_array_header_1_0(member, layout | {"fortran_order": False})
            member.writelines(sketches)


class SavedReference:
    """Opening a saved reference checks all of it. Its sketches stay on disk."""

    def __init__(self, stream: IO[bytes]) -> None:
        """The caller keeps `stream` open, so a run is not harmed if the file is replaced."""
        self._path, self._size = stream.name, stream.seek(0, os.SEEK_END)
        with self._reporting_damage():
            self._archive = zipfile.ZipFile(stream)
            self.header = self._header()
            self.corpus = self._corpus()
            self.answers = self._answers()
            parts = [np.empty(0, divergence.PREDICTION)]
            for window, sketches in zip(self.corpus.windows, self.sketches(), strict=True):
                is_sound = _are_distributions(sketches, len(self.corpus.pieces))
                _require(is_sound, "a sketch is not a probability distribution")
                parts.append(divergence.predictions(sketches, window.sketch_counts()))
            self.predictions = np.concatenate(parts)

    @property
    def checksums(self) -> list[int]:
        """They tell this file from any other."""
        return [member.CRC for member in self._archive.infolist()]

    def sketches(self) -> Iterator[Array]:
        """Yields the sketches of each window in turn."""
        return self._read("sketches", [w.sketch_counts().sum() for w in self.corpus.windows])

    def _header(self) -> Header:
        members = self._archive.infolist()
        # Few-shot prompts compress well, but only a ZIP bomb grows by more than this.
        most = 100 * self._size + 2**26
        _require(sum(member.file_size for member in members) <= most, "it unpacks to too much")
        methods = {member.compress_type for member in members}
        _require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "unknown compression")
        fields = orjson.loads(self._json("header.json"))
        _require(isinstance(fields, dict) and fields.get("format") == _FORMAT, "another format")
        if (version := fields.get("version")) not in (1, 2, _VERSION):
            raise InputError(
                f"{self._path} has format version {version!r:.20}, and this scoreproxy reads "
                f"up to version {_VERSION}; upgrade it, or save the reference again"
            )
        return Header.model_validate(fields)

    def _corpus(self) -> Corpus:
        (sizes,) = self._read("piece_lengths")
        pieces = [piece.tobytes() for piece in self._read("pieces", sizes.tolist())]
        (flags,) = self._read("spare", [len(pieces)])
        windows, tasks = self._windows(), _TASKS.validate_json(self._json("tasks.json"))
        _require(pieces and (windows or tasks), "it holds nothing to score")
        for window in windows:
            _require(_within(window.tokens, len(pieces)), "a token is outside the vocabulary")
        header, spare = self.header, (flags > 0).tolist()
        corpus = Corpus(pieces, spare, windows, header.files, header.notes, tasks, header.add_bos)
        if header.version > 1:
            corpus.sources = sources = Sources.model_validate_json(self._json("sources.json"))
            corpus.source_tokens = [*self._read("source_tokens", [t.length for t in sources.texts])]
            for tokens in (*corpus.source_tokens, np.array([sources.bos or 0])):
                _require(_within(tokens, len(pieces)), "a token is outside the vocabulary")
        return corpus

    def _answers(self) -> Array:
        answers = np.zeros(sum(task.size for task in self.corpus.tasks), ANSWER)
        (answers["logprob"],) = self._read("answers", [len(answers)])
        _require(_are_logprobs(answers["logprob"]), "an answer's score is not a log-probability")
        if self.header.version > 1:
            (answers["is_greedy"],) = self._read("greedy", [len(answers)])
        return answers

    def _windows(self) -> list[Window]:
        (records,) = self._read("windows")
        lengths, file_numbers, units = (records[n].tolist() for n in ("length", "file", "unit"))
        _require(min(lengths, default=2) > 1, "a window has fewer than two tokens")
        _require({*file_numbers} == {*range(len(self.header.files))}, "its file list is wrong")
        masks = [mask > 0 for mask in self._read("scored", lengths)]
        _require(all(mask[-1] and not mask[0] for mask in masks), "it scores the wrong tokens")
        return list(map(Window, self._read("tokens", lengths), masks, file_numbers, units))

    def _json(self, name: str) -> bytes:
        with self._archive.open(name) as member:  # with no size, `read` would inflate a bomb
            return member.read(self._archive.getinfo(name).file_size)

    def _read(self, name: str, lengths: Sequence[int] | None = None) -> Iterator[Array]:
        """Yields an array whole, or in parts of these lengths. Its type is checked first."""
        with self._reporting_damage(), self._archive.open(f"{name}.npy") as member:
            _require(npy.read_magic(member) == (1, 0), f"{name} has the wrong NPY version")
            shape, _, kind = npy.read_array_header_1_0(member)
            _require(kind == _TYPES[name] and len(shape) == 1, f"{name} has the wrong type")
            size = self._archive.getinfo(f"{name}.npy").file_size - member.tell()
            lengths = shape if lengths is None else lengths
            is_whole = size == shape[0] * kind.itemsize and shape[0] == sum(lengths)
            _require(is_whole, f"{name} has the wrong length")
            for length in lengths:
                yield np.frombuffer(member.read(int(length) * kind.itemsize), kind, length)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*_ZIP_ERRORS, *_PARSING_ERRORS) as error:
            cause = str(error.args[0] if isinstance(error, KeyError) else error)
            if isinstance(error, ValidationError):
                problem = error.errors()[0]
                cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            reason = f"{self._path} is damaged, or is not a saved reference: {cause}"
            raise InputError(reason) from None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _within(values: Array, stop: int) -> bool:
    return bool(((values >= 0) & (values < stop)).all())


def _are_logprobs(values: Array) -> bool:
    return bool((np.isfinite(values) & (values < 1e-3)).all())


def _are_distributions(sketches: Array, vocabulary: int) -> bool:
    limits = {"ids": vocabulary, "best": vocabulary, "head": SLOTS, "tail_mass": 2}
    if not all(_within(sketches[name], stop) for name, stop in limits.items()):
        return False
    if not all(_are_logprobs(sketches[name]) for name in ("logprobs", "logprob", "best_logprob")):
        return False
    head = np.exp(sketches["logprobs"]).sum(1, where=np.arange(SLOTS) < sketches["head"][:, None])
    return np.allclose(head + sketches["tail_mass"], 1, atol=1e-3)
