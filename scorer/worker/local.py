"""The local engine: libllama holds a GGUF in a tokenizing process and in scoring processes."""

import asyncio
import math
from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar, cast

import numpy as np

from scorer import identity
from scorer.errors import Unsupported
from scorer.identity import Adapter, FileVersion
from scorer.model import Description, Model, Progress
from scorer.options import ScorerInfo, ScorerOptions
from scorer.tasks import Once, in_thread, spawn
from scorer.text.pairs import Item
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import Draws, OnPart, Sampling, Scored, Span, Trial, Work
from scorer.worker import applying
from scorer.worker.messages import Apply, OverBudget
from scorer.worker.pool import WorkerPool
from scorer.worker.process import NO_DEVICES
from scorer.worker.replicas import Replicas
from scorer.worker.supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")

_SHORT_COMMAND = 2**17  # characters, which take about a tenth of a second to tokenize


@dataclass(frozen=True)
class Host:
    """What a server with many clients and models adds. The library needs none of it."""

    # Held while the weights are in use, so that the host can limit how many models are loaded.
    slot: Callable[[Replicas], AbstractAsyncContextManager[None]] = lambda scorers: nullcontext()
    workers: WorkerPool | None = None  # for long tokenizing, which would hold up other clients
    on_progress: Callable[[Progress], None] = lambda progress: None
    on_crash: Callable[[], None] = lambda: None


class LocalModel(Model):
    """Without `mmproj`, `find_projector` is asked at the first image. It may download one."""

    def __init__(
        self,
        options: ScorerOptions,
        host: Host | None = None,
        find_projector: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._find_projector, self._projector = find_projector, Once[FileVersion]()
        self._options = options
        self._host = host or Host()
        for file in options.every_file:
            identity.start_hashing(file)
        self.tokenizer = Supervisor(
            "tokenizer", "scorer.worker.tokenizing", options, NO_DEVICES, None
        )
        self.scorers = Replicas(options, self._host.on_progress, self._host.on_crash)

    def describe(self) -> Description:
        path, replicas = self._options.files[0].path, self._options.settings.data_parallel_size
        return Description("local", path, self.scorers.info, True, replicas, "llama-cpp-python")

    async def vocabulary(self) -> Vocabulary:
        return cast(Vocabulary, await self.tokenizer.ready())

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        command = Apply(rule, args, kwargs, _size([*args, *kwargs.values()]), math.inf)
        workers, is_short = self._host.workers, command.size <= _SHORT_COMMAND
        if workers is None:
            try:
                return cast(T, await self.tokenizer.call(command))
            except asyncio.CancelledError:
                if not is_short:  # libllama cannot be interrupted, and may go on for minutes
                    spawn(self.tokenizer.stop())
                raise
        if is_short:
            with suppress(OverBudget):
                return cast(T, await self.tokenizer.call(command._replace(budget=_SHORT_COMMAND)))
        return cast(T, await workers.run(command.size, applying.run, self._options, command))

    async def load(self) -> ScorerInfo:
        async with self._host.slot(self.scorers):
            return await self.scorers.load()

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        adapters = work.adapters if isinstance(work, Work) else ()
        files = [*self._options.every_file, *(adapter.file for adapter in adapters)]
        for file in files:
            identity.start_hashing(file)

        def pass_on(part: Mapping[int, Scored]) -> None:
            # If a file was touched, the results wait until it is known to have the same bytes.
            if on_part and all(file.now() == file for file in files):
                on_part(part)

        if isinstance(work, Work) and work.images:
            longest = self.framing(await self.vocabulary()).max_length
            work = replace(work, projector=await self._projector_file(), max_length=longest)
        async with self._host.slot(self.scorers):
            results = await self.scorers.score(work, pass_on)
        if changed := await identity.overwritten(files):
            await self.scorers.stop()  # its KV cache may hold both models' values
            raise identity.changed_while_loaded(changed)
        return results

    async def sample(self, sample: Sampling, on_tokens: Callable[[int], object]) -> list[list[int]]:
        start, count, length, banned, adapters = sample
        uniforms = np.random.default_rng(0).random((count, length)).tolist()
        sequences, settings = [[start] for _ in range(count)], self._options.settings
        # More sequences at once than the KV cache holds would be copied in and out at each step.
        height = max((settings.initial_context - 2 * settings.least_batch) // length, 1)
        for first in range(0, count, height):
            some = range(count)[first : first + height]
            for step in range(length):
                draws = {n: Draws(1.0, (uniforms[n][step],), banned) for n in some}
                spans = [Span.of(sequences[n], step + 1)._replace(draws=draws[n]) for n in some]
                results = await self.score(Work(spans, adapters=adapters))
                for n, result in zip(some, results, strict=True):
                    sequences[n].append(int(result.drawn.tokens[0]))
                on_tokens(len(some))
        return [sequence[1:] for sequence in sequences]

    async def close(self) -> None:
        await asyncio.gather(self.scorers.stop(), self.tokenizer.stop())

    def framing(self, vocabulary: Vocabulary) -> Framing:
        server = self._options.server
        return Framing.of(self._options, vocabulary, server.n_ctx if server else None)

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        key, value = self._options.settings.cache_types
        return {"cache_type_k": key, "cache_type_v": value} | self._overrides(vocabulary)

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        overrides = self._overrides(vocabulary)
        if overrides.get("longrope") == "long":  # the default, so it changes no fingerprint
            del overrides["longrope"]
        if vectors := self._options.control_vectors:
            overrides["control_vector"] = await identity.describe(vectors)
        return await identity.fingerprint(self._options.files, adapters, overrides)

    async def projector(self) -> str:
        settings, server = self._options.settings, self._options.server
        sizes = settings.image_min_tokens, settings.image_max_tokens, server and server.batch
        return f"{await identity.digest([await self._projector_file()])} {sizes}"

    async def _projector_file(self) -> FileVersion:
        async def find() -> FileVersion:
            if path := await in_thread(self._find_projector):
                return FileVersion.of(path)
            cure = "name its file in the setting mmproj"
            if self._options.server:
                cure = "start llama-server with --mmproj. If it has one, use --engine server, or "
                cure += "name that file in scorer.mmproj"
            raise Unsupported(f"images need this model's vision projector; {cure}", "messages")

        return self._options.projector or await self._projector.get(find)

    def _overrides(self, vocabulary: Vocabulary) -> dict[str, object]:
        options, overrides = self._options, self._options.settings.overrides()
        overrides.pop("longrope", None)
        if vocabulary.repairs:
            overrides["override_kv"] = (*(options.settings.override_kv or ()), *vocabulary.repairs)
        if vocabulary.longrope:
            overrides["longrope"] = options.longrope(vocabulary.longrope.switch)
        if options.add_bos not in (None, vocabulary.asks_for_bos):
            overrides["add_bos"] = options.add_bos
        return overrides


def _size(values: list[object]) -> int:
    """Estimates the work that a command's arguments need, in characters of text."""
    size = 0
    for value in values:  # the list grows as it is walked
        if isinstance(value, Item):  # the context's ids are copied for each continuation
            size += len(value.context) * len(value.continuations) // 16
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, array) or (isinstance(value, list) and _holds_ids(value)):
            size += len(value) // 2  # ids are only checked and copied
        elif isinstance(value, list | tuple | dict):
            size += 32 * len(value)
            if len(values) + len(value) <= _SHORT_COMMAND // 32:  # the walk itself must be quick
                values += value.values() if isinstance(value, dict) else value
    return size


def _holds_ids(values: list[object]) -> bool:
    return bool(values) and type(values[0]) is int
