"""Checks that a candidate can read the reference's tokens, before any model is scored."""

from itertools import zip_longest

import numpy as np

from scorer.compare.inputs.corpus import Corpus
from scorer.errors import InputError, ModelMismatch
from scorer.library.scorer import Scorer
from scorer.text.windows import longest_window


def check(name: str, scorer: Scorer, corpus: Corpus) -> list[str]:
    """Raises if it cannot. Returns notes on differences that do not stop the comparison."""
    _check_lengths(name, scorer, corpus)
    return _check_vocabulary(name, scorer, corpus) + _check_questions(name, scorer, corpus)


def rope_side(name: str, scorer: Scorer, corpus: Corpus) -> str | None:
    """The LongRoPE factors that Transformers picks, which goes by each window's length."""
    rope = scorer.vocabulary.longrope
    if not (rope and corpus.windows) or scorer.options.settings.longrope:
        return None
    sides = {"long" if len(w.tokens) - 1 > rope.switch else "short" for w in corpus.windows}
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


def _check_vocabulary(name: str, scorer: Scorer, corpus: Corpus) -> list[str]:
    pairs = enumerate(zip_longest(corpus.pieces, scorer.vocabulary.pieces))
    differing = {token: theirs for token, (ours, theirs) in pairs if ours != theirs}
    # An ordinary token matters even if no input holds it, since the reference can predict it.
    matters = ~np.array(corpus.spare, bool)
    for window in corpus.windows:
        matters[window.tokens] = True
    for token, theirs in differing.items():
        if token < len(matters) and matters[token]:
            found = "absent" if theirs is None else repr(theirs.decode(errors="backslashreplace"))
            raise ModelMismatch(
                f"{name} has another vocabulary: token {token} is {corpus.text([token])!r} in the "
                f"reference, and {found} here"
            )
    note = f"{name} differs from the reference in {len(differing)} special or padding tokens."
    return [f"{note} The inputs hold none of them."] if differing else []


def _check_questions(name: str, scorer: Scorer, corpus: Corpus) -> list[str]:
    """A question that is too long loses its start, as in lm-eval."""
    limit = scorer.max_length - (scorer.framing.bos is not None)
    if corpus.sources is None or scorer.max_length >= corpus.sources.max_length:
        return []
    questions = (q for task in corpus.tasks if not task.window for q in task.questions)
    texts = (max(map("".join, question.pairs()), key=len) for question in questions)
    cut = sum(len(text.encode()) > limit and len(scorer.tokenize(text)) > limit for text in texts)
    note = f"{name} takes {scorer.max_length} tokens at most, so it sees less than the reference"
    return [f"{note} of {cut} questions."] if cut else []
