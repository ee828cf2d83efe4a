"""A generated text, or one event's worth of it."""

import codecs
from dataclasses import dataclass, field
from typing import Any

from proxy.upstream.contents import Content, to_content
from scorer.scores import Entry
from scorer.text.offsets import locate, whole_characters
from scorer.text.vocabulary import Vocabulary


@dataclass
class Sample:
    text: str = ""
    contents: list[Content] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # in the whole generated text
    finish_reason: str | None = None
    tokens_generated: int = 0  # this and the rest come with the finish reason
    tokens_cached: int = 0
    timings: dict[str, Any] | None = None

    @property
    def tokens(self) -> list[int | None]:
        return [content["id"] for content in self.contents]

    @property
    def mean_logprob(self) -> float:
        scores = [c["logprob"] for c in self.contents if c["logprob"] is not None]
        return sum(scores) / len(scores) if scores else float("-inf")

    def finish(self, reply: dict[str, Any], tokens: int) -> "Sample":
        """Takes the closing fields from llama-server's native reply."""
        self.finish_reason = "stop" if reply["stop_type"] in ("eos", "word") else "length"
        self.tokens_generated = tokens
        self.timings = reply.get("timings")
        self.tokens_cached = (self.timings or {}).get("cache_n", 0)
        return self


def from_scorer(vocabulary: Vocabulary, entry: Entry) -> Sample:
    text = whole_characters(vocabulary.generated_piece(entry.token))
    reason = "stop" if entry.token in vocabulary.end_tokens else "length"
    return Sample(text, [to_content(vocabulary, entry)], [0], reason, tokens_generated=1)


def offsets_in(vocabulary: Vocabulary, text: str, contents: list[Content]) -> list[int]:
    # llama-server's own `bytes` are what it released at that step, which is not always the piece.
    pieces = (
        bytes(c["bytes"]) if c["id"] is None else vocabulary.pieces[c["id"]] for c in contents
    )
    return locate(text, pieces, (content["id"] in vocabulary.control for content in contents))


def without_cut_character(vocabulary: Vocabulary, text: str, tokens: list[int]) -> str:
    """A limit can fall inside a character. llama-server shows U+FFFD for it, unless it streams."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(vocabulary.generated_piece, tokens[-4:])))
    return text.removesuffix("\ufffd") if decoder.getstate()[0] else text
