"""Takes any number of items through the child processes, a few batches at a time."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeVar

from scorer.errors import Crashed, InputError, LoadError, ScorerError, TooLong, Unavailable
from scorer.identity import Adapter
from scorer.images import parts
from scorer.images.album import Album
from scorer.images.model import ModelWithImages, refuse_truncation
from scorer.library.inputs import Given
from scorer.library.streams import IN_FLIGHT, Job, Report, Stream
from scorer.model import Model
from scorer.text import forms, prompts, replies, thinking
from scorer.text import labels as labelling
from scorer.text import pairs as rules
from scorer.text.batches import Pair, batches
from scorer.text.forms import Form
from scorer.text.labels import Answer, Question
from scorer.text.pairs import Item
from scorer.text.prompts import Framing, Source
from scorer.text.replies import ChatReply
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import RowReader, Scored, Span, Work

T = TypeVar("T")

_ITEMS_PER_CALL = 256
_WINDOWS_AT_ONCE = 64
_LARGEST_SCALE = 16
_ADDED_TOKENS = 4  # at most: BOS, a stand-in for an empty context, SentencePiece's spaces


class Outcome(NamedTuple):
    scored: Scored
    truncated: bool = False


Result = Outcome | ScorerError


@dataclass
class Pipeline:
    """Serves one call. With `keeps_going`, an item's error is its result, and is not raised."""

    model: Model
    vocabulary: Vocabulary
    adapters: tuple[Adapter, ...]
    framing: Framing
    template: str | None
    top: int = 0
    ranks: bool = True  # only a result that lists its tokens shows them
    reader: RowReader | None = None
    keeps_going: bool = False
    cure: str = ""  # ends the message for an item that is too long
    refuses_omissions: bool = False  # if not, the caller must show `omissions` to the user
    omissions: dict[int, list[str]] = field(default_factory=dict)  # by the template, for each item
    # A lock serves in order of arrival, so batches pass each of these in the order of their jobs.
    _tokenizing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _scoring: asyncio.Lock = field(default_factory=asyncio.Lock)

    def marker(self, image: Any) -> str:
        """Reads an image, and returns the text that stands for it in this call."""
        refuse_truncation(self.framing)
        model = self.model
        seeing = model if isinstance(model, ModelWithImages) else ModelWithImages(model, Album())
        marker = seeing.album.add(image)
        self.model = seeing
        return marker

    def marked(self, messages: Sequence[Any]) -> Sequence[Any]:
        return parts.with_markers(messages, self.marker)

    async def score(self, given: Sequence[Given | ScorerError]) -> Stream[Result]:
        """A pair that is too long, or cannot be rendered, fails before any is scored."""
        await self._require_projector()
        rendered = await self._render(given)
        errors = {n: pair for n, pair in enumerate(rendered) if isinstance(pair, ScorerError)}
        pairs = {n: pair for n, pair in enumerate(rendered) if not isinstance(pair, ScorerError)}
        errors |= await self._check({n: p for n, p in pairs.items() if self._may_not_fit(*p)})
        good = {index: pair for index, pair in pairs.items() if index not in errors}
        return Stream[Result](self._jobs(good), self.model.describe().replicas, errors.items())

    def score_windows(self, windows: Iterable[Pair]) -> Stream[Result]:
        """Windows overlap, so all of a book's at once could take far more memory than the book."""

        def jobs() -> Iterator[Job[Result]]:
            numbered = enumerate(windows)
            while some := dict(islice(numbered, _WINDOWS_AT_ONCE)):
                yield from self._jobs(some)

        return Stream(jobs(), self.model.describe().replicas)

    def score_span(self, span: Span) -> Stream[Result]:
        async def job(report: Report[Result]) -> None:
            await self._run([span], lambda _, scored: report(0, Outcome(scored)))

        return Stream([job])

    async def score_labels(
        self, given: Sequence[Given | ScorerError], labels: Sequence[Source]
    ) -> Stream[Answer | ScorerError]:
        """The continuations are ignored. A prompt that is too long fails before any is scored."""
        pairs = await self._render(given)
        return await self._ask(
            [p if isinstance(p, ScorerError) else Question([p[0]], labels) for p in pairs]
        )

    async def classify(
        self, form: Form, rows: Sequence[Mapping[str, Any]], labels: Sequence[Source]
    ) -> Stream[Answer | ScorerError]:
        """As `score_labels`, for the prompt that each row's values make of a form."""
        texts = (await self.each(forms.fill, [form], dict(enumerate(rows)))).values()
        return await self._ask(
            [t if isinstance(t, ScorerError) else Question([t], labels, True) for t in texts]
        )

    async def _ask(self, given: Sequence[Question | ScorerError]) -> Stream[Answer | ScorerError]:
        await self._require_projector()
        errors = {n: one for n, one in enumerate(given) if isinstance(one, ScorerError)}
        asked = {n: one for n, one in enumerate(given) if not isinstance(one, ScorerError)}

        async def check(indices: Iterable[int]) -> dict[int, ScorerError]:
            questions = {index: [asked[index]] for index in indices}
            checked = await self.each(labelling.check, [self.framing], questions)
            return {index: error for index, error in checked.items() if error}

        async def job(indices: list[int], report: Report[Answer | ScorerError]) -> None:
            questions = [asked[index] for index in indices]
            try:
                async with self._tokenizing:
                    plans = await self.model.apply(labelling.plan, self.framing, questions)
            except InputError:
                if not (failures := await check(indices)):
                    raise
                for index, failure in failures.items():
                    report(index, failure)
                return await job([index for index in indices if index not in failures], report)
            starts = [*accumulate((len(plan.spans) for plan in plans), initial=0)]
            owners = [place for place, plan in enumerate(plans) for _ in plan.spans]
            known: dict[int, Scored] = {}

            def take(index: int, scored: Scored) -> None:
                known[index], place = scored, owners[index]
                own = range(starts[place], starts[place + 1])
                if all(n in known for n in own):
                    report(indices[place], plans[place].answer([known[n] for n in own]))

            try:
                return await self._run(labelling.spans_of(plans), take)
            except InputError as error:  # only an engine knows how long an image is
                if len(indices) == 1:
                    return report(indices[0], self.failed(indices[0], error))
            for place, index in enumerate(indices):
                if not all(n in known for n in range(starts[place], starts[place + 1])):
                    await job([index], report)
            return None

        pairs = {n: (one.prompt[0], max(one.labels, key=_most_tokens)) for n, one in asked.items()}
        errors |= await check(n for n, pair in pairs.items() if self._may_not_fit(*pair))
        good = [index for index in pairs if index not in errors]
        some = batches([pairs[index] for index in good], self._scales())
        jobs = (partial(job, [good[n] for n in batch.indices]) for batch in some)
        return Stream[Answer | ScorerError](jobs, self.model.describe().replicas, errors.items())

    async def each(
        self, rule: Callable[..., T], shared: Sequence[object], values: Mapping[int, object]
    ) -> dict[int, T | ScorerError]:
        """Calls `rule(tokenizer, *shared, value)` for each value, in the tokenizer's process."""
        results: dict[int, T | ScorerError] = {}
        remaining = iter(values.items())
        while some := dict(islice(remaining, _ITEMS_PER_CALL)):
            try:
                found = await self.model.apply(_each, rule, shared, list(some.values()))
            except ScorerError as error:
                if not _may_be_an_items(error):
                    raise
                await self.model.apply(prompts.encode, "")  # raises if no text is to blame
                if len(some) > 1:
                    for index, value in some.items():
                        results |= await self.each(rule, shared, {index: value})
                    continue
                found = [InputError(f"libllama cannot tokenize this text: {error}")]
            for index, result in zip(some, found, strict=True):
                is_error = isinstance(result, InputError)
                results[index] = self.failed(index, result) if is_error else result
        return results

    def failed(self, index: int, error: Any) -> ScorerError:
        """Returns an item's error as its result, or raises it."""
        own: ScorerError = copy.copy(error)  # it may be shared, and its traceback holds the batch
        if isinstance(own, InputError):
            own.item = index
        if isinstance(own, TooLong) and own.truncation_helps and self.cure:
            own.reason += f" {self.cure}"
        if not self.keeps_going:
            raise own from None
        return own

    async def _render(self, given: Sequence[Given | ScorerError]) -> list[Pair | ScorerError]:
        """Replaces each chat by its text, and each reply by its tokens."""
        firsts: dict[int, int] = {}  # for each chat, the first item that holds it
        chats: dict[int, Chat] = {}
        for index, item in enumerate(given):
            if not isinstance(item, ChatReply | ScorerError) and isinstance(chat := item[0], Chat):
                chats[firsts.setdefault(id(chat), index)] = chat
        texts = await self.each(thinking.render_one, [self.template], chats)
        asked = {index: item for index, item in enumerate(given) if isinstance(item, ChatReply)}
        rule = replies.tokenize_whole if self.refuses_omissions else replies.tokenize
        turns = await self.each(rule, [self.template], asked)

        def rendered(index: int, item: Given | ScorerError) -> Pair | ScorerError:
            if isinstance(item, ScorerError):
                return item
            if isinstance(item, ChatReply):
                if isinstance(turn := turns[index], ScorerError):
                    return turn
                self.omissions[index] = turn.omissions
                return turn.context, turn.tokens
            context, continuation = item
            text = texts[firsts[id(context)]] if isinstance(context, Chat) else context
            if isinstance(text, ScorerError):
                return self.failed(index, text)
            return text, continuation

        return [rendered(index, item) for index, item in enumerate(given)]

    def _jobs(self, pairs: Mapping[int, Pair]) -> Iterator[Job[Result]]:
        indices = list(pairs)
        for batch in batches(list(pairs.values()), self._scales()):
            own = {indices[n]: pairs[indices[n]] for n in batch.indices}
            yield partial(self._score, own, batch.items)

    async def _score(
        self, left: dict[int, Pair], items: list[Item], report: Report[Result]
    ) -> None:
        """Takes each pair out of `left` as its result is reported."""
        indices = list(left)

        def take(place: int, scored: Scored) -> None:
            del left[indices[place]]
            report(indices[place], Outcome(scored, prepared[place].truncated))

        try:
            async with self._tokenizing:
                prepared = await self.model.apply(rules.prepare, self.framing, items)
            return await self._run([one.span for one in prepared], take)
        except ScorerError as error:
            if not _may_be_an_items(error):
                raise
            errors = await self._check(left)
            if not self.keeps_going:
                raise
            if not errors:
                await self._require_working_model()
                if len(indices) == 1:
                    errors = {indices[0]: self.failed(indices[0], error)}
        for index, failure in errors.items():
            del left[index]
            report(index, failure)
        # If no text is to blame, then scoring each pair alone shows which one is.
        for group in [left] if errors else ({index: pair} for index, pair in left.items()):
            for job in self._jobs(group):
                await job(report)
        return None

    async def _run(self, spans: list[Span], report: Report[Scored]) -> None:
        """Reports each span's result once."""
        reported: set[int] = set()

        def take(part: Mapping[int, Scored]) -> None:
            for index in sorted(part.keys() - reported):
                reported.add(index)
                report(index, part[index])

        if self.reader:
            spans = [span._replace(reader=self.reader) for span in spans]
        work = Work(spans, self.top, adapters=self.adapters, bulk=True, ranks=self.ranks)
        async with self._scoring:
            if not self.model.describe().info:
                await self.model.load()
            if self._takes_turns():
                return take(dict(enumerate(await self.model.score(work, take))))
        return take(dict(enumerate(await self.model.score(work, take))))

    def _takes_turns(self) -> bool:
        """A GPU's scores depend on the batch, so none may depend on when the next work arrives."""
        model = self.model.describe()
        on_a_gpu = bool(model.info and model.info.gpu_layers and not model.repeatable)
        return on_a_gpu and model.replicas == 1

    def _scales(self) -> Iterator[int]:
        """A GPU idles between turns, so they grow. The first ones start before it has loaded."""
        yield from [scale := 1] * IN_FLIGHT
        while True:
            scale = min(4 * scale, _LARGEST_SCALE) if self._takes_turns() else 1
            yield scale

    async def _require_projector(self) -> None:
        if isinstance(self.model, ModelWithImages):
            await self.model.projector()

    async def _require_working_model(self) -> None:
        """A model that can score nothing must end the call, and not fail each item in turn."""
        work = Work([Span.of([0, 0], 1)], use_cache=False, adapters=self.adapters, counted=False)
        await self.model.score(work)

    async def _check(self, pairs: Mapping[int, Pair]) -> dict[int, ScorerError]:
        items = {index: [Item(context, [ending])] for index, (context, ending) in pairs.items()}
        checked = await self.each(rules.check, [self.framing], items)
        return {index: error for index, error in checked.items() if error}

    def _may_not_fit(self, context: Source, continuation: Source) -> bool:
        max_length, truncate = self.framing.max_length, self.framing.truncate
        counted = (continuation,) if truncate else (context, continuation)
        size = sum(map(_most_tokens, counted))
        room = min(max_length, truncate) if truncate and truncate > 0 else max_length
        return size + _ADDED_TOKENS > room


def succeeded(result: T | ScorerError) -> T:
    if isinstance(result, ScorerError):
        raise result
    return result


def _each(
    tokenizer: Tokenizer, rule: Callable[..., T], shared: Sequence[object], values: list[object]
) -> list[T | InputError]:
    results: list[T | InputError] = []
    for value in values:
        try:
            results.append(rule(tokenizer, *shared, value))
        except InputError as error:
            results.append(error.with_traceback(None))
    return results


def _may_be_an_items(error: ScorerError) -> bool:
    """One input can crash a process, or need too much memory. None can make a server go away."""
    return isinstance(error, Crashed | LoadError) or not isinstance(error, Unavailable)


def _most_tokens(source: Source) -> int:
    """A bound that needs no tokenizer, since a text has no more tokens than bytes."""
    return len(source.encode() if isinstance(source, str) else source)
