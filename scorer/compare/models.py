"""A model as the command line names it, such as `model.gguf:cache_type=q4_0`."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from pydantic import Field, PositiveFloat, TypeAdapter, ValidationError

from scorer.compare import files
from scorer.compare.corpus import Corpus
from scorer.compare.questions import Strict
from scorer.errors import InputError, LoadError, ModelMismatch
from scorer.library.bulk import BulkScorer
from scorer.options import scaled_path
from scorer.text.vocabulary import Vocabulary

# Values hold commas and colons too, so only one before a setting's name separates.
_SEPARATOR = re.compile(r"[:,]\s*(?=[A-Za-z][\w-]*=)")
_FOLDERS = re.compile(r"(?<==)[^=:,]*/")
_FRAMING = ("add_bos", "chat_template")

Settings = tuple[tuple[str, str], ...]
_Scalar = bool | int | float | str


class Identity(Strict):
    name: str
    system_fingerprint: str
    settings: dict[str, _Scalar | list[_Scalar]]
    size_bytes: int = Field(ge=0, lt=2**63)
    bits_per_weight: PositiveFloat


@dataclass(frozen=True)
class ModelArgument:
    text: str
    name: str
    path: Path
    settings: Settings

    @classmethod
    def parse(cls, text: str) -> "ModelArgument":
        path, *given = [text] if os.path.exists(text) else _SEPARATOR.split(text, maxsplit=1)
        name = ":".join([Path(path).name, *(_FOLDERS.sub("", part) for part in given)])
        settings = parse_settings(given[0]) if given else ()
        return cls(text, files.as_text(name), Path(path).expanduser(), settings)

    def open(self, shared: Settings) -> BulkScorer:
        """Reads the vocabulary, and leaves the weights until they are needed."""
        try:
            return BulkScorer(self.path, lazy=True, **_arguments(shared + self.settings))
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def refuse_framing(self) -> None:
        for name, _ in self.settings:
            if name in _FRAMING:
                raise InputError(
                    f"{self.name}: every model reads the same tokens, so set {name} on the "
                    "reference"
                )


def parse_all(texts: Sequence[str]) -> list[ModelArgument]:
    """A name holds no folders, unless that would make two models look the same."""
    models = [ModelArgument.parse(text) for text in texts]
    uses = Counter(model.name for model in set(models))
    return [m if uses[m.name] == 1 else replace(m, name=files.as_text(m.text)) for m in models]


def parse_settings(text: str) -> Settings:
    parts = [part.partition("=") for part in _SEPARATOR.split(text)]
    if not all(value for _, _, value in parts):
        raise InputError(f"expected settings such as threads=8,cache_type=q8_0, and not {text}")
    return tuple((name.replace("-", "_"), value) for name, _, value in parts)


def _arguments(settings: Settings) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in settings:
        if name == "cache_type":
            arguments |= dict.fromkeys(("cache_type_k", "cache_type_v"), value.lower())
        elif name == "lora":
            path, scale = scaled_path(value)
            arguments.setdefault("lora", {})[path] = scale
        elif name == "chat_template":
            arguments[name] = files.read(Path(value).expanduser())
        elif name == "add_bos":
            try:
                arguments[name] = TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise InputError("add_bos must be true or false") from None
        elif name in ("model", "lazy", "self"):  # the constructor's own
            raise InputError(f"unknown setting {name}")
        else:
            arguments[name] = value
    return arguments


def check_adapters(scorer: BulkScorer) -> None:
    """libllama reads these only with the weights, which may be hours into a run."""
    for adapter in (*scorer.adapters, *scorer.options.control_vectors):
        try:
            gguf.GGUFReader(adapter.file.path)
        except (ValueError, IndexError, KeyError, OSError) as error:
            raise LoadError(f"{adapter.file.path} is damaged, or is no GGUF: {error}") from None


def identify(name: str, scorer: BulkScorer) -> Identity:
    """Loads the weights."""
    info, options = scorer.load(), scorer.options
    parts = (*options.files, *(a.file for a in (*scorer.adapters, *options.control_vectors)))
    settings: dict[str, Any] = scorer.settings
    if vectors := settings.get("control_vector"):  # results get published, so no folders
        settings["control_vector"] = [files.as_text(Path(vector).name) for vector in vectors]
    return Identity(
        name=name,
        system_fingerprint=scorer.fingerprint,
        settings=settings,
        size_bytes=sum(part.size for part in parts),
        bits_per_weight=8 * info.tensor_bytes / info.parameters,
    )


class Pieces(NamedTuple):
    """What each id spells. A spare one is a special token or padding, which converters rename."""

    spellings: list[bytes]
    spare: list[bool]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Pieces":
        pieces = vocabulary.pieces
        return cls(pieces, [not p or n in vocabulary.special for n, p in enumerate(pieces)])

    def at(self, token: int) -> tuple[bytes | None, bool]:
        has_it = token < len(self.spellings)
        return (self.spellings[token], self.spare[token]) if has_it else (None, True)

    def text(self, *tokens: int) -> str:
        spelled = (self.at(token)[0] or f"[token {token}]".encode() for token in tokens)
        return b"".join(spelled).decode(errors="backslashreplace")


def check_fit(name: str, scorer: BulkScorer, pieces: Pieces, corpus: Corpus) -> list[str]:
    """Fails unless the candidate can read the reference's tokens. Returns notes on the rest."""
    if scorer.max_length < corpus.longest:
        raise InputError(
            f"{name} takes {scorer.max_length} tokens at most, and the longest window holds "
            f"{corpus.longest}; lower --context"
        )
    theirs, used, differing = Pieces.of(scorer.vocabulary), corpus.distinct_tokens, 0
    for token in range(max(len(pieces.spellings), len(theirs.spellings))):
        (ours, is_spare), (their, _) = pieces.at(token), theirs.at(token)
        if ours == their:
            continue
        # Any ordinary piece is in use, since the reference can predict it.
        if token in used or not is_spare:
            found = "absent" if their is None else repr(theirs.text(token))
            raise ModelMismatch(
                f"{name} has another vocabulary: token {token} is {pieces.text(token)!r} in the "
                f"reference, and {found} here"
            )
        differing += 1
    note = f"{name} differs from the reference in {differing} special or padding tokens."
    return [f"{note} The inputs hold none of them."] if differing else []
