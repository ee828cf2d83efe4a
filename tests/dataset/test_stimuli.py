"""Minimal pairs, words after a context, users' own segments, and a row for each word or token."""

import math

import pytest

from scorer import InputError, Scorer
from support import models, oracle
from support.datasets import scored, written


@pytest.fixture(scope="module")
def scorer():
    with Scorer(models.path("tiny"), threads=1, max_context=256) as scorer:
        yield scorer


def expected(before, after, start=()):
    """Transformers' log-probability of a text after another."""
    first, ids = len(oracle.encode(before)) + len(start), [*start, *oracle.encode(before + after)]
    return pytest.approx(oracle.scores("tiny", ids)[first - 1 :].sum(), abs=oracle.TOLERANCE)


def test_a_cloze_table_with_a_separator_and_two_continuations(tmp_path):
    table = "id,context,good,bad\n7,The baker opened the,door,very\n"
    flags = "--continuation-field", "good", "--continuation-field", "bad", "--separator", " "
    (row,) = written(models.path("tiny"), tmp_path, table, *flags)
    assert row["good_logprob"] == expected("The baker opened the", " door")
    assert row["bad_logprob"] == expected("The baker opened the", " very")


def test_a_minimal_pair_has_both_scores_and_their_bits_per_byte(scorer):
    pair = {"sentence_good": "Owls hunt 猫.", "sentence_bad": "Owls hunts."}
    (row,) = scored(scorer, [pair], fields={"text": list(pair)})
    for name, text in pair.items():
        assert row[f"{name}_logprob"] == expected("", text, [0])
        bits = row[f"{name}_bits_per_byte"] * len(text.encode())
        assert -bits * math.log(2) == pytest.approx(row[f"{name}_logprob"])


def test_a_row_for_each_word_keeps_the_rows_own_columns(tmp_path):
    rows = [{"item": 1, "a": "Owls hunt", "b": "Rain"}, {"item": 2, "a": "", "b": "Rain"}]
    flags = "--text-field", "a", "--text-field", "b", "--per", "word"
    found = written(models.path("tiny"), tmp_path, rows, *flags, output="out.parquet")
    names = ("item", "field", "word", "word_index", "offset", "end", "error")
    assert [tuple(map(row.get, names)) for row in found] == [
        (1, "a", "Owls", 0, 0, 4, None),
        (1, "a", "hunt", 1, 5, 9, None),
        (1, "b", "Rain", 0, 0, 4, None),
        (2, None, None, None, None, None, '"a" is empty or missing'),
    ]
    assert -found[1]["surprisal"] * math.log(2) == expected("Owls", " hunt", [0])


def test_words_and_tokens_after_a_context_have_their_places_in_the_continuation(scorer):
    row = {"context": "The baker opened the", "continuation": "flamingo door"}
    first, second = scored(scorer, [row], separator=" ", per="word")
    assert (first["word"], first["offset"], second["offset"]) == ("flamingo", 0, 9)
    assert first["logprob"] == expected(row["context"], " flamingo")
    assert second["logprob"] == expected(row["context"] + " flamingo", " door")
    tokens = scored(scorer, [row], separator=" ", per="token")
    spans = [row["continuation"][token["offset"] : token["end"]] for token in tokens]
    assert spans == [tokens[0]["token"].lstrip(), *(token["token"] for token in tokens[1:])]
    assert [token["token_id"] for token in tokens] == oracle.encode(" flamingo door")
    assert [token["token_index"] for token in tokens] == list(range(len(tokens)))


@pytest.mark.parametrize("context", ["<|endoftext|>The keys", ""])
def test_corrected_words_after_a_context_are_those_of_the_whole_text(scorer, context):
    whole = scorer.score_words(f"{context} were here".lstrip(), bow_correction=True)[-2:]
    after = scorer.score_words("were here", context=context, separator=" ", bow_correction=True)
    oracle.assert_close([word.logprob for word in after], [word.logprob for word in whole], 1e-3)
    row = {"context": context, "continuation": "were here"}
    rows = scored(scorer, [row], separator=" ", per="word", bow_correction=True)
    assert [row["logprob"] for row in rows] == [word.logprob for word in after]


def test_the_users_own_regions_and_words(scorer):
    regions = scored(
        scorer, [{"text": "The horse |raced past |it."}], word_delimiter="|", per="word"
    )
    assert [row["word"] for row in regions] == ["The horse", "raced past", "it."]
    assert regions[1]["logprob"] == expected("The horse", " raced past", [0])
    words = scorer.score_words(["我", "喜欢", "猫"])
    assert [(w.text, w.offset, w.index) for w in words] == [
        ("我", 0, 0),
        ("喜欢", 1, 1),
        ("猫", 3, 2),
    ]
    assert words[1].logprob == expected("我", "喜欢", [0])
    shared = scorer.score_words(["the", " do", "or", " fell"], separator="")
    assert [(word.text, word.index) for word in shared] == [("the", 0), ("door", 1), ("fell", 3)]
    with pytest.raises(InputError, match="separator"):
        scorer.score_words(["The", "horse"])
