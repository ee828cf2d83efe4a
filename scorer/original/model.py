"""The Transformers engine. PyTorch lives in a child process, whose end frees all its memory."""

import math
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar, cast

from scorer import identity
from scorer.errors import Unsupported
from scorer.identity import Adapter
from scorer.model import Description, Model, Progress
from scorer.options import ScorerInfo
from scorer.original.messages import Load, OriginalOptions
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Sampling, Scored, Trial, Work
from scorer.worker.messages import Apply
from scorer.worker.supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")


class OriginalModel(Model):
    def __init__(self, options: OriginalOptions) -> None:
        self._info: ScorerInfo | None = None
        self._on_tokens: Callable[[int], object] = lambda count: None
        self._options = options
        for file in options.files:
            identity.start_hashing(file)
        name, module = "Transformers process", "scorer.original.process"
        self._child = Supervisor(name, module, options, {}, None, on_progress=self._note_progress)

    def describe(self) -> Description:
        return Description(
            "transformers", self._options.folder, self._info, True, 1, "transformers"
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
        if isinstance(work, Work) and (work.top or any(s.named is not None for s in work.spans)):
            raise Unsupported("a Transformers model gives no alternatives or labels; use its GGUF")
        results = cast(list[Scored], await self._child.call(work))
        for file in self._options.files:
            if not file.is_current():
                raise identity.changed_while_loaded(file)
        return results

    async def sample(self, sample: Sampling, on_tokens: Callable[[int], object]) -> list[list[int]]:
        self._on_tokens = on_tokens
        return cast(list[list[int]], await self._child.call(sample))

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        overrides = self.effective_settings(vocabulary)
        found = await identity.fingerprint(self._options.files, (), overrides)
        return found.replace("sp-", "sp-transformers-", 1)

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        add_bos = self._options.add_bos
        changed = {} if add_bos in (None, vocabulary.asks_for_bos) else {"add_bos": add_bos}
        return {"dtype": "float32", **changed}

    async def load(self) -> ScorerInfo:
        self._info = cast(ScorerInfo, await self._child.call(Load()))
        return self._info

    async def close(self) -> None:
        await self._child.stop()

    def _note_progress(self, progress: Progress) -> None:
        self._on_tokens(progress.decoded)
