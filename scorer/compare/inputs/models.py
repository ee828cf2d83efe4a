"""A model as the command line names it, such as `model.gguf:cache_type=q4_0`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from scorer import identity
from scorer.commands.settings import SEPARATOR, arguments_of, pairs, template_files
from scorer.compare.inputs.questions import Strict
from scorer.compare.inputs.selection import Given
from scorer.errors import InputError, Unsupported
from scorer.library.scorer import Scorer
from scorer.opening import names, opener
from scorer.options import Overrides, ScorerSettings, comma_separated, scaled_path
from scorer.reader import files

_FOLDERS = re.compile(rf"(?<==)([A-Za-z]:)?[^=:,]*[/{re.escape(os.sep)}]")
_KEY = re.compile(r"api[_-]key")
_FOR_EVERY_KIND = ("add_bos", "chat_template")
_LEAVES_SCORES_ALONE = ScorerSettings.model_fields.keys() - Overrides.model_fields.keys()

_Scalar = bool | int | float | str


class Identity(Strict):
    """How results and saved references describe a model. They get published, so it has no path."""

    name: str
    system_fingerprint: str
    settings: dict[str, _Scalar | list[_Scalar]]
    size_bytes: int = Field(ge=0, lt=2**63)
    bits_per_weight: PositiveFloat
    engine: str = "local"


class ModelSpec(NamedTuple):
    name: str
    label: str  # of its progress bars
    is_reference: bool
    source: str  # a path, a name or a URL
    arguments: dict[str, Any]  # for `Scorer`
    has_own_settings: bool
    template_files: list[Path]
    notes: list[str]

    @property
    def path(self) -> Path:
        return Path(self.source)

    def found(self) -> "ModelSpec":
        """Replaces a model's name by its path, which may take a download."""
        if not names.is_name(self.source):
            return self
        path, adapters = names.find(self.source, prefers_original=self.is_reference)
        lora = {"lora": {**adapters, **self.arguments.get("lora", {})}} if adapters else {}
        return self._replace(source=path, arguments=self.arguments | lora)

    def files(self) -> list[Path]:
        """Those that it reads, which no output may replace."""
        own = self.path.iterdir() if os.path.isdir(self.path) else identity.shards(self.source)
        return [*map(Path, (*own, *self._adapters())), *self.template_files]

    def open(self, add_bos: bool | None = None) -> Scorer:
        """Reads the vocabulary. The weights are loaded when they are first needed."""
        arguments = self.arguments if add_bos is None else dict(self.arguments, add_bos=add_bos)
        with files.errors_at(self.name):
            return Scorer(self.source, lazy=True, **arguments)

    def identify(self, scorer: Scorer) -> Identity:
        """Loads the weights."""
        info, settings = scorer.load(), dict[str, Any](scorer.settings)
        if not (info.parameters and info.tensor_bytes):
            raise Unsupported("it does not give its size in /v1/models, as llama-server does")
        if vectors := settings.get("control_vector"):
            settings["control_vector"] = [files.as_text(Path(vector).name) for vector in vectors]
        name, size = self.name, info.tensor_bytes
        if os.path.isfile(self.source):
            parts = (*scorer.options.files, *map(identity.FileVersion.of, self._adapters()))
            size = sum(part.size for part in parts)
        elif names.is_address(self.source):
            name = f"{PureWindowsPath(scorer.path).name} at {name}"
        return Identity(
            name=name,
            system_fingerprint=scorer.fingerprint,
            settings=settings,
            size_bytes=size,
            bits_per_weight=8 * info.tensor_bytes / info.parameters,
            engine=scorer.engine,
        )

    def _adapters(self) -> list[str]:
        """The paths of its LoRA adapters and control vectors."""
        loras = [path for path, scale in self.arguments.get("lora", {}).items() if scale]
        vectors = map(scaled_path, comma_separated(self.arguments.get("control_vector", "")))
        return [identity.absolute(path) for path in (*loras, *(path for path, _ in vectors))]


def parse(given: Sequence[Given], shared: str | None = None) -> list[ModelSpec]:
    """The reference comes first. `shared` holds settings for all, and a model's own ones win."""
    models, uses = [], Counter(map(_name, set(given)))
    for number, model in enumerate(given, 1):
        # A name keeps its folders only if two different models would have the same name without.
        name = _name(model, is_short=uses[_name(model)] == 1)
        if number == 1 and names.is_address(model.source):
            raise InputError(
                "a llama-server shows only its likeliest tokens, so it can be a candidate but not "
                "the reference; name a GGUF or a Transformers model first"
            )
        applying = opener.arguments_taken(model.source, prefers_original=number == 1)
        with files.errors_at(name):
            own, (taken, notes) = pairs(model.settings), _shared(shared, applying, name)
            for key in dict(own).keys() & _FOR_EVERY_KIND if number > 1 else ():
                raise InputError(f"all models read the same tokens; set {key} on the reference")
            arguments = arguments_of(taken + own)
        templates = template_files(taken + own)
        label = f"[{number}/{len(given)}] {name}"
        models.append(
            ModelSpec(
                name, label, number == 1, model.source, arguments, bool(own), templates, notes
            )
        )
    return models


def _name(model: Given, is_short: bool = True) -> str:
    """It never holds a key or a password."""
    source, parts = model.source, SEPARATOR.split(model.settings) if model.settings else []
    settings = model.settings or ""
    if any(map(_KEY.match, parts)):
        settings = ",".join(part for part in parts if not _KEY.match(part))
    if names.is_address(source):
        source = re.sub(r"^\w+://(.*@)?|/*(\?.*)?$", "", source)
    elif is_short and not names.is_name(source):
        source = Path(identity.absolute(source)).name
    settings = _FOLDERS.sub("", settings) if is_short else settings
    return files.as_text(f"{source}:{settings}" if settings else source)


def _shared(
    text: str | None, applying: Collection[str], name: str
) -> tuple[list[tuple[str, str]], list[str]]:
    """The settings that apply to this kind of model, and a note on any others that matter."""
    settings = pairs(text)
    if "lora" in applying:  # a GGUF takes everything
        return settings, []
    taken = [(k, v) for k, v in settings if k in (*applying, *_FOR_EVERY_KIND)]
    ignored = dict(settings).keys() - dict(taken).keys() - _LEAVES_SCORES_ALONE
    note = f"{name} is not a GGUF, so it ignores these --settings: {', '.join(sorted(ignored))}."
    return taken, [note] if ignored else []
