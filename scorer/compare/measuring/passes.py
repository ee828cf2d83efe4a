"""One model's pass over the corpus. The reference's is saved, and a candidate's is compared."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from scorer.commands import journal, outputs
from scorer.commands.messages import progress_bar, say
from scorer.compare.inputs.corpus import Corpus
from scorer.compare.inputs.models import Identity, ModelSpec
from scorer.compare.inputs.questions import ANSWER
from scorer.compare.measuring import bounds, divergence, noise, reference, sketching
from scorer.compare.measuring.divergence import SKETCH
from scorer.compare.measuring.reference import Header, SavedReference
from scorer.compare.measuring.sketching import candidate_span, reference_span
from scorer.compare.results import Array
from scorer.errors import InputError, ScorerError
from scorer.library import bulk
from scorer.library.scorer import Scorer

_QUESTIONS_PER_BATCH = 256
_FIRST_ANSWERS = 2**40  # their number in a journal, where the sketches start at 0

# Takes the number of the first part, and a function that skips n parts and computes the rest.
Keep = Callable[[int, Callable[[int], Iterable[Array]]], Iterable[bytes]]


class Measured(NamedTuple):
    """A candidate's `kl` and `predictions` for each scored token, and `answers` for each choice."""

    model: Identity
    kl: Array
    predictions: Array
    answers: Array
    is_bound: bool  # `kl` is a lower bound


def installed(package: str) -> str:
    """Its version. A llama-server is scored without llama-cpp-python, so that may be missing."""
    with suppress(PackageNotFoundError):
        return version(package)
    return ""


def journal_beside(reference: Path) -> Path:
    return reference.with_name(f"{reference.name}.partial")


def scratch_reference(model: ModelSpec, scorer: Scorer, corpus: Corpus, out: IO[bytes]) -> None:
    _require_room(Path(tempfile.gettempdir()), reference.count_sketches(corpus) * SKETCH.itemsize)
    parts = _reference(model, scorer, corpus, lambda _, more: (part.tobytes() for part in more(0)))
    reference.write(out, *parts, compress=False)


def save_reference(
    model: ModelSpec, scorer: Scorer, corpus: Corpus, path: Path, overwrites: bool
) -> None:
    """An interrupted run resumes."""
    settings = _libraries(scorer) | {"tokens_per_batch": sketching.tokens_per_batch(scorer)}
    run = journal.Run(scorer.fingerprint, settings, reference.digest(corpus))
    if not overwrites:
        with suppress(InputError, OSError), path.open("rb") as stream:
            old = SavedReference(stream)
            is_same = all(getattr(old.header, k) == v for k, v in _libraries(scorer).items())
            held = old.header.model.system_fingerprint, reference.digest(old.corpus)
            if is_same and held == (run.model, run.input):
                say(f"{path} already holds this reference.")
                return
        if not journal_beside(path).exists():
            outputs.require_free(path)

    def keep(first: int, more: Callable[[int], Iterable[Array]]) -> Iterable[bytes]:
        done = sum(first <= number < first + _FIRST_ANSWERS for number in saved.numbers())
        for number, part in enumerate(more(done), first + done):
            saved.add(number, part.tobytes())
        return takewhile(bool, map(saved.get, count(first)))

    with journal.opened(beside := journal_beside(path)) as saved:
        saved.begin(run, path, overwrites)
        size = 2 * reference.count_sketches(corpus) * SKETCH.itemsize
        _require_room(beside.parent, size - beside.stat().st_size)
        parts = _reference(model, scorer, corpus, keep)
        saved.note_writing(path)
        with outputs.replacing(path) as out:
            reference.write(out, *parts, compress=True)
    beside.unlink()


def _libraries(scorer: Scorer) -> dict[str, Any]:
    if scorer.model.describe().package == "transformers":
        return {"llama_cpp_python": "", "transformers": version("transformers")}
    return {"llama_cpp_python": version("llama-cpp-python"), "transformers": None}


def _reference(
    model: ModelSpec, scorer: Scorer, corpus: Corpus, keep: Keep
) -> tuple[Header, Corpus, Array, Iterable[bytes]]:
    def sketch(done: int) -> Iterator[Array]:
        for batch in sketching.read(model.label, scorer, corpus.windows, reference_span, done):
            if not np.isfinite((sketches := np.concatenate(batch))["logprob"]).all():
                raise ScorerError(
                    "the reference gives zero probability to a token of the inputs, so its "
                    "perplexity is infinite"
                )
            yield sketches

    identity, sketches = _load(model, scorer), keep(0, sketch)
    answers = b"".join(keep(_FIRST_ANSWERS, partial(_answers, model, scorer, corpus)))
    header = Header(
        model=identity,
        add_bos=corpus.add_bos,
        files=corpus.files,
        notes=corpus.notes,
        noise_floor=noise.measure(scorer, corpus.windows),
        **_libraries(scorer),
    )
    return header, corpus, np.frombuffer(answers, ANSWER), sketches


