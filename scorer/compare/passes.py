"""One model's pass over the inputs: the reference's, which is saved, and a candidate's."""

import contextlib
import itertools
import shutil
import zlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from tqdm import tqdm

from scorer.compare import models, questions, reference, terminal
from scorer.compare.corpus import Window
from scorer.compare.divergence import (
    PREDICTION,
    SKETCH,
    Doubles,
    Matcher,
    Records,
    Sketcher,
    divergence,
)
from scorer.compare.journal import Journal, journal
from scorer.compare.models import Identity
from scorer.compare.questions import Question
from scorer.compare.reference import Header, Inputs, Reference
from scorer.errors import InputError, ScorerError
from scorer.library.bulk import BulkScorer
from scorer.text import windows
from scorer.work import Scored, Span

_QUESTIONS_PER_PART = 256


class Measured(NamedTuple):
    """A candidate's numbers: `kl` and `predictions` for each row, `answers` for each choice."""

    model: Identity
    kl: Records
    predictions: Records
    answers: Doubles


def save_reference(
    scorer: BulkScorer, name: str, label: str, inputs: Inputs, path: Path, compress: bool
) -> None:
    binding, corpus = version("llama-cpp-python"), inputs.corpus
    run = inputs.digest(scorer.fingerprint, binding)
    if _is_saved(path, run):
        terminal.say(f"{path} already holds this reference.")
        return
    partial = path.with_name(f"{path.name}.partial")
    _require_room(partial, 2 * corpus.sketches * SKETCH.itemsize)
    with journal(partial, run) as saved:
        header = Header(
            format="scoreproxy-reference",
            version=1,
            model=_load(name, scorer),
            add_bos=inputs.add_bos,
            files=corpus.files,
            notes=corpus.notes,
            llama_cpp_python=binding,
        )
        _save_sketches(scorer, label, corpus.batches(), saved)
        _save_answers(scorer, label, questions.all_of(inputs.tasks), saved)
        scorer.unload()
        answers = np.frombuffer(b"".join(saved.parts("answers")))
        reference.write(path, header, inputs, answers, saved.parts("sketches"), compress)


def measure(scorer: BulkScorer, name: str, label: str, saved: Reference) -> Measured:
    model, corpus = _load(name, scorer), saved.inputs.corpus
    kl, predictions = np.empty(corpus.rows, np.float32), np.empty(corpus.rows, PREDICTION)
    batches, start = corpus.batches(), 0
    waiting: list[Records] = []  # the sketches of the batches in flight

    def spans() -> Iterator[list[Span]]:
        sketches = saved.sketches(window.bounds[-1] for batch in batches for window in batch)
        for batch in batches:
            parts = list(itertools.islice(sketches, len(batch)))
            waiting.append(np.concatenate(parts))
            yield [_matching(window, part) for window, part in zip(batch, parts, strict=True)]

    with _progress(label, "token", corpus.rows) as progress:
        for batch, results in zip(batches, scorer.read(spans()), strict=True):
            matched = np.frombuffer(_row_values(results), SKETCH)
            rows = slice(start, start := start + _rows(batch))
            copies = corpus.copies[rows]
            firsts = np.cumsum(copies) - copies
            kl[rows] = np.add.reduceat(divergence(waiting.pop(0), matched), firsts) / copies
            predictions[rows] = matched[list(PREDICTION.names or ())][firsts]
            progress.update(len(copies))
    asked = questions.all_of(saved.inputs.tasks)
    with _progress(label, "choice", questions.count_choices(asked)) as progress:
        answers = [_answer(scorer, part, progress) for part in _parts(asked)]
    return Measured(model, kl, predictions, np.concatenate([np.empty(0), *answers]))


def _load(name: str, scorer: BulkScorer) -> Identity:
    for warning in scorer.load().warnings:
        terminal.say(f"{name}: {warning}")
    return models.identify(name, scorer)


def _is_saved(path: Path, run: str) -> bool:
    with contextlib.suppress(InputError), contextlib.closing(Reference(path)) as saved:
        header = saved.header
        return saved.inputs.digest(header.model.system_fingerprint, header.llama_cpp_python) == run
    return False


def _require_room(partial: Path, size: int) -> None:
    needed = size - (partial.stat().st_size if partial.exists() else 0)
    if needed > (free := shutil.disk_usage(partial.parent).free):
        raise InputError(
            f"the reference needs {needed / 1e9:.1f} GB in {partial.parent} while it is written, "
            f"and {free / 1e9:.1f} GB is free; name another place with --save-reference"
        )


def _save_sketches(
    scorer: BulkScorer, label: str, batches: list[list[Window]], saved: Journal
) -> None:
    done = saved.count("sketches")
    total, resumed = sum(map(_rows, batches)), sum(map(_rows, batches[:done]))
    spans = (list(map(_sketching, batch)) for batch in batches[done:])
    with _progress(label, "token", total, resumed) as progress:
        for number, results in enumerate(scorer.read(spans), done):
            data = _row_values(results)
            if not np.isfinite(np.frombuffer(data, SKETCH)["logprob"]).all():
                raise ScorerError(
                    "the reference gives no probability at all to a token of the inputs, so its "
                    "perplexity is infinite"
                )
            saved.add("sketches", number, data)
            progress.update(_rows(batches[number]))


def _save_answers(scorer: BulkScorer, label: str, asked: list[Question], saved: Journal) -> None:
    done, parts = saved.count("answers"), _parts(asked)
    resumed = sum(map(questions.count_choices, parts[:done]))
    with _progress(label, "choice", questions.count_choices(asked), resumed) as progress:
        for number, part in enumerate(parts[done:], done):
            saved.add("answers", number, _answer(scorer, part, progress).tobytes())


def _parts(asked: list[Question]) -> list[list[Question]]:
    starts = range(0, len(asked), _QUESTIONS_PER_PART)
    return [asked[start : start + _QUESTIONS_PER_PART] for start in starts]


def _answer(scorer: BulkScorer, asked: Sequence[Question], progress: Any) -> Doubles:
    """Cut as our lm-eval backend cuts them, so that both give the same numbers."""
    pairs = [pair for question in asked for pair in question.pairs()]
    logprobs = np.empty(len(pairs))
    for index, score in scorer.as_scored(
        pairs, truncate=windows.longest_window(scorer.framing) + 1
    ):
        logprobs[index] = score.logprob
        progress.update()
    return logprobs


def _sketching(window: Window) -> Span:
    # Seeded by the window alone, so its draws are the same in any corpus and after a resume.
    random, bounds = np.random.default_rng(zlib.crc32(window.tokens.tobytes())), window.bounds
    reader = Sketcher(bounds, window.tokens[window.first :], random.random(bounds[-1]))
    return Span(window.tokens, window.first, reader=reader)


def _matching(window: Window, sketches: Records) -> Span:
    reader = Matcher(
        window.bounds, window.tokens[window.first :], sketches["head"], sketches["ids"]
    )
    return Span(window.tokens, window.first, reader=reader)


def _row_values(results: list[Scored]) -> bytes:
    row_values = itertools.chain.from_iterable(result.row_values for result in results)
    return b"".join(cast(Iterator[bytes], row_values))


def _rows(batch: list[Window]) -> int:
    return sum(window.rows for window in batch)


def _progress(label: str, unit: str, total: int, resumed: int = 0) -> Any:
    if resumed:
        terminal.say(f"Resuming after {resumed:,} of {total:,} {unit}s.")
    name = terminal.printable(label)
    # Results come in bursts, so the time left follows the mean rate.
    return tqdm(desc=name, total=total, initial=resumed, unit=unit, smoothing=0, disable=not total)
