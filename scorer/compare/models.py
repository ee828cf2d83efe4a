"""A model as the command line names it, such as `model.gguf:cache_type=q4_0`."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from pydantic import Field, PositiveFloat, TypeAdapter, ValidationError

from scorer import identity
from scorer.compare import files
from scorer.compare.corpus import Corpus
from scorer.compare.questions import Strict
from scorer.errors import InputError, LoadError, ModelMismatch
from scorer.library.bulk import BulkScorer
from scorer.options import comma_separated, scaled_path

# A value may hold commas and colons (tensor_split=3,1), so only one before "name=" separates.
_SEPARATOR = re.compile(r"[:,]\s*(?=[A-Za-z][\w-]*=)")
_FOLDERS = re.compile(rf"(?<==)([A-Za-z]:)?[^=:,]*[/{re.escape(os.sep)}]")

_Scalar = bool | int | float | str


class Identity(Strict):
    """How results and saved references describe a model. They get published, so it has no path."""

    name: str
    system_fingerprint: str
    settings: dict[str, _Scalar | list[_Scalar]]
    size_bytes: int = Field(ge=0, lt=2**63)
    bits_per_weight: PositiveFloat


class ModelSpec(NamedTuple):
    name: str
    label: str  # of its progress bars
    path: Path
    arguments: dict[str, Any]  # for `Scorer`
    has_own_settings: bool

    def open(self, add_bos: bool | None = None) -> BulkScorer:
        """Reads the vocabulary. The weights are loaded when they are first needed."""
        for path in self._adapters():  # libllama reads them with the weights, perhaps hours later
            try:
                gguf.GGUFReader(path)
            except OSError as error:
                raise LoadError(f"cannot read {path}: {error.strerror}") from None
            except (ValueError, IndexError, KeyError) as error:
                raise LoadError(f"{path} is damaged, or is not a GGUF: {error}") from None
        arguments = self.arguments if add_bos is None else dict(self.arguments, add_bos=add_bos)
        with files.errors_at(self.name):
            return BulkScorer(self.path, lazy=True, **arguments)

    def identify(self, scorer: BulkScorer) -> Identity:
        """Loads the weights."""
        info, settings = scorer.load(), dict[str, Any](scorer.settings)
        if vectors := settings.get("control_vector"):
            settings["control_vector"] = [files.as_text(Path(vector).name) for vector in vectors]
        parts = (*identity.versions(scorer.path), *map(identity.FileVersion.of, self._adapters()))
        return Identity(
            name=self.name,
            system_fingerprint=scorer.fingerprint,
            settings=settings,
            size_bytes=sum(part.size for part in parts),
            bits_per_weight=8 * info.tensor_bytes / info.parameters,
        )

    def _adapters(self) -> list[str]:
        """The paths of its LoRA adapters and control vectors."""
        loras = [path for path, scale in self.arguments.get("lora", {}).items() if scale]
        vectors = map(scaled_path, comma_separated(self.arguments.get("control_vector", "")))
        return [identity.absolute(path) for path in (*loras, *(path for path, _ in vectors))]


def parse(texts: Sequence[str], shared: str | None = None) -> list[ModelSpec]:
    """The reference comes first. `shared` holds settings for all, and a model's own ones win."""
    models, uses = [], Counter(map(_short_name, set(texts)))
    for number, text in enumerate(texts, 1):
        # A name keeps its folders only if two different models would have the same name without.
        name = files.as_text(_short_name(text) if uses[_short_name(text)] == 1 else text)
        path, *own = _split(text)
        with files.errors_at(name):
            for key, _ in _settings(*own) if number > 1 else ():
                if key in ("add_bos", "chat_template"):
                    raise InputError(f"all models read the same tokens; set {key} on the reference")
            arguments = _arguments(_settings(shared) + _settings(*own))
        label = f"[{number}/{len(texts)}] {name}"
        models.append(ModelSpec(name, label, Path(path).expanduser(), arguments, bool(own)))
    return models


def _split(text: str) -> list[str]:
    """The path, followed by the text of the settings if there are any."""
    return [text] if os.path.exists(text) else _SEPARATOR.split(text, maxsplit=1)


def _short_name(text: str) -> str:
    path, *own = _split(text)
    return ":".join([Path(path).name, *(_FOLDERS.sub("", settings) for settings in own)])


def _settings(text: str | None = None) -> list[tuple[str, str]]:
    parts = [part.partition("=") for part in _SEPARATOR.split(text)] if text else []
    if not all(value for _, _, value in parts):
        raise InputError(f"expected settings such as threads=8,cache_type=q8_0, but got {text}")
    return [(name.replace("-", "_"), value) for name, _, value in parts]


def _arguments(settings: list[tuple[str, str]]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in settings:
        if name == "cache_type":
            arguments |= dict.fromkeys(("cache_type_k", "cache_type_v"), value.lower())
        elif name == "lora":
            arguments.setdefault("lora", {}).update([scaled_path(value)])
        elif name == "chat_template":
            arguments[name] = files.read(Path(value).expanduser())
        elif name == "add_bos":
            try:
                arguments[name] = TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise InputError("add_bos must be true or false") from None
        elif name in ("model", "lazy", "self"):  # `Scorer` takes these, but they are not settings
            raise InputError(f"unknown setting {name}")
        else:
            arguments[name] = value
    return arguments


def check_fit(name: str, scorer: BulkScorer, corpus: Corpus) -> list[str]:
    """Fails unless the candidate can read the reference's tokens. Notes harmless differences."""
    if scorer.max_length < corpus.longest:
        raise InputError(
            f"{name} takes {scorer.max_length} tokens at most, and the longest window holds "
            f"{corpus.longest}; lower --context"
        )
    pairs = enumerate(zip_longest(corpus.pieces, scorer.vocabulary.pieces))
    differing = {token: theirs for token, (ours, theirs) in pairs if ours != theirs}
    used = {token for window in corpus.windows for token in window.tokens.tolist()}
    for token, theirs in differing.items():
        # An ordinary token matters even if no input holds it, since the reference can predict it.
        if token in used or (token < len(corpus.spare) and not corpus.spare[token]):
            found = "absent" if theirs is None else repr(theirs.decode(errors="backslashreplace"))
            raise ModelMismatch(
                f"{name} has another vocabulary: token {token} is {corpus.text([token])!r} in the "
                f"reference, and {found} here"
            )
    note = f"{name} differs from the reference in {len(differing)} special or padding tokens."
    return [f"{note} The inputs hold none of them."] if differing else []
