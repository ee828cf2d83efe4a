"""Checks whether a candidate would make the same tokens of the inputs as the reference did.

Every candidate is scored on the reference's tokens. So a broken pre-tokenizer, a wrong BOS flag or
another chat template changes none of the figures, although it harms the model in use.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from scorer.compare.inputs.corpus import Corpus, SourceChat, Sources
from scorer.compare.results import Difference, TokenizerCheck
from scorer.errors import Crashed, InputError
from scorer.library.scorer import Scorer
from scorer.scores import Ids
from scorer.text import templates
from scorer.text.pairs import common_length
from scorer.text.vocabulary import Tokenizer, Vocabulary

_ASKED = [{"role": "user", "content": "Is ice cold?"}, {"role": "assistant", "content": "Yes."}]
_SAMPLE_CHATS = [
    SourceChat(place=None, messages=messages, variables={})
    for messages in (_ASKED * 2, [{"role": "system", "content": "Be brief."}, *_ASKED])
]
_NO_PRE_TOKENIZER = "names no tokenizer.ggml.pre, so llama-server guesses how to split its prompts"
_TOKENS_AT_ONCE, _CHATS_AT_ONCE = 2**15, 64
_TOKENS_SHOWN, _CHARACTERS_SHOWN = 8, 40
_WORD = re.compile(rb" [A-Za-z]")


class _Text(NamedTuple):
    place: str | None
    text: str
    tokens: Ids


def check(scorer: Scorer, corpus: Corpus) -> TokenizerCheck:
    """Looks in the inputs and in built-in samples. Only the latter may be quoted in public."""
    vocabulary, sources = scorer.vocabulary, corpus.sources
    found: dict[str, tuple[str | None, str | None]] = {}
    if sources is None:
        if texts := list(_recovered(corpus, vocabulary)):
            found["tokens"] = _other_tokens(scorer, corpus, texts), None
        if starts := {int(w.tokens[0]) for w in corpus.windows if w.scored[1:].all()}:
            bos = min(starts) if len(starts) == 1 and corpus.spare[min(starts)] else None
            flags = _other_bos(corpus, vocabulary, bos) if corpus.add_bos is None else None
            found["flags"] = None, flags
    else:
        pairs = zip(sources.texts, corpus.source_tokens, strict=True)
        texts = [_Text(source.place, source.text, tokens) for source, tokens in pairs]
        own, sample = ([t for t in texts if bool(t.place) is has] for has in (True, False))
        found["tokens"] = _other_tokens(scorer, corpus, own), _other_tokens(scorer, corpus, sample)
        found["flags"] = None, _other_flags(corpus, vocabulary, sources)
        if corpus.windows and sources.template and templates.is_jinja(sources.template):
            private = _other_rendering(scorer, sources, sources.chats) if sources.chats else None
            is_same = sources.chats and not private
            public = None if is_same else _other_rendering(scorer, sources, _SAMPLE_CHATS)
            found["template"] = private, public
    if vocabulary.repairs or vocabulary.lacks_pre_tokenizer:
        found["pre-tokenizer"] = None, _NO_PRE_TOKENIZER
    differences = [
        Difference(kind, message, public or message.partition(":")[0])
        for kind, (private, public) in found.items()
        if (message := private or public)
    ]
    return TokenizerCheck(list(found), differences)


def _recovered(corpus: Corpus, vocabulary: Vocabulary) -> Iterator[_Text]:
    """Version 1 of a saved reference holds only tokens. A window may be cut inside a word, where
    even the reference would tokenize anew, so its text is taken from word to word."""
    for window in corpus.windows:
        pieces = [corpus.pieces[token] for token in window.tokens.tolist()]
        starts = [
            n for n in range(1, len(pieces)) if _WORD.match(pieces[n]) and pieces[n - 1].strip()
        ]
        if len(starts) > 1:
            tokens = window.tokens[starts[0] : starts[-1]]
            yield _Text(corpus.files[window.file], vocabulary.prompt_text(tokens.tolist()), tokens)


def _other_tokens(scorer: Scorer, corpus: Corpus, texts: Sequence[_Text]) -> str | None:
    lengths = np.array([len(text.tokens) + 1 for text in texts], int)
    _, starts = np.unique(lengths.cumsum() // _TOKENS_AT_ONCE, return_index=True)
    count, example = 0, None
    for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False):
        some = texts[start:stop]
        try:
            encoded = scorer.apply(encode_all, [text.text for text in some])
        except (Crashed, InputError) as error:
            return f"cannot tokenize the inputs: {error}"
        for ours, theirs in zip(some, encoded, strict=True):
            count += len(theirs)
            if not (example or np.array_equal(ours.tokens, theirs)):
                example = _example(corpus, scorer.vocabulary, ours, theirs)
    total = sum(len(text.tokens) for text in texts)
    return example and f"tokenizes otherwise, with {count:,} tokens for {total:,}: {example}"


def encode_all(tokenizer: Tokenizer, texts: list[str]) -> list[Ids]:
    return [np.array(tokenizer.encode(text), np.int32) for text in texts]


def _example(corpus: Corpus, vocabulary: Vocabulary, text: _Text, other: Ids) -> str:
    """The tokens of both from the first that differs, to where both end on the same byte."""
    first = common_length(text.tokens.tolist(), other.tolist())
    shown = slice(first, first + _TOKENS_SHOWN)
    ours = [corpus.pieces[token] for token in text.tokens[shown]]
    theirs = [vocabulary.pieces[token] for token in other[shown]]
    ends = [np.cumsum([len(piece) for piece in pieces]).tolist() for pieces in (ours, theirs)]
    if meeting := min({*ends[0]} & {*ends[1]}, default=None):
        ours, theirs = ours[: ends[0].index(meeting) + 1], theirs[: ends[1].index(meeting) + 1]
    made, expected = _spelt(theirs), _spelt(ours)
    if made == expected:
        made, expected = f"{made} (id {other[first]})", f"id {text.tokens[first]}"
    return (
        f"in {text.place or 'a built-in sample'} it has {made} where the reference has {expected}"
    )


def _spelt(pieces: Sequence[bytes]) -> str:
    return " ".join(repr(piece.decode(errors="backslashreplace")) for piece in pieces) or "nothing"


def _other_flags(corpus: Corpus, vocabulary: Vocabulary, sources: Sources) -> str | None:
    found = [None if sources.bos_is_set else _other_bos(corpus, vocabulary, sources.bos)]
    if vocabulary.asks_for_eos != sources.asks_for_eos:
        theirs, ours = ("EOS", "nothing") if vocabulary.asks_for_eos else ("nothing", "EOS")
        found.append(f"puts {theirs} after a prompt, where the reference puts {ours}")
    return ", and ".join(filter(None, found))


def _other_bos(corpus: Corpus, vocabulary: Vocabulary, expected: int | None) -> str | None:
    own = vocabulary.bos if vocabulary.asks_for_bos else None
    if own == expected:
        return None
    theirs = _spelt([] if own is None else [vocabulary.pieces[own]])
    ours = _spelt([] if expected is None else [corpus.pieces[expected]])
    return f"puts {theirs} before a prompt, where the reference puts {ours}"


def _other_rendering(scorer: Scorer, sources: Sources, chats: list[SourceChat]) -> str | None:
    vocabulary = scorer.vocabulary
    own = vocabulary.chat_template, templates.special_tokens_of(vocabulary)
    if own == (sources.template, sources.special_tokens):
        return None
    if not vocabulary.chat_template:
        return "has no chat template, and the reference has one"
    rules = sources.model_copy(update={"texts": [], "chats": []})
    examples = [
        example
        for start in range(0, len(chats), _CHATS_AT_ONCE)
        for example in scorer.apply(render_both, rules, chats[start : start + _CHATS_AT_ONCE])
    ]
    if not examples:
        return None
    some = f"{len(examples):,} of {len(chats):,} chats" if chats[0].place else "chats"
    return f"renders {some} otherwise: {examples[0]}"


def render_both(tokenizer: Tokenizer, sources: Sources, chats: list[SourceChat]) -> list[str]:
    """An example for each chat that differs. Both are rendered now, as templates print the date."""
    vocabulary, examples = tokenizer.vocabulary, []
    # One template may write the BOS that another leaves to the tokenizer.
    our_bos = sources.special_tokens.get("bos_token") if sources.bos is not None else None
    their_bos = vocabulary.spelling(vocabulary.bos) if vocabulary.asks_for_bos else None
    for source in chats:
        answers = (n for n, m in enumerate(source.messages) if m.get("role") == "assistant")
        place, last = source.place or "a built-in sample", max(answers, default=0)
        for stop, prompts in ((last, True), (last + 1, False)):
            chat = templates.Chat(source.messages[:stop], prompts, False, source.variables)
            ours = None
            with suppress(InputError):
                ours = templates.render(sources.template, sources.special_tokens, chat)
            if ours is None:
                continue
            try:
                theirs = templates.render_one(tokenizer, vocabulary.chat_template, chat)
            except InputError as error:
                examples.append(f"in {place} {error}")
                break
            ours, theirs = ours.removeprefix(our_bos or ""), theirs.removeprefix(their_bos or "")
            if ours != theirs:
                start = max(common_length(ours, theirs) - _CHARACTERS_SHOWN // 4, 0)
                ours, theirs = (text[start : start + _CHARACTERS_SHOWN] for text in (ours, theirs))
                examples.append(f"in {place} it has {theirs!r} where the reference has {ours!r}")
                break
    return examples
