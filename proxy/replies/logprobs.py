"""Writes scores as OpenAI's four arrays, or as vLLM's `prompt_logprobs`.

A long reply is written in slices of about a millisecond's work, so that it stalls no other client.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import orjson

from proxy.http.pacing import paced
from scorer.scores import Entry, Scores
from scorer.text.offsets import whole_characters
from scorer.text.prompts import Prompt
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored

Key = Callable[[int], str]
Columns = dict[str, list[Any]]
_VALUES_PER_SLICE = 1024


def keys(vocabulary: Vocabulary, by_id: bool) -> Key:
    """The function that gives a token's name in a reply."""
    return "token_id:{}".format if by_id else vocabulary.keys.__getitem__


def _slices(scores: Scores) -> Iterator[slice]:
    step = max(_VALUES_PER_SLICE // (scores.top_tokens.shape[1] + 1), 1)
    return (slice(start, start + step) for start in range(0, len(scores), step))


def arrays(entries: list[Entry], offsets: list[int], key: Key, top: int) -> Columns:
    """The four arrays. In `top_logprobs` the actual token comes first, as clients expect."""
    tokens = ["" if entry.token is None else key(entry.token) for entry in entries]
    rows = [
        None if value is None else {name: value} | {key(t): v for t, v in best[:top] if t != token}
        for name, (token, value, _, best) in zip(tokens, entries, strict=True)
    ]
    return _columns(tokens, [entry.logprob for entry in entries], rows, offsets)


def scored_arrays(scores: Scores, offsets: list[int], key: Key, top: int) -> Iterator[Columns]:
    """As `arrays`, in slices. It works on whole columns, which is several times faster."""
    for part in _slices(scores):
        tokens = list(map(key, scores.tokens[part].tolist()))
        values = scores.logprobs[part].tolist()
        rows = [{token: value} for token, value in zip(tokens, values, strict=True)]
        ids, others = scores.top_tokens[part, :top], scores.top_logprobs[part, :top]
        names, owners = map(key, ids.T.ravel().tolist()), rows * ids.shape[1]
        for row, name, value in zip(owners, names, others.T.ravel().tolist(), strict=True):
            row.setdefault(name, value)
        yield _columns(tokens, values, rows, offsets[part])


def _columns(*columns: list[Any]) -> Columns:
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return dict(zip(names, columns, strict=True))


async def joined(parts: Iterable[Columns]) -> dict[str, orjson.Fragment]:
    """Encodes each slice as JSON, and joins the slices of each array."""
    encoded: dict[str, list[bytes]] = {}
    async for part in paced(parts):
        for name, values in part.items():
            encoded.setdefault(name, []).append(orjson.dumps(values)[1:-1])
    return {
        name: orjson.Fragment(b"[%b]" % b",".join(filter(None, pieces)))
        for name, pieces in encoded.items()
    }


class ScoredPrompt:
    """A prompt with its scores, if they were asked for. Its first token has one only after BOS."""

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, result: Scored | None) -> None:
        self._vocabulary, self.prompt, self.result = vocabulary, prompt, result
        self._scores = result.scores if result else None

    @cached_property
    def text(self) -> str:
        return self.prompt.spelling(self._vocabulary)

    @cached_property
    def offsets(self) -> list[int]:
        return self.prompt.offsets(self._vocabulary)

    def arrays(self, key: Key, top: int) -> Iterator[Columns]:
        assert self._scores is not None
        if not self.prompt.added:
            yield arrays([Entry(self.prompt.ids[0])], self.offsets[:1], key, top)
        yield from scored_arrays(self._scores, self.offsets[1 - self.prompt.added :], key, top)

    async def prompt_logprobs(self, top: int) -> orjson.Fragment:
        return (await joined({"rows": rows} for rows in self.rows(top)))["rows"]

    def rows(self, top: int) -> Iterator[list[Any]]:
        assert self._scores is not None
        decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), self._vocabulary.pieces
        sent = iter(self._vocabulary.prompt_pieces(self.prompt.sent))

        def row(entry: Entry) -> dict[str, Any]:
            unfinished, text = decoder.getstate()[0], decoder.decode(next(sent))
            own = {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": text}
            row = {str(entry.token): own}
            for rank, (other, value) in enumerate(entry.top[:top], 1):
                text = whole_characters(unfinished + pieces[other])
                row.setdefault(str(other), {"logprob": value, "rank": rank, "decoded_token": text})
            return row

        if not self.prompt.added:
            decoder.decode(next(sent))
            yield [None]
        for part in _slices(self._scores):
            yield [row(entry) for entry in self._scores.entries(part.start, part.stop)]
