"""Lines up what llama-server shows of a reply with the tokens that it generated. No I/O.

llama-server gives most tokens an *entry*: the id, the log-probabilities, and the bytes of text that
it released at that step. A token that ends inside a UTF-8 character gets none, and neither does one
that adds nothing to a chat stream's delta, such as `</think>`. These tokens are *hidden*. Their
bytes are released with a later token, and the running count of tokens tells how many there were.
For example, a model generates 🦔, which is F0 9F A6 94, as three tokens:

    generated   F0 9F     A6        94
    shown       nothing   nothing   the id of 94, the bytes F0 9F A6 94, a count that rose by 3

So every reply is cut into *groups*. A group holds shown tokens, the number of hidden tokens before
each, and the bytes that they all spell together. In ordinary text each token is a group of its own.
`candidates.py` finds the ids of a group's hidden tokens, and `gaps.py` gets their scores.
"""

from collections.abc import Sequence
from typing import NamedTuple

from proxy.upstream.contents import Content, is_real
from scorer.text.vocabulary import Vocabulary


class Token(NamedTuple):
    id: int
    content: Content | None = None  # llama-server's entry, which may be a mere placeholder
    hidden: int | None = 0  # how many hidden tokens come just before it; None if that is unknown


class Group(NamedTuple):
    tokens: list[Token]
    data: bytes = b""
    hides_markup: bool = False  # as a chat stream does, where the bytes of markup are lost too
    is_last: bool = False  # of a stream; its tokens may then spell more than `data`
    total: int | None = None  # the reply's count of tokens, if it may end in hidden ones
    has_end_token: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether llama-server has scored each of its tokens, and hidden none."""
        return all(token.hidden == 0 and is_real(token.content) for token in self.tokens)


class Aligner:
    """Cuts the shown tokens of one stream into groups."""

    def __init__(self, hides_markup: bool, stops: Sequence[str] = ()) -> None:
        self._stop_endings = {stop.encode()[-1] for stop in stops if stop}
        self._hides_markup = hides_markup
        self._count: int | None = 0
        self._tokens: list[Token] = []
        self._data = self._released = b""

    def add(self, token: int, content: Content | None, released: bytes, count: int | None) -> None:
        """`count` is the number of tokens so far, this one included; None if it is unreliable."""
        hidden = None if count is None or self._count is None else max(count - self._count - 1, 0)
        self._tokens.append(Token(token, content, hidden))
        self._data += released
        self._released, self._count = released, count

    def take(self) -> Group | None:
        """The tokens added so far, once llama-server has released all the bytes that they spell."""
        # A stop string may have cut the released bytes short. What is left of them could then be
        # taken for other hidden tokens, so the group waits until that is known.
        may_be_cut = not self._stop_endings.isdisjoint(self._released)
        if not self._released or (may_be_cut and any(token.hidden for token in self._tokens)):
            return None
        group = Group(self._tokens, self._data, self._hides_markup)
        self._tokens, self._data = [], b""
        return group

    def finish(self, total: int | None, stop: str | None = "", by_end_token: bool = False) -> Group:
        """The last group. `stop` is the stop string that ended the text; None if it is unknown."""
        data = self._data
        if total in (None, self._count):  # no token follows, so a stop string ends in this group
            data = b"" if stop is None else data + stop.encode()
        return Group(self._tokens, data, self._hides_markup, True, total, by_end_token)


def ends_inside_character(data: bytes) -> bool:
    """Follows llama-server, which looks only for a lead byte with too few bytes after it."""
    lead_bytes = zip(reversed(data[-3:]), (0xC0, 0xE0, 0xF0), strict=False)
    return any(lowest <= byte < 0xF8 for byte, lowest in lead_bytes)


def of_contents(contents: Sequence[Content]) -> Group:
    """The group of a whole reply that has an entry for each token."""
    return Group([Token(content["id"], content) for content in contents])


def of_reply(vocabulary: Vocabulary, ids: list[int], contents: Sequence[Content]) -> Group:
    """The group of a whole reply that lists all its ids, but may lack entries for some."""
    if [content["id"] for content in contents] == ids:
        return of_contents(contents)
    given, tail, tokens = iter(contents), b"", []
    for token in ids:
        tail = tail[-3:] + vocabulary.generated_piece(token)
        tokens.append(Token(token, None if ends_inside_character(tail) else next(given, None)))
    # If one entry has landed on another token, none of them can be trusted.
    is_aligned = all(token.content["id"] == token.id for token in tokens if token.content)
    return Group(tokens if is_aligned else [Token(token) for token in ids])


def of_reply_without_ids(contents: Sequence[Content], total: int) -> list[Group]:
    """The groups of a whole reply that lists no ids. It is read as a stream without counts."""
    aligner, groups = Aligner(hides_markup=False), []
    for content in contents:
        aligner.add(content["id"], content, bytes(content["bytes"]), None)
        groups.append(aligner.take())
    return [*filter(None, groups), aligner.finish(total)]
