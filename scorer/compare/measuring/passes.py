"""One model's pass over the windows. The reference's is saved, and a candidate's is compared."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from scorer.commands import journal, outputs
from scorer.commands.journal import Journal
from scorer.commands.messages import progress_bar, say
from scorer.compare.inputs.corpus import Corpus
from scorer.compare.inputs.models import Identity, ModelSpec
from scorer.compare.inputs.questions import ANSWER
from scorer.compare.measuring import answers, bounds, divergence, kept, noise, reference, sketching
from scorer.compare.measuring.divergence import SKETCH
from scorer.compare.measuring.reference import Header, SavedReference
from scorer.compare.measuring.sketching import candidate_span, reference_span
from scorer.compare.results import Array
from scorer.errors import InputError, ScorerError
from scorer.library import bulk
from scorer.library.scorer import Scorer

# What a candidate gives for each scored token.
TOKEN = np.dtype([*divergence.PREDICTION.descr, ("kl", "<f4")])


def installed(package: str) -> str:
    """Its version. A llama-server is scored without llama-cpp-python, so that may be missing."""
    with suppress(PackageNotFoundError):
        return version(package)
    return ""


def journal_beside(reference: Path) -> Path:
    return reference.with_name(f"{reference.name}.partial")


def scratch_reference(model: ModelSpec, scorer: Scorer, corpus: Corpus, out: IO[bytes]) -> None:
    _require_room(Path(tempfile.gettempdir()), reference.count_sketches(corpus) * SKETCH.itemsize)
    header, sketches = _header(model, scorer, corpus), _sketches(model, scorer, corpus, 0)
    reference.write(out, header, corpus, np.empty(0, ANSWER), sketches, compress=False)


def save_reference(
    model: ModelSpec, scorer: Scorer, corpus: Corpus, path: Path, overwrites: bool
) -> None:
    """An interrupted run resumes."""
    digest, beside = reference.digest(corpus), journal_beside(path)
    if not overwrites:
        with suppress(InputError, OSError), path.open("rb") as stream:
            old = SavedReference(stream)
            is_same = all(getattr(old.header, k) == v for k, v in libraries(scorer).items())
            held = old.header.model.system_fingerprint, reference.digest(old.corpus)
            if is_same and held == (scorer.fingerprint, digest):
                say(f"{path} already holds this reference.")
                return
        if not beside.exists():
            outputs.require_free(path)
    size = 2 * reference.count_sketches(corpus) * SKETCH.itemsize
    _require_room(beside.parent, size - (beside.stat().st_size if beside.exists() else 0))
    scorer.load()  # the size of a batch depends on its devices
    settings = libraries(scorer) | {"tokens_per_batch": sketching.tokens_per_batch(scorer)}
    batches = range(len(sketching.batches(scorer, corpus.windows)))
    with journal.opened(beside) as saved:
        saved.begin(journal.Run(scorer.fingerprint, settings, digest), path, overwrites)
        done = sum(number in batches for number in saved.numbers())
        for number, sketches in enumerate(_sketches(model, scorer, corpus, done), done):
            saved.add(number, sketches)
        found = [np.empty(0, ANSWER)]
        for task in corpus.tasks:
            asked = [question.pairs() for question in task.questions]
            found.append(
                answers.score(f"{model.label}, {task.name}", scorer, asked, task.window, saved)
            )
        header = _header(model, scorer, corpus)
        saved.note_writing(path)
        with outputs.replacing(path) as out:
            parts = map(saved.get, batches)
            reference.write(out, header, corpus, np.concatenate(found), parts, compress=True)
    beside.unlink()


def libraries(scorer: Scorer) -> dict[str, Any]:
    package = scorer.model.describe().package
    return {
        "llama_cpp_python": installed(package) if package == "llama-cpp-python" else "",
        "transformers": version(package) if package == "transformers" else None,
    }


def _sketches(model: ModelSpec, scorer: Scorer, corpus: Corpus, done: int) -> Iterator[bytes]:
    for batch in sketching.read(model.label, scorer, corpus.windows, reference_span, done):
        if not np.isfinite((sketches := np.concatenate(batch))["logprob"]).all():
            raise ScorerError(
                "the reference gives zero probability to a token of the inputs, so its "
                "perplexity is infinite"
            )
        yield sketches.tobytes()


def _header(model: ModelSpec, scorer: Scorer, corpus: Corpus) -> Header:
    return Header(
        model=model.identify(scorer),
        add_bos=corpus.add_bos,
        files=corpus.files,
        notes=corpus.notes,
        noise_floor=noise.measure(scorer, corpus.windows),
        **libraries(scorer),
    )


def identify(model: ModelSpec, scorer: Scorer, earlier: Journal | None) -> Identity:
    """Loads the weights, unless an earlier run has."""
    if earlier and (known := earlier.fact("model")):
        return Identity.model_validate(known | {"name": model.name})
    for warning in scorer.load().warnings:
        say(f"{model.name}: {warning}")
    identity = model.identify(scorer)
    if earlier:
        earlier.note("model", identity.model_dump())
    return identity


def measure(
    model: ModelSpec, scorer: Scorer, saved: SavedReference, earlier: Journal | None = None
) -> Array:
    """A `TOKEN` for each scored token."""
    number, size = kept.number(saved.checksums), len(saved.predictions) * TOKEN.itemsize
    if earlier and len(data := earlier.get(number) or b"") == size:
        return np.frombuffer(data, TOKEN)
    scorer.load()  # the size of a batch depends on its devices
    each = _estimated if scorer.model.describe().whole_rows else _bounded
    kl, predictions = map(np.concatenate, zip(*each(model, scorer, saved), strict=True))
    found = np.empty(len(kl), TOKEN)
    for name in TOKEN.names or ():
        found[name] = kl if name == "kl" else predictions[name]
    if earlier:
        earlier.add(number, found.tobytes())
    return found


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


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"writing the reference needs {needed / 1e9:.1f} GB in {folder}, and "
            f"{free / 1e9:.1f} GB is free; take less with --chunks, or name another place with "
            "--save-reference"
        )
