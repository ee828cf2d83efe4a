"""What the library returns. Log-probabilities are natural logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import cast

from scorer.engine.readers import Statistics
from scorer.scores import Entry
from scorer.text import words
from scorer.text.labels import Answer
from scorer.text.offsets import ends_of, locate_all, locate_joined
from scorer.text.prompts import Prompt
from scorer.text.vocabulary import Vocabulary
from scorer.text.windows import Document
from scorer.work import Scored


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenScore:
    id: int
    text: str  # distinct for each id; a part of a character is `bytes:\xe2\x80`
    offset: int  # of the character in which the token starts
    logprob: float | None  # None for a first token with nothing before it
    rank: int | None  # 1 for the likeliest token; None on a llama-server beyond the top 20
    top: tuple[Alternative, ...]  # the likeliest tokens at this position, best first
    end: int = 0  # `text[offset:end]` holds each character that the token has a part of
    entropy: float | None = None  # of the whole distribution at this position; needs `moments`
    variance: float | None = None  # of log p under that distribution; needs `moments`


@dataclass(frozen=True, slots=True)
class WordScore:
    text: str
    offset: int
    end: int
    logprob: float
    index: int = 0  # among the text's words; words that share a token are one, and skip an index


@dataclass(frozen=True, slots=True)
class Score:
    """Of a continuation, given its context."""

    logprob: float
    is_greedy: bool
    n_tokens: int
    tokens: tuple[TokenScore, ...] | None = None  # only with `top` or `moments`
    # Some of the context was cut. Scores of the same tokens are equal, however they came about.
    truncated: bool = field(default=False, compare=False)

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, scored: Scored, truncated: bool, with_tokens: bool = False
    ) -> "Score":
        scores, tokens = scored.scores, None
        if with_tokens:
            pieces = [vocabulary.pieces[token] for token in scores.tokens.tolist()]
            offsets = locate_joined(pieces)
            extents = offsets, ends_of(pieces, offsets)
            tokens = tuple(_tokens(vocabulary, scores.entries(), _statistics(scored), *extents))
        return cls(scores.logprob, scores.is_greedy, len(scores), tokens, truncated)


@dataclass(frozen=True, slots=True)
class LabelScores:
    """Of the labels after one prompt, in the order given."""

    logprobs: tuple[float, ...]  # in the whole vocabulary
    probabilities: tuple[float, ...]  # among the labels, so they sum to 1
    mass: float  # the probability of all labels together; if it is low, the model says other things

    @classmethod
    def of(cls, answer: Answer) -> "LabelScores":
        shares = answer.among_labels().tolist()
        return cls(tuple(answer.logprobs.tolist()), tuple(shares), answer.mass)


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float  # per token, so it compares only models with the same vocabulary
    bits_per_byte: float
    logprob: float
    n_tokens: int
    window: int
    stride: int

    @classmethod
    def of(cls, scores: Sequence[Score], n_bytes: int, window: int, stride: int) -> "Perplexity":
        logprob = math.fsum(score.logprob for score in scores)
        n_tokens = sum(score.n_tokens for score in scores)
        bits_per_byte = -logprob / math.log(2) / n_bytes if n_bytes else math.nan
        return cls(
            perplexity_of(logprob, n_tokens), bits_per_byte, logprob, n_tokens, window, stride
        )


def perplexity_of(logprob: float, n_tokens: int) -> float:
    try:
        return math.exp(-logprob / n_tokens)
    except OverflowError:
        return math.inf


def text_tokens(
    vocabulary: Vocabulary, prompt: Prompt, windows: Sequence[Scored]
) -> list[TokenScore]:
    """Of each token that the user sent. `windows` score all of the prompt but its first token."""
    unscored = [] if prompt.added else [Entry(prompt.ids[0])]
    entries = [*unscored, *chain.from_iterable(one.scores.entries() for one in windows)]
    statistics = [Statistics()] * len(unscored) + [*chain(*map(_statistics, windows))]
    return _tokens(vocabulary, entries, statistics, *prompt.extents(vocabulary))


def word_scores(
    vocabulary: Vocabulary,
    document: Document,
    windows: Sequence[Scored],
    segments: Sequence[words.Extent] | None = None,
) -> list[WordScore]:
    """They are corrected if the document looks ahead, and its windows were read for that."""
    text = document.prompt.spelling(vocabulary)
    found = words.split(text, *document.extents(vocabulary), segments)
    return _words(vocabulary, text, found, windows, document.looks_ahead, follows=False)


def words_after(
    vocabulary: Vocabulary,
    pair: tuple[str, str],
    read: Sequence[Scored],
    segments: Sequence[words.Extent] | None = None,
) -> list[WordScore]:
    """Of a pair's continuation. If the position after it was read too, they are corrected."""
    found = words.split(pair[1], *_extents_after(vocabulary, pair, read[0]), segments)
    return _words(vocabulary, pair[1], found, read, len(read) > 1, follows=bool(pair[0].strip()))


def tokens_after(vocabulary: Vocabulary, pair: tuple[str, str], scored: Scored) -> list[TokenScore]:
    extents = _extents_after(vocabulary, pair, scored)
    return _tokens(vocabulary, scored.scores.entries(), _statistics(scored), *extents)


def _extents_after(
    vocabulary: Vocabulary, pair: tuple[str, str], scored: Scored
) -> tuple[list[int], list[int]]:
    """Where each scored token lies in the continuation. The first may begin in the context."""
    context, text = pair
    pieces = [vocabulary.pieces[token] for token in scored.scores.tokens.tolist()]
    spelled = b"".join(pieces).decode(errors="replace")
    is_exact = spelled.endswith(text)  # a tokenizer may drop characters
    lead = spelled.removesuffix(text) if is_exact else context[len(context.rstrip()) :]
    offsets = locate_all(lead + text, pieces)

    def within(places: list[int]) -> list[int]:
        return [min(max(place - len(lead), 0), len(text)) for place in places]

    return within(offsets), within(ends_of(pieces, offsets))


def _words(
    vocabulary: Vocabulary,
    text: str,
    found: list[words.Word],
    read: Sequence[Scored],
    corrects: bool,
    follows: bool,
) -> list[WordScore]:
    values = words.logprobs(found, [*chain(*(one.scores.logprobs.tolist() for one in read))])
    if corrects:
        masses = [cast(float, row.log_mass) for one in read for row in _statistics(one)]
        pieces = [vocabulary.pieces[token] for one in read for token in one.scores.tokens.tolist()]
        values = list(map(float.__add__, values, words.corrections(found, pieces, masses, follows)))
    return [
        WordScore(text[word.offset : word.end], word.offset, word.end, value, word.number)
        for word, value in zip(found, values, strict=True)
    ]


def _statistics(scored: Scored) -> list[Statistics]:
    return cast(list[Statistics], scored.row_values) or [Statistics()] * len(scored.scores)


def _tokens(
    vocabulary: Vocabulary,
    entries: Sequence[Entry],
    statistics: Sequence[Statistics],
    offsets: Sequence[int],
    ends: Sequence[int],
) -> list[TokenScore]:
    keys, scores = vocabulary.keys, []
    for entry, row, offset, end in zip(entries, statistics, offsets, ends, strict=True):
        token, logprob, rank, top = entry
        others = tuple(Alternative(other, keys[other], value) for other, value in top)
        moments = row.entropy, row.variance
        scores.append(TokenScore(token, keys[token], offset, logprob, rank, others, end, *moments))
    return scores
