"""Which tokens a run can hide, and how the next token's distribution tells them apart. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from proxy.generation.alignment import Run, ends_inside_character
from scorer.text.vocabulary import Vocabulary

# For each step of a run, the hidden tokens before it.
Reading = tuple[tuple[int, ...], ...]
# Readings under way, by how many of the run's bytes they spell.
_Partial = dict[int, list[Reading]]

MOST_READINGS = 64
# How many alternatives a stream asks for at least. In fewer, a wrong reading could match by luck.
EVIDENCE = 8
# The true reading differs from llama-server by noise, whose size depends on the model, the cache
# and the hardware. So readings are measured against each other, and never against a tolerance.
_CLEARLY_CLOSER = 3


def readings(vocabulary: Vocabulary, run: Run) -> list[Reading]:
    """All that spell the run's bytes; more than MOST_READINGS stands for too many.

    Where markup may be hidden too, that includes those with fewer tokens than were counted.
    """
    done: _Partial = {0: [()]}
    for step in run.steps:
        growing = {start: [(*r, ()) for r in found] for start, found in done.items()}
        done = defaultdict(list)
        for hidden in count():
            if step.hidden in (None, hidden) or run.hides_any_token:
                for start, found in growing.items():
                    for end in _ends_of_visible(vocabulary, run, step.token, start):
                        done[end] += found[: MOST_READINGS + 1 - len(done[end])]
            if hidden == step.hidden or not (growing := _extended(vocabulary, run, growing)):
                break
    return done.get(len(run.data), [])


def _extended(vocabulary: Vocabulary, run: Run, partial: _Partial) -> _Partial:
    """With one more hidden token."""
    data, longer = run.data, defaultdict[int, list[Reading]](list)
    for start, found in partial.items():
        for end in range(start + 1, min(start + vocabulary.longest_piece, len(data)) + 1):
            tokens = vocabulary.tokens_by_piece.get(data[start:end], ())
            if tokens and (run.hides_any_token or ends_inside_character(data[:end])):
                longer[end] += [(*r[:-1], (*r[-1], token)) for r in found for token in tokens]
                del longer[end][MOST_READINGS + 1 :]
    return longer


def _ends_of_visible(vocabulary: Vocabulary, run: Run, token: int, start: int) -> set[int]:
    rest = run.data[start:]
    # A control token is spelled only if llama-server was told to.
    pieces = {vocabulary.pieces[token], vocabulary.generated_piece(token)}
    ends = {start + len(piece) for piece in pieces if rest.startswith(piece)}
    piece = vocabulary.pieces[token]
    if run.is_cut and piece.startswith(rest) and (rest or not _continues_character(piece)):
        ends.add(len(run.data))
    return ends


def _continues_character(piece: bytes) -> bool:
    return b"\x80" <= piece[:1] < b"\xc0"


def is_complete(run: Run, reading: Reading) -> bool:
    """Whether it accounts for every hidden token."""
    pairs = zip(run.steps, reading, strict=True)
    return all(step.hidden in (None, len(hidden)) for step, hidden in pairs)


def spelled_out(run: Run, reading: Reading) -> list[int]:
    pairs = zip(run.steps, reading, strict=True)
    return [token for step, hidden in pairs for token in (*hidden, step.token)]


def closest(seen: Sequence[float], predicted: Sequence[Sequence[float]]) -> int | None:
    """The index of the prediction that is clearly the closest to what was seen, if one is."""
    distances = [sum(abs(a - b) for a, b in zip(seen, row, strict=True)) for row in predicted]
    best, second = sorted(distances)[:2]
    return distances.index(best) if _CLEARLY_CLOSER * best < second else None
