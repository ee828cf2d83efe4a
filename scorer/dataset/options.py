"""What to score in each row, and which columns to add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scorer.reader.shapes import Meaning


@dataclass(frozen=True)
class Options(Meaning):
    """Each is a flag of `scoreproxy-score`, and an argument of the Ray mapper."""

    prefix: str = ""  # of every column that is added
    tokens: bool = False
    words: bool = False
    bow_correction: bool = False  # implies `words`, unless there is a row for each word
    per: str | None = None  # "word" or "token", to write a row for each
    window: int | None = None
    stride: int | None = None
    truncate: bool | int = False
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    trl: bool = False  # the reference log-probabilities of TRL's DPO trainer
    allow_quantised: bool = False  # for `trl`
    labels: Sequence[str] | None = None  # to classify each row, after `prompt`
    prompt: str | None = None  # Jinja over the row's columns
    user_turn: bool = False  # `prompt` is a user's message

    @property
    def has_words(self) -> bool:
        return self.words or self.bow_correction or self.per == "word"

    @property
    def has_tokens(self) -> bool:
        return self.tokens or self.per == "token"
