"""Turns llama-server's native stream into events whose entries have true offsets.

The stream sends no event for a token that ends inside a character, so that token's id is never
known. It also holds back text that may begin a stop string. An entry waits here until its text is
released, because only then is its offset certain.
"""

from typing import Any

from proxy.generation.gaps import fill_gaps
from proxy.generation.sample import Sample, offsets_in
from proxy.models.binding import Binding
from proxy.upstream.contents import Content, is_real, to_content, to_entry
from scorer.scores import Entry
from scorer.text.offsets import whole_characters


class StreamReader:
    def __init__(self, binding: Binding, prompt: list[int], top: int, enders: list[int]) -> None:
        self._binding = binding
        self._vocabulary = binding.vocabulary
        self._prompt_length = len(prompt)
        self._ids = list(prompt)  # up to the waiting tokens
        self._knows_all_ids = True
        self._top = top
        self._enders = enders
        self._waiting: list[tuple[int, Content | None]] = []
        self._text = ""  # released by llama-server, and not yet by us
        self._length = 0

    async def take(self, event: dict[str, Any]) -> Sample | None:
        if event["stop"]:
            return await self._finish(event)
        for token in event["tokens"]:
            self._waiting.append(
                (token, next(iter(event.get("completion_probabilities", ())), None))
            )
            if token in self._enders:  # spelled out only under --special
                event["content"] = event["content"].removesuffix(self._vocabulary.spelling(token))
        self._text += event["content"]
        expected = self._expected_text()
        # Less text than the tokens spell means a stop string, and the last event is next.
        if expected.startswith(self._text) and (expected != self._text or not expected):
            return None
        return await self._release()

    def _pieces(self) -> list[bytes]:
        return [self._vocabulary.generated_piece(token) for token, _ in self._waiting]

    def _expected_text(self) -> str:
        return whole_characters(b"".join(self._pieces()))

    async def _finish(self, event: dict[str, Any]) -> Sample:
        expected = self._expected_text()
        if event["stop_type"] == "limit" and "\ufffd" not in expected:
            self._text = expected  # llama-server never releases what it held back at the limit
        sample = await self._release()
        # Some builds count the whole last draft, even past the token that ended the text.
        exact = self._knows_all_ids and event["stop_type"] != "limit"
        seen = len(self._ids) - self._prompt_length
        return sample.finish(event, seen if exact else event["tokens_predicted"])

    async def _release(self) -> Sample:
        vocabulary, text, waiting = self._vocabulary, self._text, self._waiting
        tokens, pieces = [token for token, _ in waiting], self._pieces()
        spelled = b"".join(vocabulary.pieces[token] for token in tokens).decode(errors="replace")
        completes_hidden = any(piece and 0x80 <= piece[0] < 0xC0 for piece in pieces)
        accounted_for = self._expected_text().startswith(text) or spelled.startswith(text)
        if accounted_for and not completes_hidden:
            offsets = offsets_in(vocabulary, text, tokens)
        elif accounted_for and "\ufffd" in text:  # stray bytes that belong to no character
            offsets, self._knows_all_ids = offsets_in(vocabulary, text, tokens), False
        else:
            offsets, self._knows_all_ids = _offsets_among_hidden(text, pieces), False

        entries = [
            to_entry(content) if content and is_real(content) else Entry(token)
            for token, content in waiting
        ]
        if self._top and self._knows_all_ids:
            entries = await fill_gaps(self._binding, entries, self._top, self._context)
        contents = [
            content if content and is_real(content) else to_content(vocabulary, entry)
            for (_, content), entry in zip(waiting, entries, strict=True)
        ]
        sample = Sample(text, entries, [self._length + offset for offset in offsets], contents)
        self._ids += tokens
        self._length += len(text)
        self._waiting, self._text = [], ""
        return sample

    async def _context(self) -> list[int]:
        return self._ids


def _offsets_among_hidden(text: str, pieces: list[bytes]) -> list[int]:
    data, cursor, offsets = text.encode(), 0, []
    for index, piece in enumerate(pieces):
        if index == len(pieces) - 1 and data.endswith(piece):
            start = max(len(data) - len(piece), cursor)
        elif (start := data.find(piece, cursor)) < 0:
            start, piece = cursor, b""
        offsets.append(len(whole_characters(data[:start])))
        cursor = start + len(piece)
    return offsets
