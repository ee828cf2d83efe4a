"""A token's entry in llama-server's shape, which is that of a chat's `logprobs.content`."""

from typing import Any

from scorer.scores import LOWEST_LOGPROB, Entry
from scorer.text.offsets import whole_characters
from scorer.text.vocabulary import Vocabulary

Content = dict[str, Any]


def is_real(content: Content | None) -> bool:
    """False for a placeholder, such as some builds give a token under speculative decoding."""
    if not content or not content.get("top_logprobs") or content.get("logprob") is None:
        return False
    return bool(content["logprob"] > LOWEST_LOGPROB)  # a lower one has underflowed


def to_entry(content: Content) -> Entry:
    top = [(t["id"], max(t["logprob"], LOWEST_LOGPROB)) for t in content["top_logprobs"]]
    return Entry(content["id"], content["logprob"], None, top)


def describe(token: int | None, piece: bytes, logprob: float | None) -> Content:
    return {"id": token, "token": whole_characters(piece), "bytes": [*piece], "logprob": logprob}


def unscored(token: int | None, piece: bytes) -> Content:
    """An entry with a null score. Its id is null too if the token is unknown."""
    return describe(token, piece, None) | {"top_logprobs": []}


def to_content(vocabulary: Vocabulary, entry: Entry) -> Content:
    piece = vocabulary.generated_piece
    top = [describe(token, piece(token), logprob) for token, logprob in entry.top]
    return describe(entry.token, piece(entry.token), entry.logprob) | {"top_logprobs": top}
