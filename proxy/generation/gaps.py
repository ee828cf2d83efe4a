"""Gives each generated token one entry: llama-server's, else the scorer's, else a null.

One policy holds on every route. If the scorer cannot help, the reply goes on, and the entry's score
is null. Only a request that is about the scorer's own numbers fails instead.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from proxy.generation import readings
from proxy.generation.alignment import Run, Step
from proxy.generation.readings import Reading
from proxy.http import limits
from proxy.http.errors import FAILURES, as_api_error
from proxy.http.schemas import GeneratingRequest
from proxy.models.binding import Binding
from proxy.upstream.contents import Content, describe, to_content, unscored
from scorer.scores import LOWEST_LOGPROB
from scorer.text.prompts import Prompt
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored, Span

log = logging.getLogger(__name__)

# A scorer that cannot cache the sequence decodes it again for every call. This many times at most.
_MOST_PASSES = 8


class GapFiller:
    """For one sample. Nothing is asked of `bind` or `prompt` until something is missing.

    `prompt` gives None if the scorer cannot read it. `top` is 0 if no scores are wanted.
    `find_end_token` gives the entry of the end token that follows some ids, if it is certain.
    """

    def __init__(
        self,
        bind: Callable[[], Awaitable[Binding]],
        prompt: Callable[[], Awaitable[Prompt | None]],
        request: GeneratingRequest,
        top: int,
        find_end_token: Callable[[list[int]], Awaitable[Content | None]] | None = None,
    ) -> None:
        self.count = 0
        self._bind, self._get_prompt, self._find_end_token = bind, prompt, find_end_token
        self._request, self._top = request, top
        self._named = tuple(request.logprob_token_ids)
        self._known: list[int] = []  # the reply's ids, up to the first that is not known
        self._failed = False
        self._in_parts = request.stream
        self._longest_scored = self._decoded_again = 0

    @classmethod
    def after(
        cls, prompt: Prompt, binding: Binding, request: GeneratingRequest, top: int
    ) -> "GapFiller":
        async def bound() -> Binding:
            return binding

        async def known() -> Prompt:
            return prompt

        return cls(bound, known, request, top)

    @property
    def knows_all_ids(self) -> bool:
        return len(self._known) == self.count

    @property
    def is_wasteful(self) -> bool:
        """Whether the scorer has lost so much between calls that the next one should wait."""
        return self._decoded_again > self._longest_scored

    def take_whole(self, run: Run) -> list[Content] | None:
        """The run's entries, if they need no work."""
        if self._named or not run.is_whole or (run.total or 0) > self.count + len(run.steps):
            return None
        return self._note([step.content for step in run.steps if step.content])

    async def fill_reply(self, *runs: Run) -> list[Content]:
        self._in_parts = len(runs) > 1
        return [content for contents in await self.fill(list(runs)) for content in contents]

    async def fill(self, runs: list[Run]) -> list[list[Content]]:
        """The entries of each run. The runs follow those of earlier calls."""
        first = self.count
        filled = [self.take_whole(run) or await self._identify(run) for run in runs]
        contents = (content for part in filled for content in part)
        wanted = {
            position: content
            for position, content in enumerate(contents, first)
            if self._named or content["logprob"] is None
        }
        for content in wanted.values():
            content.update(logprob=None, top_logprobs=[])
        with self._failure_leaves_nulls():
            await self._score(wanted)
        return filled

    def _note(self, contents: list[Content]) -> list[Content]:
        for content in contents:
            if self.knows_all_ids and content["id"] is not None:
                self._known.append(content["id"])
            self.count += 1
        return contents

    @contextmanager
    def _failure_leaves_nulls(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            if self._request.needs_every_score:
                raise
            if not self._failed:
                status = as_api_error(error, has_upstream=True).status
                log.warning("a reply keeps its gaps: status %d from filling them", status)
            self._failed = True

    async def _identify(self, run: Run) -> list[Content]:
        vocabulary = reading = None
        with self._failure_leaves_nulls():
            if not run.is_whole:
                vocabulary = (await self._bind()).vocabulary
                reading = await self._read(vocabulary, run)
        contents = self._note(_entries(vocabulary, run, reading))
        missing = (run.total or 0) - self.count
        if missing == 1 and run.has_end_token and self._find_end_token:
            with self._failure_leaves_nulls():
                before = await self._context(1)
                if before and (end_token := await self._find_end_token(before)):
                    return contents + self._note([end_token])
        return contents + self._note([unscored(None, b"") for _ in range(missing)])

    async def _read(self, vocabulary: Vocabulary, run: Run) -> Reading | None:
        """The tokens that the run hides, if they are certain."""
        if not run.hides_tokens:
            return ((),) * len(run.steps)
        found = readings.readings(vocabulary, run)
        if not any(readings.is_complete(run, reading) for reading in found):
            return None
        if len(found) == 1:
            return found[0]
        witness = run.steps[-1].content
        affordable = self._decoded_again <= _MOST_PASSES * self._longest_scored
        if len(found) > readings.MOST_READINGS or not (witness and affordable):
            return None
        rivals = [readings.spelled_out(run, reading) for reading in found]
        if not (before := await self._context(max(map(len, rivals)))):
            return None
        shown = (witness, *witness["top_logprobs"][: readings.EVIDENCE])
        seen = {c["id"]: c["logprob"] for c in shown if c["logprob"] > LOWEST_LOGPROB}
        results = await self._ask([before + rival for rival in rivals], len(before), tuple(seen))
        best = readings.closest([*seen.values()], [r.named[-1].tolist() for r in results])
        return found[best] if best is not None and readings.is_complete(run, found[best]) else None

    async def _reach(self) -> tuple[list[int], int]:
        """The prompt, and how many of the reply's tokens the scorer can see after it."""
        if self._failed or not self._top or (prompt := await self._get_prompt()) is None:
            return [], 0
        # Past the context llama-server shifts it, and the model sees tokens that we cannot know.
        return prompt.ids, (await self._bind()).framing.max_length - prompt.length

    async def _context(self, more: int) -> list[int] | None:
        """All ids so far, if they are known, and `more` tokens after them are in reach."""
        prompt, reach = await self._reach() if self.knows_all_ids else ([], 0)
        return prompt + self._known if self.count + more <= reach else None

    async def _score(self, wanted: dict[int, Content]) -> None:
        """Completes these entries, by their positions in the reply, as far as they are in reach."""
        if not wanted or min(wanted) >= len(self._known):
            return
        before, reach = await self._reach()
        positions = [position for position in wanted if position < min(reach, len(self._known))]
        if not positions:
            return
        vocabulary = (await self._bind()).vocabulary
        first, ids = positions[0], before + self._known[: positions[-1] + 1]
        (result,) = await self._ask([ids], len(before) + first, self._named)
        for position in positions:
            row = position - first
            (entry,) = result.scores.entries(row, row + 1)
            if self._named:
                named = zip(self._named, result.named[row].tolist(), strict=True)
                top = {entry.token: float(result.scores.logprobs[row])} | dict(named)
                entry = entry._replace(top=[*top.items()])
            wanted[position].update(to_content(vocabulary, entry))

    async def _ask(
        self, texts: list[list[int]], first: int, named: tuple[int, ...]
    ) -> list[Scored]:
        binding, top = await self._bind(), 0 if self._named else self._top
        limits.check(binding.queue.limits, "logprobs", top, "top_logprobs")
        limits.check_reply(binding.queue.limits, len(texts[0]) - first, top + len(named))
        spans = [Span.of(ids, first) for ids in texts]
        results = await binding.score(spans, top, named, self._in_parts)
        cached = min(result.cached_tokens for result in results)
        self._decoded_again += max(min(self._longest_scored, first) - 1 - cached, 0)
        self._longest_scored = max(self._longest_scored, len(texts[0]))
        return results


def _entries(vocabulary: Vocabulary | None, run: Run, reading: Reading | None) -> list[Content]:
    """One for each token, with llama-server's scores where it gave any."""
    contents = []
    for index, step in enumerate(run.steps):
        if vocabulary and reading is not None:
            contents += [unscored(t, vocabulary.generated_piece(t)) for t in reading[index]]
        else:
            contents += _unknown(vocabulary, run, step)
        content = dict(step.content or unscored(step.token, b""))
        if vocabulary:  # llama-server gives it the bytes of the hidden tokens too
            piece = vocabulary.generated_piece(step.token)
            content |= describe(step.token, piece, content["logprob"])
        contents.append(content)
    return contents


def _unknown(vocabulary: Vocabulary | None, run: Run, step: Step) -> list[Content]:
    """Marks the tokens before a step. The first holds their bytes, so that all spell the text."""
    piece = vocabulary.generated_piece(step.token) if vocabulary else None
    is_plain = piece is not None and len(run.steps) == 1 and run.data.endswith(piece)
    held = run.data.removesuffix(piece or b"") if is_plain else b""
    count = int(piece is not None) if step.hidden is None else step.hidden
    return [unscored(None, b"" if index else held) for index in range(count)]
