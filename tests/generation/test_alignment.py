"""Groups of tokens and their candidate tokenizations, without a server."""

import itertools
import math
import random

import pytest

from proxy.generation import candidates
from proxy.generation.alignment import Aligner, ends_inside_character
from proxy.generation.ending import is_beyond_doubt
from proxy.generation.stream import ChatReader
from scorer.text.vocabulary import FimTokens, Vocabulary

pytestmark = pytest.mark.quick

TEXT = "aa 🦔 東京é🦔🦔".encode()
PIECES = sorted({TEXT[start : start + size] for start in range(len(TEXT)) for size in (1, 2, 3)})
VOCABULARY = Vocabulary(
    kind="bpe",
    pieces=PIECES,
    fim=FimTokens(),
    trained_context=0,
    suppressed=(),
    **dict.fromkeys(("control", "special", "fallback_bytes", "end_tokens"), frozenset()),
    **dict.fromkeys(("bos", "eos", "pad", "chat_template", "longrope")),
    **dict.fromkeys(("asks_for_bos", "adds_space"), False),
)


def content(piece, released=b""):
    entry = {"id": PIECES.index(piece), "bytes": [*released], "logprob": -1.0}
    return entry | {"top_logprobs": [entry]}


def group_of(piece, released, count, hides_markup=False):
    aligner = Aligner(hides_markup)
    aligner.add(PIECES.index(piece), content(piece), released, count)
    return aligner.take()


def hidden_pieces(group):
    found = candidates.of_group(VOCABULARY, group)
    return sorted([PIECES[token.id] for token in candidate[:-1]] for candidate in found)


@pytest.mark.parametrize("is_counted", [True, False])
def test_the_true_tokens_are_always_among_the_candidates(is_counted):
    generator, ambiguous = random.Random(0), 0
    for _ in range(200):
        aligner, drawn, sent, end = Aligner(hides_markup=False), [], 0, 0
        for count in itertools.count(1):
            piece = TEXT[end : end + generator.randint(1, 3)]
            drawn.append(PIECES.index(piece))
            end += len(piece)
            if ends_inside_character(TEXT[:end]):
                continue
            aligner.add(drawn[-1], content(piece), TEXT[sent:end], count if is_counted else None)
            group = aligner.take()
            found = [[token.id for token in c] for c in candidates.of_group(VOCABULARY, group)]
            assert drawn in found or len(found) > candidates.MOST_CANDIDATES
            assert all(b"".join(PIECES[t] for t in ids) == TEXT[sent:end] for ids in found)
            assert not is_counted or {len(ids) for ids in found} == {len(drawn)}
            drawn, sent, ambiguous = [], end, ambiguous + (len(found) > 1)
            if end == len(TEXT):
                break
    assert ambiguous > 100


def test_in_a_chat_fewer_tokens_may_have_come_after_markup():
    one_by_one = [b"\xf0", b"\x9f", b"\xa6"]
    assert hidden_pieces(group_of(b"\x94", "🦔".encode(), 4)) == [one_by_one]
    group = group_of(b"\x94", "🦔".encode(), 4, hides_markup=True)
    found = candidates.of_group(VOCABULARY, group)
    assert len(found) == 4 and sum(candidates.is_full(group, c) for c in found) == 1


def test_a_token_inside_a_stop_string_is_read_from_it():
    aligner = Aligner(hides_markup=False)
    aligner.add(PIECES.index(b"\x94 "), content(b"\x94 "), b"", 2)
    assert hidden_pieces(aligner.finish(None, "🦔")) == [[b"\xf0\x9f\xa6"]]


@pytest.mark.parametrize(("stop", "hidden"), [(" a", [[b"aa "]]), (None, [])])
def test_what_a_stop_string_leaves_is_not_taken_for_the_hidden_tokens(stop, hidden):
    """`aa ` and `a` release `aa`, which `a` and `a` would spell too."""
    aligner = Aligner(hides_markup=True, stops=[" a"])
    aligner.add(PIECES.index(b"a"), content(b"a"), b"aa", 2)
    assert aligner.take() is None
    group = aligner.finish(2, stop)
    assert [pieces for pieces in hidden_pieces(group) if pieces] == hidden


def test_a_long_group_has_too_many_candidates_to_list():
    group = group_of(b"\x94", "🦔".encode() * 10, 25, hides_markup=True)
    assert len(candidates.of_group(VOCABULARY, group)) == candidates.MOST_CANDIDATES + 1


@pytest.mark.parametrize("scale", [1e-4, 1])
def test_a_candidate_must_be_clearly_the_closest_whatever_the_noise(scale):
    def closest(*errors):
        return candidates.closest([-1, -2], [[-1 + scale * e, -2 - scale * e] for e in errors])

    assert (closest(5, 1, 9), closest(2, 1, 9), closest(0, 0)) == (1, None, None)


def test_text_that_the_parser_held_back_counts_only_within_one_kind_of_delta():
    def data(first, second):
        reader = ChatReader([])
        for count, delta in ((1, first), (3, second)):
            choice = {"delta": delta, "logprobs": {"content": [content(b"a", b"a")]}}
            group = reader.take(choice, count)
        return group.data

    assert data({"content": "a"}, {"content": " a"}) == b" a"
    assert data({"reasoning_content": "a"}, {"content": " a"}) == b"a"
    assert data({"role": "assistant"}, {"content": "a a"}) == b"a"


@pytest.mark.parametrize(
    ("rival", "last", "temperature", "is_named"),
    [
        (1e-7, 1e-8, 1, True),
        (1e-2, 1e-8, 1, False),
        (1e-2, 1e-8, 0.2, True),
        (1e-7, 1e-8, 3, False),
    ],
)
def test_a_sampled_end_token_is_named_only_beyond_doubt(rival, last, temperature, is_named):
    top = [{"id": id, "logprob": math.log(p)} for id, p in ((1, 0.5), (2, rival), (9, last))]
    entry = top[0] | {"top_logprobs": top}
    assert is_beyond_doubt(entry, frozenset({1, 2, 3}), temperature) == is_named
