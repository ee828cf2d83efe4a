"""One model's pass over the corpus. The reference's is saved, and a candidate's is compared."""

import shutil
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from tqdm import tqdm

from scorer.compare import divergence, journal, reference, terminal
from scorer.compare.corpus import Corpus, Window
from scorer.compare.divergence import SKETCH, Array, Sketcher
from scorer.compare.models import Identity, ModelSpec
from scorer.compare.reference import Header, Reference
from scorer.errors import InputError, ScorerError
from scorer.library.bulk import BulkScorer
from scorer.work import Span

_TOKENS_PER_BATCH = 512
_QUESTIONS_PER_BATCH = 256


class Measured(NamedTuple):
    """A candidate's `kl` and `predictions` for each scored token, and `answers` for each choice."""

    model: Identity
    kl: Array
    predictions: Array
    answers: Array


def save_reference(
    model: ModelSpec, scorer: BulkScorer, corpus: Corpus, path: Path, compress: bool
) -> None:
    binding = version("llama-cpp-python")
    run = reference.digest(corpus, scorer.fingerprint, binding)
    with suppress(InputError), closing(Reference(path)) as old:
        made_with = old.header.model.system_fingerprint, old.header.llama_cpp_python
        if reference.digest(old.corpus, *made_with) == run:
            terminal.say(f"{path} already holds this reference.")
            return

    def sketch(done: int) -> Iterator[Array]:
        for batch in _sketches(model, scorer, corpus, divergence.sample, _uniforms, done):
            if not np.isfinite((sketches := np.concatenate(batch))["logprob"]).all():
                raise ScorerError(
                    "the reference gives zero probability to a token of the inputs, so its "
                    "perplexity is infinite"
                )
            yield sketches

    partial_file = path.with_name(f"{path.name}.partial")
    _require_room(partial_file, 2 * reference.count_sketches(corpus) * SKETCH.itemsize)
    with journal.opened(partial_file) as saved:
        header = Header(
            model=_load(model, scorer),
            add_bos=corpus.add_bos,
            files=corpus.files,
            notes=corpus.notes,
            llama_cpp_python=binding,
        )
        journal.complete(saved, run, "sketches", sketch)
        journal.complete(saved, run, "answers", partial(_answers, model, scorer, corpus))
        scorer.unload()
        answers, sketches = (journal.parts(saved, run, kind) for kind in ("answers", "sketches"))
        reference.write(path, header, corpus, b"".join(answers), sketches, compress)


def measure(model: ModelSpec, scorer: BulkScorer, saved: Reference) -> Measured:
    identity, corpus = _load(model, scorer), saved.corpus
    # Batches are sent ahead of the loop below, so the saved sketches are read twice over.
    ahead = saved.sketches()
    batches = _sketches(model, scorer, corpus, divergence.match, lambda _: next(ahead))
    kl, predictions = [np.empty(0)], [np.empty(0, divergence.PREDICTION)]
    with closing(batches):  # ends the progress bar's line before an error is printed
        matched = chain.from_iterable(batches)
        for window, ours, theirs in zip(corpus.windows, saved.sketches(), matched, strict=True):
            counts = window.sketch_counts()[window.scored]
            sums = np.add.reduceat(divergence.divergence(ours, theirs), counts.cumsum() - counts)
            kl.append(sums / counts)  # the mean over each token's sketches
            predictions.append(divergence.predictions(theirs, counts))
    answers = np.concatenate([np.empty(0), *_answers(model, scorer, corpus)])
    return Measured(identity, np.concatenate(kl, dtype="f4"), np.concatenate(predictions), answers)


def _load(model: ModelSpec, scorer: BulkScorer) -> Identity:
    for warning in scorer.load().warnings:
        terminal.say(f"{model.name}: {warning}")
    return model.identify(scorer)


def _require_room(partial_file: Path, size: int) -> None:
    needed = size - (partial_file.stat().st_size if partial_file.exists() else 0)
    if needed > (free := shutil.disk_usage(partial_file.parent).free):
        raise InputError(
            f"writing the reference needs {needed / 1e9:.1f} GB in {partial_file.parent}, and "
            f"{free / 1e9:.1f} GB is free; name another place with --save-reference"
        )


def _uniforms(window: Window) -> Array:
    """Seeded by the window's tokens, so it has the same sample in any corpus and after a resume."""
    random = np.random.default_rng(zlib.crc32(window.tokens.tobytes()))
    return random.random(int(window.sketch_counts().sum()))


def _sketches(
    model: ModelSpec,
    scorer: BulkScorer,
    corpus: Corpus,
    sketcher: Sketcher,
    given: Callable[[Window], Array],
    done: int = 0,
) -> Generator[list[Array], None, None]:
    """Yields each window's sketches, a batch at a time, after skipping `done` batches.

    `given(window)` has one value for each sketch, which `sketcher` gets with the row of logits.
    """

    def span(window: Window) -> Span:
        tokens, first = window.tokens, int(window.scored.argmax())
        by_row = np.split(given(window), window.sketch_counts()[first:-1].cumsum())
        reader = partial(divergence.read_row, sketcher, tokens[first:], by_row)
        return Span(tokens, first, reader=reader)

    # Every model gets the same batches, since on some devices a batch's shape changes the scores.
    batches: list[list[Window]] = []
    for window in corpus.windows:
        if not batches or sum(len(other.tokens) for other in batches[-1]) >= _TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(window)
    sizes = [sum(int(window.scored.sum()) for window in batch) for batch in batches]
    with _progress(model, "token", sizes, done) as progress:
        scored = scorer.read(list(map(span, batch)) for batch in batches[done:])
        for size, results in zip(sizes[done:], scored, strict=True):
            rows = (cast(list[bytes], result.row_values) for result in results)
            yield [np.frombuffer(b"".join(some), SKETCH) for some in rows]
            progress.update(size)


def _answers(
    model: ModelSpec, scorer: BulkScorer, corpus: Corpus, done: int = 0
) -> Iterator[Array]:
    """The log-likelihood of each choice, a batch of questions at a time."""
    asked, step = [question.pairs() for question in corpus.questions], _QUESTIONS_PER_BATCH
    batches = [list(chain(*asked[start : start + step])) for start in range(0, len(asked), step)]
    # Our lm-eval backend truncates to this length too, so both give the same numbers.
    longest = scorer.max_length - (scorer.framing.bos is not None)
    with _progress(model, "choice", list(map(len, batches)), done) as progress:
        for pairs in batches[done:]:
            logprobs = np.empty(len(pairs))
            for index, score in scorer.as_scored(pairs, truncate=longest):
                logprobs[index] = score.logprob
                progress.update()
            yield logprobs


def _progress(model: ModelSpec, unit: str, sizes: Sequence[int], done: int) -> Any:
    label, total, resumed = terminal.printable(model.label), sum(sizes), sum(sizes[:done])
    if resumed:
        terminal.say(f"Resuming after {resumed:,} of {total:,} {unit}s.")
    # Results come in bursts, so the time left is estimated from the mean rate, not the latest.
    return tqdm(desc=label, total=total, initial=resumed, unit=unit, smoothing=0, disable=not total)
