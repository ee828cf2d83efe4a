"""llama-server's probability entries, and the ones that it leaves out."""

from collections.abc import Sequence
from typing import Any

from scorer.scores import LOWEST_LOGPROB, Entry
from scorer.text.offsets import whole_characters
from scorer.text.vocabulary import Vocabulary

# One token in the shape of a chat reply's `logprobs.content`.
Content = dict[str, Any]


def is_real(content: Content | None) -> bool:
    """Some builds give a drafted token a probability of one, and no alternatives."""
    if not content or not content.get("top_logprobs") or content.get("logprob") is None:
        return False
    return bool(content["logprob"] > LOWEST_LOGPROB)  # else llama-server's float underflowed


def to_entry(content: Content) -> Entry:
    top = [(t["id"], max(t["logprob"], LOWEST_LOGPROB)) for t in content["top_logprobs"]]
    return Entry(content["id"], content["logprob"], None, top)


def to_content(vocabulary: Vocabulary, entry: Entry) -> Content:
    def describe(token: int, logprob: float | None) -> Content:
        piece = vocabulary.generated_piece(token)
        return {
            "id": token,
            "token": whole_characters(piece),
            "bytes": [*piece],
            "logprob": logprob,
        }

    top = [describe(*alternative) for alternative in entry.top]
    return describe(entry.token, entry.logprob) | {"top_logprobs": top}


def is_whole(tokens: Sequence[int], contents: Sequence[Content]) -> bool:
    return [content["id"] for content in contents] == tokens and all(map(is_real, contents))


def _ends_inside_character(data: bytes) -> bool:
    """By llama-server's rule, which looks only for a lead byte with too few bytes after it."""
    lead_bytes = zip(reversed(data[-3:]), (0xC0, 0xE0, 0xF0), strict=False)
    return any(lowest <= byte < 0xF8 for byte, lowest in lead_bytes)


def align(
    vocabulary: Vocabulary, tokens: Sequence[int], contents: Sequence[Content]
) -> list[Entry]:
    """An entry for each token; one without a score where llama-server gave no real one."""
    given, tail, entries = iter(contents), b"", []
    for token in tokens:
        tail = tail[-3:] + vocabulary.generated_piece(token)
        content = None if _ends_inside_character(tail) else next(given, None)
        if content and content["id"] != token:  # out of step, so no entry can be trusted
            return [Entry(token) for token in tokens]
        entries.append(to_entry(content) if content and is_real(content) else Entry(token))
    return entries
