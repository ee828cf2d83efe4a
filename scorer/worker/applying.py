"""Runs an `Apply` on libllama's tokenizer, in the tokenizing process or in a pool's worker."""

import functools

from scorer.errors import ScorerError, importing_libllama
from scorer.options import ScorerOptions
from scorer.text.resuming import ResumingTokenizer
from scorer.text.vocabulary import Tokenizer
from scorer.worker.messages import Apply, OverBudget


class _Metered:
    """A small request can need much tokenizing, since each continuation repeats the context."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = tokenizer.vocabulary
        self.budget = 0.0
        self._tokenizer = tokenizer

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        self.budget -= len(text)
        if self.budget < 0:
            raise OverBudget
        return self._tokenizer.encode(text, parse_special)


@functools.lru_cache(maxsize=1)
def load(options: ScorerOptions) -> tuple[_Metered, Tokenizer]:
    with importing_libllama():  # not at the top, since the parent imports this module too
        from scorer.llama.tokenizer import LlamaTokenizer

    meter = _Metered(LlamaTokenizer(options))
    return meter, ResumingTokenizer(meter)


def run(options: ScorerOptions, command: Apply) -> object:
    meter, tokenizer = load(options)
    meter.budget = command.budget
    try:
        return command.rule(tokenizer, *command.args, **command.kwargs)
    except (ScorerError, OverBudget):
        raise
    except Exception as error:  # its message could quote the prompt
        raise ScorerError(f"tokenizing failed: {type(error).__name__}") from None
