"""The two dialects: OpenAI's four arrays, and vLLM's `prompt_logprobs`."""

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

Key = Callable[[int], str]
Columns = dict[str, list[Any]]
_VALUES_PER_SLICE = 1024  # about a millisecond of work


def keys(vocabulary: Vocabulary, by_id: bool) -> Key:
    """What a reply calls each token."""
    return "token_id:{}".format if by_id else vocabulary.keys.__getitem__


def _slices(scores: Scores) -> Iterator[slice]:
    step = max(_VALUES_PER_SLICE // (scores.top_tokens.shape[1] + 1), 1)
    return (slice(start, start + step) for start in range(0, len(scores), step))


def scored_arrays(scores: Scores, offsets: list[int], key: Key, top: int) -> Iterator[Columns]:
    """As `arrays`, a few tokens at a time. Whole columns are several times faster than entries."""
    for part in _slices(scores):
        tokens = list(map(key, scores.tokens[part].tolist()))
        values = scores.logprobs[part].tolist()
        rows = [{token: value} for token, value in zip(tokens, values, strict=True)]
        ids, others = scores.top_tokens[part, :top], scores.top_logprobs[part, :top]
        owners = rows * ids.shape[1]
        names = map(key, ids.T.ravel().tolist())
        for row, name, value in zip(owners, names, others.T.ravel().tolist(), strict=True):
            row.setdefault(name, value)
        yield _columns(tokens, values, rows, offsets[part])


def _columns(*columns: list[Any]) -> Columns:
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return dict(zip(names, columns, strict=True))


def arrays(entries: list[Entry], offsets: list[int], key: Key, top: int) -> Columns:
    tops: list[dict[str, float] | None] = []
    for token, logprob, _, alternatives in entries:
        if logprob is None:
            tops.append(None)
            continue
        row = {key(token): logprob}
        for other, value in alternatives[:top]:
            row.setdefault(key(other), value)
        tops.append(row)
    tokens, values = [key(entry.token) for entry in entries], [entry.logprob for entry in entries]
    return _columns(tokens, values, tops, offsets)


async def joined(parts: Iterable[Columns]) -> dict[str, orjson.Fragment]:
    """Encodes and joins columns part by part, so that a long reply stalls no other client."""
    encoded: dict[str, list[bytes]] = {}
    async for part in paced(parts):
        for name, values in part.items():
            encoded.setdefault(name, []).append(orjson.dumps(values)[1:-1])
    return {
        name: orjson.Fragment(b"[%b]" % b",".join(filter(None, pieces)))
        for name, pieces in encoded.items()
    }


class ScoredPrompt:
    """A prompt as the client sent it, with its scores if they were asked for."""

    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, scores: Scores | None) -> None:
        self.prompt = prompt
        self._vocabulary = vocabulary
        self._scores = scores

    @cached_property
    def _pieces(self) -> list[bytes]:
        return self._vocabulary.prompt_pieces(self.prompt.sent)

    @cached_property
    def text(self) -> str:
        return self.prompt.spelling(self._vocabulary)

    @cached_property
    def offsets(self) -> list[int]:
        return self.prompt.offsets(self._vocabulary)

    def _entries(self) -> Iterator[tuple[int, list[Entry]]]:
        assert self._scores is not None
        unscored = 1 - self.prompt.added  # nothing comes before the first token
        if unscored:
            yield 0, [Entry(self.prompt.ids[0])]
        for part in _slices(self._scores):
            yield part.start + unscored, self._scores.entries(part.start, part.stop)

    def arrays(self, key: Key, top: int) -> Iterator[Columns]:
        assert self._scores is not None
        if not self.prompt.added:
            yield arrays([Entry(self.prompt.ids[0])], self.offsets[:1], key, top)
        yield from scored_arrays(self._scores, self.offsets[1 - self.prompt.added :], key, top)

    async def prompt_logprobs(self, top: int) -> orjson.Fragment:
        return (await joined(self._prompt_logprobs(top)))["rows"]

    def _prompt_logprobs(self, top: int) -> Iterator[Columns]:
        decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), self._vocabulary.pieces
        for start, entries in self._entries():
            rows: list[Any] = []
            for index, (token, logprob, rank, alternatives) in enumerate(entries, start):
                unfinished = decoder.getstate()[0]
                text = decoder.decode(self._pieces[index])
                row = {str(token): {"logprob": logprob, "rank": rank, "decoded_token": text}}
                for place, (other, value) in enumerate(alternatives[:top], 1):
                    text = whole_characters(unfinished + pieces[other])
                    row.setdefault(
                        str(other), {"logprob": value, "rank": place, "decoded_token": text}
                    )
                rows.append(None if logprob is None else row)
            yield {"rows": rows}
