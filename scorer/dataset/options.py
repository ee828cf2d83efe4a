"""What to score in each row, and which columns to add."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    """Each is a flag of `scoreproxy-score`, and an argument of the Ray mapper."""

    fields: Mapping[str, str] = field(default_factory=dict)  # such as {"text": "body"}
    prefix: str = ""  # of every column that is added
    tokens: bool = False
    words: bool = False
    bow_correction: bool = False  # implies `words`
    window: int | None = None
    stride: int | None = None
    truncate: bool | int = False
    no_template: bool = False  # a prompt and its answers are plain text
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_words(self) -> bool:
        return self.words or self.bow_correction
