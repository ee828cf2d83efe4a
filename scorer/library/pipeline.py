"""Takes any number of pairs through the child processes, a few batches at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import tee

from scorer.errors import Crashed, InputError
from scorer.identity import Adapter
from scorer.library.loop import BackgroundLoop
from scorer.model import Model
from scorer.scores import Scores
from scorer.text import labels as labelling
from scorer.text import pairs as rules
from scorer.text import templates
from scorer.text.batches import Pair, PairBatch, batches
from scorer.text.labels import Answer, Question
from scorer.text.pairs import Item
from scorer.text.prompts import Framing, Source
from scorer.text.templates import Chat
from scorer.work import Scored, Work

_ITEMS_PER_CALL = 256
_ADDED_TOKENS = 4  # at most: BOS, a stand-in for an empty context, SentencePiece's spaces


@dataclass
class Pipeline:
    loop: BackgroundLoop
    model: Model
    adapters: tuple[Adapter, ...]
    framing: Framing
    top: int

    def render(
        self, given: Sequence[tuple[Source | Chat, Source]], template: str | None
    ) -> list[Pair]:
        """Replaces each chat by its text."""
        firsts: dict[int, tuple[int, Chat]] = {}
        for index, (context, _) in enumerate(given):
            if isinstance(context, Chat):
                firsts.setdefault(id(context), (index, context))
        chats, texts = list(firsts.values()), []
        for start in range(0, len(chats), _ITEMS_PER_CALL):
            some = dict(chats[start : start + _ITEMS_PER_CALL])
            texts += self.loop.run(self.model.apply(templates.render_all, template, some))
        text_of = dict(zip(firsts, texts, strict=True))
        return [(text_of[id(c)] if isinstance(c, Chat) else c, end) for c, end in given]

    def score(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Scores]]:
        """Each pair's index and scores. A pair that is too long fails before any is scored."""
        doubtful = [index for index, pair in enumerate(pairs) if self._may_not_fit(*pair)]
        for start in range(0, len(doubtful), _ITEMS_PER_CALL):
            self._check(pairs, doubtful[start : start + _ITEMS_PER_CALL])
        ahead, awaited = tee(batches(pairs))
        with closing(self.loop.run_ahead(map(self._score, ahead))) as scored:
            for batch in awaited:
                try:
                    results = next(scored)
                except (InputError, Crashed):
                    self._check(pairs, batch.indices)  # names the pair, if its text is the cause
                    raise
                yield from zip(batch.indices, (result.scores for result in results), strict=True)

    def score_labels(
        self, prompts: Sequence[Source], labels: Sequence[Source]
    ) -> Iterator[tuple[int, Answer]]:
        """Each prompt's index and answer. A prompt that is too long fails before any is scored."""

        def questions(indices: Sequence[int]) -> list[Question]:
            return [Question([prompts[index]], labels) for index in indices]

        async def answer(batch: PairBatch) -> list[Answer]:
            with _numbered(batch.indices):
                plans = await self.model.apply(
                    labelling.plan, self.framing, questions(batch.indices)
                )
            work = Work(labelling.spans_of(plans), adapters=self.adapters, bulk=True)
            return list(labelling.answers(plans, await self.model.score(work)))

        longest = max(labels, key=_most_tokens)
        doubtful = [n for n, prompt in enumerate(prompts) if self._may_not_fit(prompt, longest)]
        for start in range(0, len(doubtful), _ITEMS_PER_CALL):
            with _numbered(some := doubtful[start : start + _ITEMS_PER_CALL]):
                self.loop.run(self.model.apply(labelling.check, self.framing, questions(some)))
        ahead, awaited = tee(batches([(prompt, longest) for prompt in prompts]))
        with closing(self.loop.run_ahead(map(answer, ahead))) as answered:
            for batch, answers in zip(awaited, answered, strict=True):
                yield from zip(batch.indices, answers, strict=True)

    async def _score(self, batch: PairBatch) -> list[Scored]:
        spans = await self.model.apply(rules.spans, self.framing, batch.items)
        return await self.model.score(Work(spans, self.top, adapters=self.adapters, bulk=True))

    def _may_not_fit(self, context: Source, continuation: Source) -> bool:
        max_length, truncate = self.framing.max_length, self.framing.truncate
        counted = (continuation,) if truncate else (context, continuation)
        size = sum(map(_most_tokens, counted))
        room = min(max_length, truncate) if truncate and truncate > 0 else max_length
        return size + _ADDED_TOKENS > room

    def _check(self, pairs: Sequence[Pair], indices: list[int]) -> None:
        items = [Item(pairs[index][0], [pairs[index][1]]) for index in indices]
        try:
            with _numbered(indices):
                self.loop.run(self.model.apply(rules.check, self.framing, items))
        except Crashed as crash:
            if len(indices) == 1:
                failure = InputError(f"libllama cannot tokenize this text: {crash}")
                failure.item = indices[0]
                raise failure from None
            for index in indices:
                self._check(pairs, [index])


def _most_tokens(source: Source) -> int:
    """A bound that needs no tokenizer, since a text has no more tokens than bytes."""
    return len(source.encode() if isinstance(source, str) else source)


@contextmanager
def _numbered(indices: Sequence[int]) -> Iterator[None]:
    """Turns an error's index among some items into its index among all."""
    try:
        yield
    except InputError as error:
        error.item = indices[error.item or 0]
        raise error from None
