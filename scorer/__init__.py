"""Scores text with a GGUF. docs/python.md is the manual; what is not named here is internal."""

import logging

from scorer.errors import InputError, LoadError, ScorerError, TooLong, Unsupported
from scorer.library.results import (
    Alternative,
    LabelScores,
    Perplexity,
    Score,
    TokenScore,
    WordScore,
)
from scorer.library.scorer import Scorer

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
