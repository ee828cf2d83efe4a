"""What the Transformers process is told, besides the messages of the local engine."""

from dataclasses import dataclass
from typing import NamedTuple

from scorer.options import ScorerOptions, ScorerSettings, Size


class OriginalSettings(ScorerSettings):
    max_memory: Size | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class OriginalOptions(ScorerOptions):
    """`files` are the weights, followed by config.json."""

    folder: str = ""
    scratch: str = ""  # a folder for weights that must be rewritten before they can stay on disk
    max_memory: int | None = None
    trust_remote_code: bool = False

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files[:-1])


class Load(NamedTuple):
    """Asks for the `ScorerInfo`. The weights are not read before the first command for them."""
