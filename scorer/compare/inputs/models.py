"""A model as the command line names it, such as `model.gguf:cache_type=q4_0`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from scorer import identity
from scorer.commands.settings import SEPARATOR, arguments_of, pairs, template_files
from scorer.compare.inputs import logged, routers
from scorer.compare.inputs.questions import Strict
from scorer.compare.inputs.selection import Given
from scorer.errors import Unsupported
from scorer.library.scorer import Scorer
from scorer.opening import folders, names, opener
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
    system_fingerprint: str | None = None
    settings: dict[str, _Scalar | list[_Scalar]] = Field(default_factory=dict)
    size_bytes: int | None = Field(None, ge=0, lt=2**63)
    bits_per_weight: PositiveFloat | None = None
    engine: str = "local"


class ModelSpec(NamedTuple):
    name: str
    is_reference: bool
    source: str  # a path, a name or a URL
    arguments: dict[str, Any]  # for `Scorer`
    own_settings: Collection[str]  # the names of those that follow it
    template_files: list[Path]
    notes: list[str]
    label: str = ""  # of its progress bars
    unloads: bool = False  # a router loads it for us, and must free it for the next model

    @property
    def path(self) -> Path:
        return Path(self.source)

    @property
    def is_address(self) -> bool:
        return names.is_address(self.source)

    @property
    def shown_address(self) -> str | None:
        """A router's model goes by its own name."""
        return self.name if self.is_address and self.name != self.arguments.get("name") else None

    @property
    def is_logged(self) -> bool:
        """Whether it is a run of lm-eval."""
        return bool(logged.files(self.path)) and not folders.weights(self.path)

    def expanded(self) -> list["ModelSpec"]:
        """A router stands for all its models."""
        is_open = self.is_address and "name" not in self.arguments
        listed = routers.models(self.source, self.arguments.get("api_key")) if is_open else {}
        return [
            self._replace(name=name, arguments=self.arguments | {"name": name}, unloads=not loaded)
            for name, loaded in listed.items()
        ] or [self]

    def found(self) -> "ModelSpec":
        """Replaces a model's name by its path, which may take a download."""
        if not names.is_name(self.source):
            return self
        path, adapters, _ = names.find(self.source, prefers_original=self.is_reference)
        lora = {"lora": {**adapters, **self.arguments.get("lora", {})}} if adapters else {}
        return self._replace(source=path, arguments=self.arguments | lora)

    def files(self) -> list[Path]:
        """Those that it reads, which no output may replace."""
        own = self.path.iterdir() if os.path.isdir(self.path) else identity.shards(self.source)
        own = (
            self.path.parent.glob("samples_*.jsonl")
            if self.is_logged and self.path.is_file()
            else own
        )
        return [*map(Path, (self.source, *own, *self._adapters())), *self.template_files]

    @contextmanager
    def open(self) -> Iterator[Scorer]:
        """Reads the vocabulary. The weights are loaded when they are first needed."""
        try:
            with files.errors_at(self.name):
                scorer = Scorer(self.source, lazy=True, **self.arguments)
            with scorer:
                yield scorer
        finally:
            if self.unloads:
                routers.unload(self.source, self.arguments.get("api_key"), self.name)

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
        elif self.shown_address:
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
        applying = opener.arguments_taken(model.source, prefers_original=number == 1)
        with files.errors_at(name):
            own, (taken, notes) = pairs(model.settings), _shared(shared, applying, name)
            arguments = arguments_of(taken + own)
        templates = template_files(taken + own)
        models.append(
            ModelSpec(name, number == 1, model.source, arguments, {*dict(own)}, templates, notes)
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
