"""Lines up what llama-server shows of a generation with the tokens that it drew. No I/O.

llama-server shows a *step* for most tokens: an id, its probabilities, and the bytes that were
released at that moment. It shows none for a token that ends inside a character, and a chat stream
shows none for a token that adds nothing to a delta. Those tokens are *hidden*. Their number follows
from the running count, and their bytes are released with a later step.

A *run* is a stretch of steps, each with the hidden tokens before it, that spells a known string of
bytes. Ordinary text is one step a run. A plain reply, which lists all its ids, is a single run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proxy.upstream.contents import Content, is_real
from scorer.text.vocabulary import Vocabulary


class Step(NamedTuple):
    token: int
    content: Content | None  # None unless llama-server gave real probabilities
    hidden: int | None = 0  # how many hidden tokens come just before; None if that is not known


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    data: bytes = b""
    is_cut: bool = False  # the tokens may spell more than `data`
    hides_any_token: bool = False  # as a chat stream does, markup included
    is_last: bool = False
    total: int | None = None  # the reply's count of tokens, if hidden ones may close it
    has_end_token: bool = False

    @property
    def hides_tokens(self) -> bool:
        return any(step.hidden != 0 for step in self.steps)

    @property
    def is_whole(self) -> bool:
        """Whether llama-server's own entries are all there is to say about these steps."""
        return all(step.hidden == 0 and step.content for step in self.steps)


class Aligner:
    """Gathers the steps of one stream into runs."""

    def __init__(self, hides_any_token: bool, stops: Sequence[str] = ()) -> None:
        self._stop_endings = {stop.encode()[-1] for stop in stops if stop}
        self._hides_any_token = hides_any_token
        self._count: int | None = 0
        self._steps: list[Step] = []
        self._data = self._released = b""

    def add(self, token: int, content: Content | None, released: bytes, count: int | None) -> None:
        """`count` is the number of tokens so far, this one included, if it can be trusted."""
        hidden = None if count is None or self._count is None else max(count - self._count - 1, 0)
        self._steps.append(Step(token, content if is_real(content) else None, hidden))
        self._data += released
        self._released, self._count = released, count

    def take(self) -> Run | None:
        """The steps so far, once all that they spell has been released."""
        if not self._released:
            return None
        # A stop string cuts what is released, and the rest could pass for other hidden tokens.
        may_be_cut = not self._stop_endings.isdisjoint(self._released)
        if may_be_cut and any(step.hidden for step in self._steps):
            return None
        run = Run(self._steps, self._data, hides_any_token=self._hides_any_token)
        self._steps, self._data = [], b""
        return run

    def finish(self, total: int | None, stop: str | None = "", by_end_token: bool = False) -> Run:
        """The last run. `stop` is the stop string that ended the text; None if it is unknown."""
        data = self._data
        if total in (None, self._count):  # the last step is the one that a stop string cut
            data = b"" if stop is None else data + stop.encode()
        return Run(self._steps, data, True, self._hides_any_token, True, total, by_end_token)


def ends_inside_character(data: bytes) -> bool:
    """By llama-server's rule, which looks only for a lead byte with too few bytes after it."""
    lead_bytes = zip(reversed(data[-3:]), (0xC0, 0xE0, 0xF0), strict=False)
    return any(lowest <= byte < 0xF8 for byte, lowest in lead_bytes)


def of_contents(contents: Sequence[Content]) -> Run:
    """A plain reply that has an entry for each token."""
    return Run([Step(c["id"], c if is_real(c) else None) for c in contents], is_last=True)


def of_reply(vocabulary: Vocabulary, tokens: list[int], contents: Sequence[Content]) -> Run:
    """A plain reply that lists its ids."""
    if [content["id"] for content in contents] == tokens:
        return of_contents(contents)
    given, tail, steps = iter(contents), b"", []
    for token in tokens:
        tail = tail[-3:] + vocabulary.generated_piece(token)
        content = None if ends_inside_character(tail) else next(given, None)
        if content and content["id"] != token:  # out of step, so no entry can be trusted
            return Run([Step(token, None) for token in tokens], is_last=True)
        steps.append(Step(token, content if is_real(content) else None))
    return Run(steps, is_last=True)


def of_reply_without_ids(contents: Sequence[Content], total: int) -> list[Run]:
    """A plain reply that shows no more than a stream without counts would."""
    aligner, runs = Aligner(hides_any_token=False), []
    for content in contents:
        aligner.add(content["id"], content, bytes(content["bytes"]), None)
        if run := aligner.take():
            runs.append(run)
    return [*runs, aligner.finish(total)]
