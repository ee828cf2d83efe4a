"""Checks that a candidate can read the reference's tokens, before any model is scored."""

from collections.abc import Collection
from itertools import zip_longest

import numpy as np

from scorer.compare.inputs.corpus import Corpus
from scorer.errors import InputError, ModelMismatch
from scorer.library.scorer import Scorer
from scorer.text.windows import longest_window


def check(name: str, scorer: Scorer, corpus: Corpus) -> list[str]:
    """Raises if it cannot. Returns notes on differences that do not stop the comparison."""
    _check_lengths(name, scorer, corpus)
    if difference := other_vocabulary(scorer, corpus):
        raise ModelMismatch(f"{name} has another vocabulary: {difference}")
    count = len(_differing(scorer, corpus)) if corpus.windows else 0
    note = f"{name} differs from the reference in {count} special or padding tokens."
    return [f"{note} The inputs hold none of them."] if count else []


def other_vocabulary(scorer: Scorer, corpus: Corpus) -> str | None:
    """The first difference that matters."""
    # An ordinary token matters even if no input holds it, since the reference can predict it.
    matters = ~np.array(corpus.spare, bool)
    for window in corpus.windows:
        matters[window.tokens] = True
    for token, theirs in _differing(scorer, corpus).items():
        if token < len(matters) and matters[token]:
            found = "absent" if theirs is None else repr(theirs.decode(errors="backslashreplace"))
            return f"token {token} is {corpus.text([token])!r} in the reference, and {found} here"
    return None


def _differing(scorer: Scorer, corpus: Corpus) -> dict[int, bytes | None]:
    pairs = enumerate(zip_longest(corpus.pieces, scorer.vocabulary.pieces))
    return {token: theirs for token, (ours, theirs) in pairs if ours != theirs}


def rope_side(name: str, scorer: Scorer, lengths: Collection[int]) -> str | None:
    """The LongRoPE factors that Transformers picks for windows of these lengths."""
    rope = scorer.vocabulary.longrope
    if not rope or scorer.options.settings.longrope:
        return None
    sides = {"long" if length - 1 > rope.switch else "short" for length in lengths}
    if len(sides) > 1:
        raise InputError(
            f"the original has other RoPE factors for windows of over {rope.switch} tokens, and "
            f"{name} has one set for all; give --context {rope.switch}, or set longrope=long on it"
        )
    return sides.pop()


def _check_lengths(name: str, scorer: Scorer, corpus: Corpus) -> None:
    limit = f"{name} takes {scorer.max_length} tokens at most"
    if scorer.max_length < corpus.longest:
        raise InputError(f"{limit}, and the longest window holds {corpus.longest}; lower --context")
    for task in corpus.tasks:
        if task.window and task.window > longest_window(scorer.framing):
            cure = f"set max_context={scorer.max_length} on the reference"
            raise InputError(f"{limit}, and {task.name} has windows of {task.window}; {cure}")
