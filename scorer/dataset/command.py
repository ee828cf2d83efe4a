"""One run of scoreproxy-score: check everything, score the rows that lack scores, then write."""

import argparse
import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scorer.commands import journal, outputs, settings
from scorer.commands.journal import Journal, Run
from scorer.commands.messages import progress_bar, say
from scorer.dataset import reading, shapes, writing
from scorer.dataset.options import Options
from scorer.dataset.scoring import DEFAULTS, RowScorer, Scoring
from scorer.dataset.shapes import Shape
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.reader.files import InputFile

_ERRORS_SHOWN = 5

# Takes a flag for each row that says whether it has scores, and a counter of tokens.
Scorings = Generator[tuple[int, Scoring], None, None]
Source = Callable[[bytes, Callable[[int], object]], Scorings]


class Summary(NamedTuple):
    errors: int
    lines: list[str]  # for the user


def state_beside(output: Path) -> Path:
    """Hidden, so that the output's folder can still be read as a data set."""
    return output.with_name(f".{output.name}.state")


def run(given: argparse.Namespace) -> int:
    """Returns the exit status."""
    inputs, output = reading.find(given.inputs), Path(given.output)
    pairs = settings.pairs(given.settings)
    arguments = settings.arguments_of(pairs)
    _check_output(given, [*(file.path for file in inputs), *settings.template_files(pairs)])
    digest, survey = reading.digest(inputs), reading.survey(inputs)
    shape = shapes.find(survey.names, _options(given))
    if not (shape.is_text or shape.is_chat):
        reading.require_leading_spaces(inputs)
    write = writing.writer(output, inputs, survey.names, shape)

    with Scorer(given.model, lazy=True, **DEFAULTS | arguments) as scorer:
        if not given.ray:
            scorer.start_loading()
        RowScorer(scorer).check(shape)
        read = (*scorer.options.every_file, *(adapter.file for adapter in scorer.adapters))
        outputs.check([output], [Path(file.path) for file in read])
        if shape.options.tokens and not scorer.model.describe().whole_rows:
            say("llama-server shows too few tokens for entropy and variance, so those are null.")
        source: Source = partial(_on_this_machine, scorer, shape, inputs)
        if given.ray:
            from scorer.dataset import cluster  # it imports Ray

            source = cluster.Source(given, arguments, scorer.fingerprint, shape, inputs)
        with journal.opened(state_beside(output)) as saved:
            this = Run(scorer.fingerprint, _settings(scorer, shape), digest)
            if finished := saved.begin(this, output, given.overwrite):
                summary = Summary(*finished)
                say(f"{output} is already complete.")
            else:
                _complete(saved, source, survey.size, shape)
                scorer.close()
                saved.note_writing(output)
                with outputs.replacing(output) as stream:
                    tally = _Tally(shape)
                    scorings = (Scoring(*json.loads(score)) for score in saved.scores())
                    write(stream, tally.merged(reading.rows(inputs), scorings))
                    if reading.digest(inputs) != digest:
                        raise InputError("the input changed during the run; no output is written")
                saved.finish(output, summary := tally.summary(output))
    for line in summary.lines:
        say(line)
    return int(summary.errors > 0)


def _options(given: argparse.Namespace) -> Options:
    named = {role: getattr(given, f"{role}_field") for role in shapes.ROLES}
    others = (field.name for field in dataclasses.fields(Options) if field.name != "fields")
    fields = {role: name for role, name in named.items() if name is not None}
    return Options(fields, **{name: getattr(given, name) for name in others})


def _check_output(given: argparse.Namespace, read: list[Path]) -> None:
    output, beside = given.output, state_beside(given.output)
    outputs.check([output, beside], [*read, Path(given.model)])
    writing.check_name(output)
    for folder in filter(Path.is_dir, given.inputs):
        if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(folder)):
            raise InputError(f"cannot write {output}: it would be part of the input {folder}")
    if not (beside.exists() or given.overwrite):
        outputs.require_free(output)


def _settings(scorer: Scorer, shape: Shape) -> dict[str, Any]:
    """Threads and devices are left out, so that a run can resume on another machine."""
    template = scorer.chat_template if shape.is_chat else None
    return {
        **dataclasses.asdict(shape.options),
        **scorer.settings,
        "max_context": scorer.max_length,
        "fast": scorer.options.settings.fast,
        "chat_template": template and hashlib.sha256(template.encode()).hexdigest(),
    }


def _complete(saved: Journal, source: Source, count: int, shape: Shape) -> None:
    is_scored, tokens = bytearray(count), 0
    for number in saved.numbers():
        is_scored[number] = True
    if (resumed := is_scored.count(1)) == count:
        return
    say(f"Scoring {shape} in {count:,} row{'s' * (count > 1)}.")

    def on_tokens(more: int) -> None:
        nonlocal tokens
        tokens += more
        bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
        bar.update(0)  # a long text shows progress before its row is done

    with progress_bar("Scoring", "row", count, resumed) as bar:
        bar.miniters = 0
        with closing(source(bytes(is_scored), on_tokens)) as scorings:
            for number, scoring in scorings:
                saved.add(number, json.dumps(scoring))
                bar.update()


def _on_this_machine(
    scorer: Scorer,
    shape: Shape,
    inputs: Sequence[InputFile],
    is_scored: bytes,
    on_tokens: Callable[[int], object],
) -> Scorings:
    scorer.load()
    for chunk in reading.chunks(
        reading.unscored(inputs, is_scored), scale=scorer.model.describe().replicas
    ):
        for place, scoring in RowScorer(scorer).score_rows(
            shape, [row for _, row in chunk], on_tokens
        ):
            yield chunk[place][0], scoring


class _Tally:
    """Counts the rows' errors and notes as they are written."""

    def __init__(self, shape: Shape) -> None:
        self._error_column = shape.error_column
        self._rows = self._errors = 0
        self._shown: list[str] = []
        self._notes = Counter[str]()
        self._firsts: dict[str, str] = {}

    def merged(
        self, rows: Iterable[reading.Placed], scorings: Iterable[Scoring]
    ) -> Iterator[dict[str, Any]]:
        # They differ in number only if the input has changed, which its digest then shows.
        for placed, (columns, notes) in zip(rows, scorings, strict=False):
            self._rows += 1
            if error := columns[self._error_column]:
                self._errors += 1
                if len(self._shown) < _ERRORS_SHOWN:
                    self._shown.append(f"{placed.place}: {error}" if placed.columns else error)
            for note in notes:
                self._notes[note] += 1
                self._firsts.setdefault(note, placed.place)
            yield placed.columns | columns

    def summary(self, output: Path) -> Summary:
        total = f"of {self._rows:,} rows"
        lines = [
            f"{n:,} {total} {what}. The first is {self._firsts[what]}."
            for what, n in self._notes.items()
        ]
        ending = f'; the others have their cause in "{self._error_column}"' * bool(self._errors)
        scored = f"{output} has scores for {self._rows - self._errors:,} {total}{ending}."
        return Summary(self._errors, [*lines, *self._shown, scored])
