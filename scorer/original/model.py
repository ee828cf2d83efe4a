"""The library on Transformers. PyTorch lives in a child process, whose end frees all its memory."""

import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from scorer import identity
from scorer.errors import InputError, LoadError
from scorer.identity import Adapter, FileVersion
from scorer.library import inputs
from scorer.library.bulk import BulkScorer
from scorer.library.inputs import Lora, Path
from scorer.library.opening import Opened
from scorer.model import Capabilities, Model, Progress, Usage
from scorer.options import ScorerInfo, Size
from scorer.original import folder
from scorer.original.messages import Load, OriginalOptions, Sample
from scorer.tasks import in_thread
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Scored, Trial, Work
from scorer.worker.messages import Apply
from scorer.worker.supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")

_OWN_SETTINGS: dict[str, Any] = {"max_memory": Size, "trust_remote_code": bool}
SETTINGS = (*_OWN_SETTINGS, "threads", "gpu_layers", "device_margin", "max_context")
SETTINGS += ("load_timeout", "stall_timeout")
_PACKAGES = ("accelerate", "torch", "transformers")


class OriginalModel(Model):
    engine = "transformers"
    info: ScorerInfo | None = None  # hides the property of the protocol, which cannot be set
    capabilities = Capabilities(whole_rows=True, repeatable=True)  # a sequence always runs alone

    def __init__(self, options: OriginalOptions) -> None:
        self.path = options.folder
        self.on_tokens: Callable[[int], object] = lambda count: None
        self._options = options
        for file in options.files:
            identity.start_hashing(file)
        name, module = "Transformers process", "scorer.original.process"
        self._child = Supervisor(name, module, options, {}, None, on_progress=self._note_progress)

    @property
    def usage(self) -> Usage:
        return Usage(
            is_running=self._child.is_running, pids=(self._child.pid,) if self._child.pid else ()
        )

    async def vocabulary(self) -> Vocabulary:
        return cast(Vocabulary, await self._child.ready())

    def framing(self, vocabulary: Vocabulary) -> Framing:
        return Framing.of(self._options, vocabulary, None)

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return cast(T, await self._child.call(Apply(rule, args, kwargs, 0, math.inf)))

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        """A `Trial` rounds to 16 bits, since libllama's settings have no meaning here."""
        results = cast(list[Scored], await self._child.call(work))
        for file in self._options.files:
            if not file.is_current():
                raise identity.changed_while_loaded(file)
        return results

    async def sample(self, command: Sample) -> list[list[int]]:
        return cast(list[list[int]], await self._child.call(command))

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        overrides = self.effective_settings(vocabulary)
        found = await identity.fingerprint(self._options.files, (), overrides)
        return found.replace("sp-", "sp-transformers-", 1)

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        add_bos = self._options.add_bos
        changed = {} if add_bos in (None, vocabulary.asks_for_bos) else {"add_bos": add_bos}
        return {"dtype": "float32", **changed}

    async def load(self) -> ScorerInfo:
        self.info = cast(ScorerInfo, await self._child.call(Load()))
        return self.info

    async def unload(self) -> None:
        await self._child.stop()

    async def close(self) -> None:
        await self._child.stop()

    def retire(self) -> None:
        self._child.set_idle_timeout(0)

    def _note_progress(self, progress: Progress) -> None:
        self.on_tokens(progress.decoded)


async def _open(
    stack: AsyncExitStack,
    path: Path,
    add_bos: bool | None,
    lora: Lora | None,
    settings: Mapping[str, Any],
) -> Opened:
    if missing := ", ".join(name for name in _PACKAGES if importlib.util.find_spec(name) is None):
        cure = "install scoreproxy with its extra [transformers]"
        raise LoadError(f"{path} is taken for a Transformers model, which needs {missing}: {cure}")
    for name in [*settings.keys() - SETTINGS, *(["lora"] if lora else [])]:
        raise InputError(f"a Transformers model takes no {name}, only {', '.join(SETTINGS)}", name)
    checked = inputs.settings({k: v for k, v in settings.items() if k not in _OWN_SETTINGS})
    # The weights load within a command, and a process that is silent for longer is stopped.
    patience = max(checked.stall_timeout, checked.load_timeout)
    checked = checked.model_copy(update={"stall_timeout": patience})
    own = {name: _checked(name, settings[name]) for name in settings.keys() & _OWN_SETTINGS}
    found = await in_thread(folder.find, path)
    files = tuple(FileVersion.of(str(f)) for f in (*folder.weights(found), found / "config.json"))
    scratch = stack.enter_context(tempfile.TemporaryDirectory())
    options = OriginalOptions(files, checked, add_bos, folder=str(found), scratch=scratch, **own)
    model = OriginalModel(options)
    stack.push_async_callback(model.close)
    return Opened(model, options, ())


def _checked(name: str, value: object) -> Any:
    try:
        return TypeAdapter(_OWN_SETTINGS[name]).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{name}: {problem}", name) from None


class OriginalScorer(BulkScorer):
    """Takes a Transformers folder, or its name on the Hub."""

    _open_file = staticmethod(_open)

    def sample(
        self, count: int, length: int, banned: tuple[int, ...], on_tokens: Callable[[int], object]
    ) -> list[list[int]]:
        """Transformers generates, since our engine's cache of prefixes is libllama's."""
        model = cast(OriginalModel, self._model)
        model.on_tokens = on_tokens
        return self._loop.run(model.sample(Sample(self.start_token, count, length, banned)))
