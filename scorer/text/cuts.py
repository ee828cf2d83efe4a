"""Shortens a text before it is tokenized, without changing the tokens that truncation keeps.

The tokens near a cut depend on where the cut falls. So we try every position within the length of
the longest token; one of them must be a real token boundary. If all tries give the same tokens a
little further on, the whole text would give those too. They never agree inside a long number that
the model splits into groups of three digits, so such a text is not cut.
"""

from scorer.text.vocabulary import Tokenizer

_SETTLING = 512  # characters within which the tries must come to agree
_AGREEING = 8  # tokens


def tail(tokenizer: Tokenizer, text: str, keep: int, parse_special: bool = True) -> str:
    """The end of the text, long enough that its last `keep` tokens equal the whole text's."""
    return _cut(tokenizer, text, keep, parse_special, -1)


def head(tokenizer: Tokenizer, text: str, keep: int, parse_special: bool = True) -> str:
    """As `tail`, for the first tokens."""
    return _cut(tokenizer, text, keep, parse_special, 1)


def cost(tokenizer: Tokenizer) -> int:
    """The characters that are tokenized to try one cut."""
    reach = tokenizer.vocabulary.longest_piece
    return reach * (reach + _SETTLING)


def _cut(tokenizer: Tokenizer, text: str, keep: int, parse_special: bool, step: int) -> str:
    def encode(part: str) -> list[int]:
        """For a tail, the part and its ids are both reversed, so one loop serves both ends."""
        return tokenizer.encode(part[::step], parse_special)[::step]

    reach, size = tokenizer.vocabulary.longest_piece, 6 * (keep + _AGREEING)
    while (end := size + _SETTLING + reach) < len(text):
        part = text[:end] if step > 0 else text[: -end - 1 : -1]
        first = encode(part[size:])[: _AGREEING + 1]
        tries = (encode(part[size:-n])[: _AGREEING + 1] for n in range(1, reach + 1))
        is_settled = len(first) > _AGREEING and all(ids == first for ids in tries)
        # How a run of whitespace is split can depend on its far end.
        is_settled = is_settled and not part[size:-reach].isspace()
        if is_settled and len(encode(part[:size])) >= keep + _AGREEING:
            return part[::step]
        size *= 2
    return text
