"""A generated text with its entries, or the part of one that goes into one event of a stream."""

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
    offsets: list[int] = field(default_factory=list)  # of each entry, in the whole generated text
    start: int = 0  # of this part, in the whole generated text
    finish_reason: str | None = None
    tokens_generated: int = 0  # this and the timings come only with the finish reason
    timings: dict[str, Any] | None = None

    @property
    def tokens(self) -> list[int | None]:
        return [content["id"] for content in self.contents]

    @property
    def mean_logprob(self) -> float:
        scores = [c["logprob"] for c in self.contents if c["logprob"] is not None]
        return sum(scores) / len(scores) if scores else float("-inf")

    def set_entries(self, vocabulary: Vocabulary, contents: list[Content]) -> None:
        # llama-server's `bytes` are what it released at that step, and may hold earlier text too.
        pieces = (
            bytes(c["bytes"]) if c["id"] is None else vocabulary.pieces[c["id"]] for c in contents
        )
        offsets = locate(self.text, pieces, (c["id"] in vocabulary.control for c in contents))
        self.contents, self.offsets = contents, [self.start + offset for offset in offsets]

    def finish(self, reply: dict[str, Any], tokens: int) -> None:
        """Takes the closing fields from a reply of llama-server's /completion."""
        self.finish_reason = "stop" if reply["stop_type"] in ("eos", "word") else "length"
        self.tokens_generated, self.timings = tokens, reply.get("timings")


def from_scorer(vocabulary: Vocabulary, entry: Entry) -> Sample:
    text = whole_characters(vocabulary.generated_piece(entry.token))
    reason = "stop" if entry.token in vocabulary.end_tokens else "length"
    contents = [to_content(vocabulary, entry)]
    return Sample(text, contents, [0], finish_reason=reason, tokens_generated=1)


def without_cut_character(vocabulary: Vocabulary, text: str, tokens: list[int]) -> str:
    """Drops the U+FFFD that llama-server shows if `max_tokens` ends a reply inside a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(vocabulary.generated_piece, tokens[-4:])))
    return text.removesuffix("\ufffd") if decoder.getstate()[0] else text