def measure(model: ModelSpec, scorer: Scorer, saved: SavedReference) -> Measured:
    identity = _load(model, scorer)
    kl, predictions = [np.empty(0, "f4")], [np.empty(0, divergence.PREDICTION)]
    each = (_estimated if scorer.model.describe().whole_rows else _bounded)(model, scorer, saved)
    for values, predicted in each:
        kl.append(values.astype("f4"))
        predictions.append(predicted)
    answers = np.concatenate([np.empty(0, ANSWER), *_answers(model, scorer, saved.corpus)])
    found = np.concatenate(kl), np.concatenate(predictions), answers
    return Measured(identity, *found, is_bound=not scorer.model.describe().whole_rows)


def _estimated(
    model: ModelSpec, scorer: Scorer, saved: SavedReference
) -> Iterator[Sequence[Array]]:
    """Yields the KL and the predictions of each window."""
    windows = saved.corpus.windows
    # Batches are sent ahead of the loop below, so the saved sketches are read twice over.
    ahead = saved.sketches()
    batches = sketching.read(
        model.label, scorer, windows, lambda w: candidate_span(w, next(ahead)), 0
    )
    with closing(batches):  # ends the progress bar's line before an error is printed
        matched = chain.from_iterable(batches)
        for window, ours, theirs in zip(windows, saved.sketches(), matched, strict=True):
            predictions = divergence.predictions(theirs, window.sketch_counts())
            yield sketching.kl_by_token(window, ours, theirs), predictions


def _bounded(model: ModelSpec, scorer: Scorer, saved: SavedReference) -> Iterator[Sequence[Array]]:
    """As `_estimated`, for each run of scored tokens."""
    batches, sketches = sketching.batches(scorer, saved.corpus.windows), saved.sketches()
    top = min(bounds.TOP, len(scorer.vocabulary))
    scored = bulk.read(
        scorer, ([s for w in batch for s in bounds.spans(w)] for batch in batches), top
    )
    with progress_bar(model.label, "token", len(saved.predictions)) as progress:
        for batch, results in zip(batches, map(iter, scored), strict=True):
            for window, ours in zip(batch, sketches, strict=False):
                ours = ours[window.sketch_counts()[window.scored].cumsum() - 1]
                for scores, *_ in islice(results, len(bounds.spans(window))):
                    yield bounds.divergence(ours[: len(scores)], scores), bounds.predictions(scores)
                    ours = ours[len(scores) :]
                    progress.update(len(scores))


def _load(model: ModelSpec, scorer: Scorer) -> Identity:
    for warning in scorer.load().warnings:
        say(f"{model.name}: {warning}")
    return model.identify(scorer)


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"writing the reference needs {needed / 1e9:.1f} GB in {folder}, and "
            f"{free / 1e9:.1f} GB is free; take less with --chunks, or name another place with "
            "--save-reference"
        )


def _answers(model: ModelSpec, scorer: Scorer, corpus: Corpus, done: int = 0) -> Iterator[Array]:
    """An `ANSWER` for each choice, a batch of questions at a time."""
    batches: list[tuple[int | None, list[tuple[str, str]]]] = []
    for task in corpus.tasks:
        step = 1 if task.window else _QUESTIONS_PER_BATCH
        for start in range(0, len(task.questions), step):
            some = task.questions[start : start + step]
            batches.append((task.window, [pair for question in some for pair in question.pairs()]))
    # Our lm-eval backend truncates to this length too, so both give the same numbers.
    longest = scorer.max_length - (scorer.framing.bos is not None)
    sizes = [len(pairs) for _, pairs in batches]
    with progress_bar(model.label, "choice", sum(sizes), sum(sizes[:done])) as progress:
        for window, pairs in batches[done:]:
            answers = np.zeros(len(pairs), ANSWER)
            if window:
                for index, (_, text) in enumerate(pairs):
                    logprob = scorer.perplexity(text, window=window).logprob if text else 0
                    answers[index] = logprob, False
                    progress.update()
            else:
                for index, score in scorer.as_scored(pairs, truncate=longest):
                    answers[index] = score.logprob, score.is_greedy
                    progress.update()
            yield answers
