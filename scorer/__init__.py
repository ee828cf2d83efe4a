"""Scores text with a GGUF. docs/python.md is the manual; what is not named here is internal."""

import importlib
import logging
from typing import TYPE_CHECKING

from scorer.errors import InputError, LoadError, ScorerError, TooLong, Unsupported

if TYPE_CHECKING:
    from scorer.library.results import (
        Alternative,
        LabelScores,
        Perplexity,
        Score,
        TokenScore,
        WordScore,
    )
    from scorer.library.scorer import Scorer
else:

    def __getattr__(name):
        """Each child process imports this package, and starts sooner without the library."""
        if name not in __all__:
            raise AttributeError(f"module 'scorer' has no attribute {name!r}")
        module = "scorer" if name == "Scorer" else "results"
        return getattr(importlib.import_module(f"scorer.library.{module}"), name)


__all__ = [
    "Alternative",
    "InputError",
    "LabelScores",
    "LoadError",
    "Perplexity",
    "Score",
    "Scorer",
    "ScorerError",
    "TokenScore",
    "TooLong",
    "Unsupported",
    "WordScore",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
