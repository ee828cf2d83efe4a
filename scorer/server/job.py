"""Scores one `Work` on llama-server, on as many slots as are worth using."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import numpy as np

from scorer.errors import ScorerError
from scorer.scores import UNKNOWN_RANK, Ids, Scores
from scorer.server.api import Json
from scorer.server.chain import Chain
from scorer.server.check import TOP, Abilities
from scorer.server.forcing import Forcer, KnownRow
from scorer.server.plan import Copy, Itinerary, Piece
from scorer.server.rows import RowCache
from scorer.server.slots import Slots
from scorer.tasks import in_thread
from scorer.work import NO_TOKEN, Scored, Span, Work

_MOST_ENTRIES = 2**15  # alternatives in one reply of llama-server's
# While others wait, a slot is kept for this many seconds, and this many times as long as its
# first piece took. That piece decoded the prompt, which may have to be done again.
_TURN_SECONDS, _TURN_PIECES = 2.0, 5
_SECONDS_PER_PART = 0.2  # each part costs a request that checks the server, so they are gathered


@dataclass
class ServerJob:
    work: Work
    forcer: Forcer
    abilities: Abilities
    slots: Slots
    cache: RowCache
    on_part: Callable[[dict[int, Scored]], Awaitable[None]] | None = None

    async def run(self) -> list[Scored]:
        self._top = max(self.work.top, TOP)
        self._decoded = [0] * len(self.work.spans)
        self._plan, self._results = await in_thread(self._prepare)
        # A span is finished once its pieces are scored, and the span that it copies is finished.
        self._awaited = Counter(piece.span for piece in self._plan.pieces)
        self._awaited.update(copy.span for copy in self._plan.copies)
        self._copy_from = {copy.source: copy for copy in self._plan.copies}
        self._part: dict[int, Scored] = {}
        self._part_due = 0.0
        try:
            async with asyncio.TaskGroup() as self._sequences:
                self._sequences.create_task(self._work_through(range(len(self._plan.pieces))))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return await in_thread(self._finish)

    def _prepare(self) -> tuple[Itinerary, list[Scored]]:
        def blank(span: Span) -> Scored:
            scores = Scores.blank(span.tokens[span.first :], self.work.top)
            drawn = np.zeros(len(span.draws.uniforms) if span.draws else 0, np.int32)
            return Scored(scores, Scores.blank(drawn, self.work.top), 0, span.blank_named(), [])

        return Itinerary(self.work.spans), list(map(blank, self.work.spans))

    def _finish(self) -> list[Scored]:
        for copy in self._plan.copies:
            self._copy(copy)
        return list(map(self._result, range(len(self._results))))

    def _copy(self, copy: Copy) -> None:
        first, offset = self.work.spans[copy.span].first, self.work.spans[copy.source].first
        target, source = self._results[copy.span], self._results[copy.source]
        for ours, theirs in zip(_columns(target), _columns(source), strict=True):
            ours[: copy.stop - first] = theirs[first - offset : copy.stop - offset]

    def _result(self, index: int) -> Scored:
        span = self.work.spans[index]
        images = self.forcer.images
        added = images.added_positions(span.tokens.tolist()) if images else 0
        cached = len(span.tokens) + added - (not span.draws) - self._decoded[index]
        return self._results[index]._replace(cached_tokens=max(cached, 0), added_positions=added)

    async def _report(self, piece: Piece) -> None:
        """Passes on the spans that this piece has finished."""
        if not self.on_part:
            return
        self._awaited[index := piece.span] -= 1
        while not self._awaited[index]:
            self._part[index] = self._result(index)
            if not (copy := self._copy_from.get(index)):
                break
            self._copy(copy)
            self._awaited[index := copy.span] -= 1
        if self._part and time.monotonic() >= self._part_due:
            part, self._part, self._part_due = self._part, {}, time.monotonic() + _SECONDS_PER_PART
            await self.on_part(part)

    def _prompt(self, index: int) -> Ids:
        piece = self._plan.pieces[index]
        return self.work.spans[piece.span].tokens[: piece.start]

    async def _work_through(self, part: range) -> None:
        """Scores these pieces in order on one slot, and hands half to any slot that falls free."""
        while part:
            # An image's size is not known, and a second slot would encode it again.
            size = self.slots.share if self.work.images else self._plan.size(part)
            async with self.slots.hold(size, self._prompt(part[0])) as slot:
                started, turn, forcer = time.monotonic(), None, self._forcer()
                while part:
                    while half := self._worth_sharing(part):
                        part = range(part.start, half.start)
                        self._sequences.create_task(self._work_through(half))
                        await asyncio.sleep(0)  # it takes its slot before we look again
                    if not self.abilities.reuses_kv:
                        await self._prepare_forks(forcer, part[0])
                    piece, part = self._plan.pieces[part[0]], part[1:]
                    await self._score(forcer, piece)
                    if self._decoded[piece.span]:
                        slot.cached = self.work.spans[piece.span].tokens[: piece.stop]
                    await self._report(piece)
                    await asyncio.sleep(0)  # the piece may have needed no request
                    held = time.monotonic() - started
                    turn = turn or max(_TURN_SECONDS, _TURN_PIECES * held)
                    if held > turn and self.slots.are_wanted:
                        break

    def _forcer(self) -> Forcer:
        """For one stay in a slot."""
        known = self.abilities
        chain = Chain(not known.reuses_kv, known.has_adapters) if known.needs_chain else None
        return replace(self.forcer, chain=chain)

    async def _prepare_forks(self, forcer: Forcer, index: int) -> None:
        """A recurrent state can go back only to a checkpoint, which llama-server makes near the
        end of each prompt. So a shared prefix is sent alone first."""
        piece = self._plan.pieces[index]
        if self._rows(piece)[0].top:  # it is cached, and so most often are its forks
            return
        for fork in self._plan.forks(index):
            stem = self._prompt(index)[:fork]
            if forcer.images and await forcer.images.lead(stem) != []:
                continue
            timings = await forcer.force(stem, [forcer.anchor], [KnownRow()], 0)
            self._decoded[piece.span] += decoded_tokens(timings)

    def _rows(self, piece: Piece) -> list[KnownRow]:
        tokens = self.work.spans[piece.span].tokens
        key = self.work.adapters, self.forcer.images and self.forcer.images.digests(tokens.tolist())
        return self.cache.rows(key, tokens, piece.start, piece.stop, self._top)

    def _worth_sharing(self, part: range) -> range | None:
        """Steps in two slots are batched, but the second slot must decode its own prompt."""
        if len(part) < 2 or self.slots.are_wanted or not self.slots.has_room(0):
            return None
        step_cost = self.abilities.step_cost
        if not (half := self._plan.second_half(part, step_cost)):
            return None
        # A free slot's prompt counts half, since another request may get that slot first.
        twice = self._plan.reused[half[0]] - self.slots.cached(self._prompt(half[0])) / 2
        saved = min(self._plan.steps(half), self._plan.steps(part) / 2) * step_cost / 2
        pays = saved > twice
        return half if pays and self.slots.has_room(self._plan.size(half)) else None

    async def _score(self, forcer: Forcer, piece: Piece) -> None:
        span, result = self.work.spans[piece.span], self._results[piece.span]

        def count(timings: Json) -> None:
            self._decoded[piece.span] += decoded_tokens(timings)
            self.forcer.on_reply(timings)

        forcer = replace(forcer, on_reply=count)
        rows = self._rows(piece)
        tokens = [*span.tokens[piece.start : piece.stop].tolist(), NO_TOKEN][: len(rows)]
        for step, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            prompt, place = span.tokens[: piece.start + step], piece.start + step - span.first
            named = [] if token == NO_TOKEN else span.named_at(place)
            await self._complete(forcer, prompt, tokens[step:], rows[step:], named)
            if token != NO_TOKEN:
                _write(result.scores, place, token, row)
                if span.named is not None:
                    is_named = span.named[place] != NO_TOKEN
                    result.named[place, is_named] = [row.logprob(other) for other in named]
            elif draws := span.draws:
                for index, uniform in enumerate(draws.uniforms):
                    drawn = next(iter(row.top))
                    if draws.temperature > 0:
                        drawn = await forcer.sample(prompt, draws.temperature, uniform)
                    await self._complete(forcer, prompt, [drawn], [row], [])
                    _write(result.drawn, index, drawn, row)

    async def _complete(
        self,
        forcer: Forcer,
        prompt: Ids,
        tokens: list[int],
        rows: list[KnownRow],
        named: list[int],
    ) -> None:
        """Makes the first row know its token and the named ones. Later rows may fill as well."""
        row, width = rows[0], min(self._top, len(forcer.pieces))

        def lacks(token: int, row: KnownRow = row) -> bool:
            return len(row.top) < width or (token != NO_TOKEN and row.logprob(token) is None)

        async with self.cache.lock(row, tokens[0]):
            length = min(self.abilities.longest_run, max(_MOST_ENTRIES // width, 1))
            run = forcer.forceable(tokens[:length])
            while len(run) > 1 and not lacks(tokens[len(run) - 1], rows[len(run) - 1]):
                run.pop()
            for tried in (run, run[:1]) if len(run) > 1 else (run,):
                if lacks(tokens[0] if tried[0] == tokens[0] else NO_TOKEN):
                    await forcer.force(prompt, tried, rows, width)
            if lacks(NO_TOKEN):
                raise ScorerError("llama-server gave no log-probabilities for a token")
            for ask in (forcer.by_odds, forcer.by_whole_row):
                if missing := [t for t in dict.fromkeys((tokens[0], *named)) if lacks(t)]:
                    await ask(prompt, missing, row)


def decoded_tokens(timings: Json) -> int:
    """The last token that a request samples is not decoded."""
    return int(timings["prompt_n"] + timings["predicted_n"] - 1)


def _write(scores: Scores, place: int, token: int, row: KnownRow) -> None:
    values, width = list(row.top.values()), scores.top_tokens.shape[1]
    scores.tokens[place], scores.logprobs[place] = token, row.logprob(token)
    scores.ranks[place] = list(row.top).index(token) + 1 if token in row.top else UNKNOWN_RANK
    if row.top.get(token) == values[0]:  # a tie for the first place
        scores.ranks[place] = 1
    scores.top_tokens[place], scores.top_logprobs[place] = list(row.top)[:width], values[:width]


def _columns(result: Scored) -> tuple[np.ndarray, ...]:
    scores = result.scores
    return scores.logprobs, scores.ranks, scores.top_tokens, scores.top_logprobs
