"""Lists the candidate tokenizations of a group, and picks the one that was generated. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from proxy.generation.alignment import Group, Token, ends_inside_character
from scorer.text.vocabulary import Vocabulary

Candidate = tuple[Token, ...]  # a group's shown tokens, with a guess at each hidden one
_Prefixes = dict[int, list[Candidate]]  # starts of candidates, by the number of bytes they spell

MOST_CANDIDATES = 64
# A stream asks llama-server for at least this top k. With less, a wrong guess could match by luck.
MIN_TOP_K = 8
# Even the true candidate differs from llama-server by rounding noise, whose size depends on the
# model and the hardware. So the winner must beat the others by this factor, and not a tolerance.
_CLEARLY_CLOSER = 3


def of_group(vocabulary: Vocabulary, group: Group) -> list[Candidate]:
    """Each tokenization that spells the group's bytes. The list is cut one past MOST_CANDIDATES.

    In a chat, some of the hidden tokens may be markup, so shorter tokenizations are listed too.
    """
    done: _Prefixes = {0: [()]}
    for token in group.tokens:
        growing, done, shown = done, defaultdict(list), token._replace(hidden=0)
        for hidden in count():
            if token.hidden in (None, hidden) or group.hides_markup:
                for start, prefixes in growing.items():
                    for end in _ends_of_shown(vocabulary, group, token.id, start):
                        done[end] += [(*prefix, shown) for prefix in prefixes]
                        del done[end][MOST_CANDIDATES + 1 :]
            if hidden == token.hidden or not (growing := _add_hidden(vocabulary, group, growing)):
                break
    return done.get(len(group.data), [])


def _add_hidden(vocabulary: Vocabulary, group: Group, shorter: _Prefixes) -> _Prefixes:
    """Extends each prefix by every token that fits there and that llama-server could hide."""
    data, longer = group.data, defaultdict[int, list[Candidate]](list)
    for start, prefixes in shorter.items():
        for end in range(start + 1, min(start + vocabulary.longest_piece, len(data)) + 1):
            ids = vocabulary.tokens_by_piece.get(data[start:end], ())
            if ids and (group.hides_markup or ends_inside_character(data[:end])):
                longer[end] += [(*prefix, Token(id)) for prefix in prefixes for id in ids]
                del longer[end][MOST_CANDIDATES + 1 :]
    return longer


def _ends_of_shown(vocabulary: Vocabulary, group: Group, token: int, start: int) -> set[int]:
    """Where in the group's bytes a shown token can end, if it begins at `start`."""
    rest, piece = group.data[start:], vocabulary.pieces[token]
    # A control token spells nothing, unless llama-server was told to show it.
    spellings = {piece, vocabulary.generated_piece(token)}
    ends = {start + len(spelling) for spelling in spellings if rest.startswith(spelling)}
    continues_character = b"\x80" <= piece[:1] < b"\xc0"
    if group.is_last and piece.startswith(rest) and (rest or not continues_character):
        ends.add(len(group.data))  # the text was cut inside this token, or just before it
    return ends


def is_full(group: Group, candidate: Candidate) -> bool:
    """Whether the candidate has as many tokens as llama-server counted."""
    return len(candidate) >= sum(1 + (token.hidden or 0) for token in group.tokens)


def closest(seen: Sequence[float], predicted: Sequence[Sequence[float]]) -> int | None:
    """The index of the predicted log-probabilities that are clearly closest to `seen`, if any."""
    distances = [sum(abs(a - b) for a, b in zip(seen, row, strict=True)) for row in predicted]
    best, second = sorted(distances)[:2]
    return distances.index(best) if _CLEARLY_CLOSER * best < second else None
