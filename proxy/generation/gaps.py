"""Gives each generated token one entry: llama-server's, else the scorer's, else a null one.

A *gap* is a token that llama-server has not scored. If the scorer cannot fill it, the reply goes on
with a null score, on every route. Only a request that is useless without scores fails instead.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from proxy.generation import candidates
from proxy.generation.alignment import Group, Token
from proxy.http import limits
from proxy.http.errors import FAILURES, as_api_error
from proxy.http.schemas import GeneratingRequest
from proxy.models.binding import Binding
from proxy.upstream.contents import Content, describe, is_real, to_content, unscored
from scorer.scores import LOWEST_LOGPROB
from scorer.text.prompts import Prompt
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored, Span

log = logging.getLogger(__name__)

# If the scorer's cache cannot hold the sequence, each test of candidates decodes all of it again.
# After this many such passes, hidden tokens that are in doubt stay null.
_MOST_PASSES = 8


class GapFiller:
    """Fills the gaps of one sample. `top` is the number of alternatives; 0 asks for no scores.

    A chat passes its binding and prompt as functions, since they are costly and only a gap needs
    them. `end_token` gives the entry of the end token that followed some ids, if that is certain.
    """

    def __init__(
        self,
        binding: Binding | Callable[[], Awaitable[Binding]],
        prompt: Prompt | Callable[[], Awaitable[Prompt]] | None,  # None after audio or video
        request: GeneratingRequest,
        top: int,
        end_token: Callable[[Binding, list[int]], Awaitable[Content | None]] | None = None,
    ) -> None:
        self.count = 0  # of the entries made so far
        self._binding, self._prompt, self._end_token = binding, prompt, end_token
        self._request, self._top = request, top
        self._named = tuple(request.logprob_token_ids)
        self._known: list[int] = []  # the reply's ids, up to the first unknown one
        self._failed = False
        self._in_parts = request.stream
        self._longest_scored = self._decoded_again = 0

    @property
    def knows_all_ids(self) -> bool:
        return len(self._known) == self.count

    def has_decoded_again(self, passes: int) -> bool:
        """Whether cache misses have cost the scorer more than this many passes over the reply."""
        return self._decoded_again > passes * self._longest_scored

    def take_complete(self, group: Group) -> list[Content] | None:
        """The group's entries, if llama-server's own are all that the request needs."""
        ends_in_hidden = (group.total or 0) > self.count + len(group.tokens)
        if self._named or ends_in_hidden or not group.is_complete:
            return None
        return self._note([token.content for token in group.tokens if token.content])

    async def fill_reply(self, *groups: Group) -> list[Content]:
        self._in_parts = len(groups) > 1
        return [content for contents in await self.fill(groups) for content in contents]

    async def fill(self, groups: Sequence[Group]) -> list[list[Content]]:
        """The entries of each group. The groups go on from those of the previous call."""
        first = self.count
        filled = [self.take_complete(group) or await self._identify(group) for group in groups]
        placed = enumerate((content for contents in filled for content in contents), first)
        gaps = {at: content for at, content in placed if self._named or content["logprob"] is None}
        for content in gaps.values():
            content.update(logprob=None, top_logprobs=[])
        with self._failure_leaves_nulls():
            await self._score({at: gaps[at] for at in gaps if at < len(self._known)})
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
                log.warning("some scores of a reply are null: getting them gave status %d", status)
            self._failed = True

    async def _identify(self, group: Group) -> list[Content]:
        """An entry for each token of the group, hidden or shown. The gaps have no scores yet."""
        vocabulary, tokens = None, group.tokens
        with self._failure_leaves_nulls():
            if not group.is_complete:
                vocabulary = (await self._bind()).vocabulary
            if vocabulary and any(token.hidden != 0 for token in tokens):
                tokens = list(await self._find_hidden(vocabulary, group) or tokens)
        contents = self._note([c for token in tokens for c in _entries(vocabulary, group, token)])
        missing = (group.total or 0) - self.count
        if missing == 1 and group.has_end_token and self._end_token:
            with self._failure_leaves_nulls():
                before = await self._context(1)
                if before and (end := await self._end_token(await self._bind(), before)):
                    return contents + self._note([end])
        return contents + self._note([unscored(None, b"") for _ in range(missing)])

    async def _find_hidden(self, vocabulary: Vocabulary, group: Group) -> Sequence[Token] | None:
        """All tokens of the group, if it is certain which ones were hidden."""
        found = candidates.of_group(vocabulary, group)
        if not any(candidates.is_full(group, candidate) for candidate in found):
            return None
        if len(found) == 1:
            return found[0]
        # The scorer predicts the last token's top k after each candidate. Only the prediction after
        # the true one matches the top k that llama-server gave.
        last = group.tokens[-1].content
        too_costly = len(found) > candidates.MOST_CANDIDATES or self.has_decoded_again(_MOST_PASSES)
        if too_costly or not (last and is_real(last)):
            return None
        if not (before := await self._context(max(map(len, found)))):
            return None
        shown = (last, *last["top_logprobs"][: candidates.MIN_TOP_K])
        seen = {c["id"]: c["logprob"] for c in shown if c["logprob"] > LOWEST_LOGPROB}
        sequences = [before + [token.id for token in candidate] for candidate in found]
        results = await self._ask(sequences, len(before), tuple(seen))
        best = candidates.closest([*seen.values()], [r.named[-1].tolist() for r in results])
        return found[best] if best is not None and candidates.is_full(group, found[best]) else None

    async def _bind(self) -> Binding:
        return await self._binding() if callable(self._binding) else self._binding

    async def _room(self) -> tuple[list[int], int]:
        """The prompt's ids, and how many tokens of the reply can be scored after them."""
        if self._failed or not self._top or self._prompt is None:
            return [], 0
        prompt = await self._prompt() if callable(self._prompt) else self._prompt
        # llama-server shifts a full context, and we cannot know which tokens the model then sees.
        return prompt.ids, (await self._bind()).framing.max_length - prompt.length

    async def _context(self, more: int) -> list[int] | None:
        """The prompt and the reply so far, if all ids are known and `more` tokens still fit."""
        prompt, room = await self._room() if self.knows_all_ids else ([], 0)
        return prompt + self._known if self.count + more <= room else None

    async def _score(self, gaps: dict[int, Content]) -> None:
        """Writes the scorer's values into these entries, whose keys are positions in the reply."""
        before, room = await self._room() if gaps else ([], 0)
        if not (positions := [position for position in gaps if position < room]):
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
            gaps[position].update(to_content(vocabulary, entry))

    async def _ask(self, ids: list[list[int]], first: int, named: tuple[int, ...]) -> list[Scored]:
        """Has the scorer score each of these sequences from the position `first` on."""
        binding, top = await self._bind(), 0 if self._named else self._top
        limits.check(binding.queue.limits, "logprobs", top, "top_logprobs")
        limits.check_reply(binding.queue.limits, len(ids[0]) - first, top + len(named))
        spans = [Span.of(sequence, first).naming(named) for sequence in ids]
        results = await binding.score(spans, top, self._in_parts)
        cached = min(result.cached_tokens for result in results)
        self._decoded_again += max(min(self._longest_scored, first) - 1 - cached, 0)
        self._longest_scored = max(self._longest_scored, len(ids[0]))
        return results


def _entries(vocabulary: Vocabulary | None, group: Group, token: Token) -> list[Content]:
    """The token's entry, after a null entry for each hidden token before it that stayed unknown."""
    content = token.content if token.content and is_real(token.content) else unscored(token.id, b"")
    if vocabulary is None:  # the GGUF cannot be read, so llama-server's bytes stay as they are
        return [*(unscored(None, b"") for _ in range(token.hidden or 0)), dict(content)]
    # llama-server gave this token the hidden tokens' bytes too. They move to the first null entry.
    piece, count = vocabulary.generated_piece(token.id), 1 if token.hidden is None else token.hidden
    is_alone = len(group.tokens) == 1 and group.data.endswith(piece)
    held = group.data.removesuffix(piece) if is_alone else b""
    unknown = [unscored(None, b"" if index else held) for index in range(count)]
    return [*unknown, content | describe(token.id, piece, content["logprob"])]
