"""The work of tokenizing follows what is kept, and is refused before it is multiplied."""

import functools
from array import array

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scorer.errors import InputError, TooLong
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.text import cuts, fim, pairs, prompts
from scorer.text.pairs import Item
from scorer.text.prompts import Framing, Quota
from scorer.text.resuming import ResumingTokenizer
from scorer.text.vocabulary import FimTokens
from support import models
from support.texts import STORY

WHOLE = Framing(2048, None, tokens=Quota(16_000_000, "{} tokens"))
CUT = WHOLE._replace(truncate=100)
LAYOUT = fim.FimLayout(FimTokens(10, 11, 12, 13, 14, 15), suffix_first=False)


@functools.cache
def load(name):
    path = models.path(name) if name == "tiny" else models.vocabulary(name)
    return LlamaTokenizer(ScorerOptions.of(str(path), ScorerSettings()))


class Counting:
    """A real tokenizer that notes the length of each text."""

    def __init__(self, name="tiny"):
        self._tokenizer, self.lengths = load(name), []
        self.vocabulary = self._tokenizer.vocabulary

    def encode(self, text, parse_special=True):
        self.lengths.append(len(text))
        return self._tokenizer.encode(text, parse_special)


def test_an_overlong_context_is_refused_before_it_is_multiplied():
    tokenizer = Counting()
    with pytest.raises(TooLong):
        pairs.spans(tokenizer, WHOLE, [Item("7" * 5000, ["a"] * 16384)])
    assert len(tokenizer.lengths) == 2


@pytest.mark.parametrize("infill", [None, fim.Infill(LAYOUT, "7" * 750)])
def test_so_is_one_that_fits_but_makes_too_many_tokens(infill):
    tokenizer = Counting()
    with pytest.raises(InputError, match=r"^item 0: \d{8} tokens"):
        pairs.spans(tokenizer, WHOLE, [Item("7" * 1000, [[5]] * 16384, infill)])
    assert sum(tokenizer.lengths) < 2000


def test_prompts_stop_at_the_first_that_is_past_the_quota():
    few = WHOLE._replace(tokens=Quota(1000, "{} tokens"))
    for prepare in (
        lambda tokenizer: prompts.prepare(tokenizer, few, [["7" * 300]] * 500, 0, "prompt"),
        lambda t: fim.prepare(t, few, [["7"]] * 500, fim.Infill(LAYOUT, "7" * 300), 0, "prompt"),
    ):
        with pytest.raises(InputError, match=r"^1[23]\d\d tokens"):
            prepare(tokenizer := Counting())
        assert sum(tokenizer.lengths) <= 1200


@pytest.mark.parametrize(("unit", "count"), [("1234567890", 2_000_000), ("<|endoftext|>", 400_000)])
def test_truncation_tokenizes_little_more_than_it_keeps(unit, count):
    tokenizer, text, short = Counting(), unit * count, unit * 200
    files = [fim.ExtraFile("a", text)] * 3

    def results(text, files):
        (prompt,) = prompts.prepare(tokenizer, CUT, [[text]], 0, "prompt")
        (filled,) = fim.prepare(tokenizer, CUT, [[text]], fim.Infill(LAYOUT, text, files), 0, "p")
        spans = pairs.spans(tokenizer, CUT, [Item(text + " ", ["a", [5]])])
        return prompt, filled, [(span.tokens.tolist(), span.first) for span in spans]

    found = results(text, files)
    assert max(tokenizer.lengths) < 5000 and sum(tokenizer.lengths) < 500_000
    assert found == results(short, [fim.ExtraFile("a", short)])
    assert found[0].ids == tokenizer.encode(short)[-100:] and found[0].text is None


def test_a_suffix_is_tokenized_once_for_all_prompts():
    tokenizer, infill = Counting(), fim.Infill(LAYOUT, "x = 1; " * 30_000)
    prepared = fim.prepare(tokenizer, Framing(2**18, None), [["a"]] * 40, infill, 0, "prompt")
    assert len(prepared) == 40 and sum(tokenizer.lengths) < len(infill.suffix) + 100


def test_packed_ids_are_cut_as_a_list_is():
    ids, tokenizer = list(range(700, 4700)), load("tiny")
    for source in (ids, array("i", ids)):
        (prompt,) = prompts.prepare(tokenizer, CUT._replace(bos=1), [["a", source]], 0, "prompt")
        (span,) = pairs.spans(tokenizer, CUT, [Item(source, [source[:2]])])
        assert prompt.ids == [1, *ids[-100:]] and span.tokens.tolist() == ids[-98:] + ids[:2]


def test_digits_that_are_grouped_from_the_left_are_not_cut_and_the_limit_applies():
    tokenizer, text = load("llama-bpe"), "1234567890" * 300
    assert cuts.tail(tokenizer, text, 10) == text
    limited = CUT._replace(characters=Quota(2000, "{} characters"))
    with pytest.raises(InputError, match="3000 characters"):
        pairs.spans(tokenizer, limited, [Item(text, ["a"] * 100)])


UNITS = [STORY, "1", "1234567890", "a", "ab", "-=", " ", "\n", " \n", "東京", "🦩", "<s>", "ha "]
runs = st.builds(
    lambda unit, size: unit * (size // len(unit) + 1),
    st.sampled_from(UNITS),
    st.sampled_from([1, 7, 400, 901]),
)


@pytest.mark.parametrize("name", ["tiny", "llama-spm", "llama-bpe"])
@settings(max_examples=12)
@given(text=st.lists(runs, min_size=3, max_size=5).map("".join), keep=st.integers(1, 30))
@example(text="ab" * 701, keep=3)
@example(text="x" + "-=" * 700, keep=3)
@example(text="1" * 1402, keep=3)
def test_a_cut_never_changes_the_tokens_that_are_kept(name, text, keep):
    tokenizer = load(name)
    whole = tokenizer.encode(text)
    assert tokenizer.encode(cuts.tail(tokenizer, text, keep))[-keep - 1 :] == whole[-keep - 1 :]
    assert tokenizer.encode(cuts.head(tokenizer, text, keep))[: keep + 1] == whole[: keep + 1]


ENDINGS = ["", " ", "\n", "s", "'s", "12", " A", "<s>", "<|im_end|>", "<|eot_id|>", STORY[:90]]


@pytest.mark.parametrize("name", ["tiny", "llama-spm", "llama-bpe"])
@settings(max_examples=40)
@given(
    middle=st.lists(st.sampled_from([*UNITS, " " * 150, "1" * 150, " so"]), max_size=6),
    endings=st.lists(st.sampled_from(ENDINGS), min_size=2, max_size=4),
)
def test_resuming_gives_the_tokens_of_the_whole_text(name, middle, endings):
    resuming = ResumingTokenizer(load(name))
    for text in (STORY + "".join(middle) + ending for ending in endings):
        assert resuming.encode(text) == load(name).encode(text)


def test_a_context_is_tokenized_once_for_all_its_continuations():
    counting, item = Counting(), Item(STORY * 10, [f" {n}" for n in range(20)])
    spans = pairs.spans(ResumingTokenizer(counting), WHOLE, [item])
    assert sum(counting.lengths) < 2 * len(item.context)
    for span, expected in zip(spans, pairs.spans(load("tiny"), WHOLE, [item]), strict=True):
        assert (span.tokens.tolist(), span.first) == (expected.tokens.tolist(), expected.first)
