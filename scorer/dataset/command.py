"""One run of scoreproxy-score: check everything, score the rows that lack scores, then write."""

import argparse
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from scorer.commands import journal, outputs, settings
from scorer.commands.journal import Journal, Run
from scorer.commands.messages import progress_bar, say
from scorer.dataset import classification, dispatch, reading, upgrade, writing
from scorer.dataset.assignment import Assignment, Columns, Scoring, digest_of
from scorer.dataset.classification import Classification
from scorer.dataset.confusion import Confusion
from scorer.dataset.likelihoods import Likelihoods
from scorer.dataset.options import Options
from scorer.dataset.scoring import DEFAULTS
from scorer.dataset.tally import RunSummary, Tally
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.reader import fields, files, shapes
from scorer.reader.files import FileLayout, InputFile
from scorer.reader.rows import Row

_LATER_FLAGS = ("no_header", "tsv_quotes", "plain", "trl", "user_turn", "truth_field")

# Takes a flag for each row that says whether it has scores, and a counter of tokens.
Scorings = Generator[tuple[int, Scoring], None, None]
Source = Callable[[bytes, Callable[[int], object]], Scorings]


def state_beside(output: Path) -> Path:
    """Hidden, so that the output's folder can still be read as a data set."""
    return output.with_name(f".{output.name}.state")


def run(given: argparse.Namespace) -> int:
    """Returns the exit status."""
    options, output = _options(given), Path(given.output)
    named = classification.columns_in(options.prompt) if options.prompt else options.all_named
    layout = FileLayout(named, given.no_header, given.tsv_quotes, given.plain)
    inputs, pairs = reading.find(given.inputs, layout), settings.pairs(given.settings)
    arguments = settings.arguments_of(pairs)
    templates = filter(None, [*settings.template_files(pairs), given.prompt_file])
    _check_output(given, [*(file.path for file in inputs), *templates])
    stamps, digest, survey = reading.stamps(inputs), reading.digest(inputs), reading.survey(inputs)
    assignment = dispatch.assignment_for(survey.names, options)
    unread = reading.unread_fields(inputs, assignment)
    confusion = _confusion(given.truth_field, assignment, inputs, survey.names)
    write = writing.writer(output, inputs, survey.names, assignment)

    with Scorer(given.model, lazy=True, **DEFAULTS | arguments) as scorer:
        if not given.ray:
            scorer.start_loading()
        rows = dispatch.worker_for(scorer, assignment)
        read = (*scorer.options.every_file, *(adapter.file for adapter in scorer.adapters))
        outputs.check([output], [Path(file.path) for file in read])
        if options.tokens and not scorer.model.describe().whole_rows:
            say("llama-server shows too few tokens for entropy and variance, so those are null.")
        source: Source = partial(_on_this_machine, scorer, rows, assignment, inputs)
        if given.ray:
            from scorer.dataset import cluster  # it imports Ray

            source = cluster.Source(given, arguments, scorer.fingerprint, assignment, inputs)
        chosen, seen = _settings(scorer, assignment, given), ""
        if of_images := reading.digest_of_images(inputs, assignment, survey.names):
            chosen["mmproj"], seen = scorer.loop.run(scorer.model.projector()), of_images
        with journal.opened(state_beside(output)) as saved:
            this = Run(scorer.fingerprint, chosen, digest + seen)
            if finished := saved.begin(this, output, given.overwrite):
                summary = RunSummary(*finished)
                say(f"{output} is already complete.")
            else:
                others = f" These columns play no part: {shapes.listed(unread)}." * bool(unread)
                say(
                    f"Scoring {assignment} in {survey.size:,} row{'s' * (survey.size > 1)}.{others}"
                )
                _complete(saved, source, _scored_rows(saved, inputs, assignment, survey.size))
                scorer.close()
                saved.note_writing(output)
                tally = Tally(assignment, confusion)
                with outputs.replacing(output) as stream:
                    write(stream, _merged(saved, inputs, assignment, tally))
                    if (reading.digest(inputs), reading.stamps(inputs)) != (digest, stamps):
                        raise _input_changed()
                summary = tally.summary(output)
                saved.finish(output, None if tally.may_pass else summary)
    for line in summary.lines:
        say(line)
    return int(summary.errors > 0)


def _options(given: argparse.Namespace) -> Options:
    named = {role: getattr(given, f"{role}_field") for role in fields.NAMES}
    columns = {role: names if names[1:] else names[0] for role, names in named.items() if names}
    others = (field.name for field in dataclasses.fields(Options) if field.name != "fields")
    options = Options(columns, **{name: getattr(given, name) for name in others})
    if given.prompt_file:  # blank lines at its end depend on the editor
        return dataclasses.replace(options, prompt=files.read(given.prompt_file).rstrip("\n"))
    return options


def _confusion(
    column: str | None, assignment: Assignment, inputs: Sequence[InputFile], names: list[str]
) -> Confusion | None:
    """Every true label is checked now, since the accuracy comes only after all the scoring."""
    if column is None:
        return None
    if not isinstance(assignment, Classification):
        raise InputError("--truth-field needs --labels")
    confusion = Confusion(assignment, column, names)
    for row in reading.rows(inputs):
        confusion.truth(row)
    return confusion


def _check_output(given: argparse.Namespace, read: list[Path]) -> None:
    output, beside = given.output, state_beside(given.output)
    outputs.check([output, beside], [*read, Path(given.model)])
    writing.check_name(output)
    for folder in filter(Path.is_dir, given.inputs):
        if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(folder)):
            raise InputError(f"cannot write {output}: it would be part of the input {folder}")
    if not (beside.exists() or given.overwrite):
        outputs.require_free(output)


def _settings(scorer: Scorer, assignment: Assignment, given: argparse.Namespace) -> dict[str, Any]:
    """Threads and devices are left out, so that a run can resume on another machine."""
    options = assignment.options
    template = scorer.chat_template if assignment.is_chat or options.trl else None
    return {
        **dataclasses.asdict(options),
        # A flag that is not given is absent, as it is in a run that was begun before it existed.
        **{name: getattr(given, name) or None for name in _LATER_FLAGS},
        "allow_quantised": None,  # it changes no score
        **scorer.settings,
        "max_context": scorer.max_length,
        "fast": scorer.options.settings.fast,
        "chat_template": template and hashlib.sha256(template.encode()).hexdigest(),
    }


def _saved(saved: Journal, number: int, row: Row, assignment: Assignment) -> Scoring | None:
    """A saved result stands only for the very content that it was computed from."""
    found = Scoring(*json.loads(entry)) if (entry := saved.get(number)) else None
    return (
        found
        if found and found.digest == digest_of(assignment.content(row.value, folder=row.folder))
        else None
    )


def _scored_rows(
    saved: Journal, inputs: Sequence[InputFile], assignment: Assignment, count: int
) -> bytes:
    """For each row, whether it has scores. A row with an error is tried again."""
    is_scored = bytearray(count)
    if next(saved.numbers(), None) is not None:
        if saved.version == 1 and isinstance(assignment, Likelihoods):
            upgrade.from_version_1(saved, inputs, assignment)
        for number, row in zip(range(count), reading.rows(inputs), strict=False):
            found = _saved(saved, number, row, assignment)
            is_scored[number] = bool(found and not found.columns[assignment.error_column])
    return bytes(is_scored)


def _complete(saved: Journal, source: Source, is_scored: bytes) -> None:
    if (resumed := is_scored.count(1)) == len(is_scored):
        return
    tokens = 0

    def on_tokens(more: int) -> None:
        nonlocal tokens
        tokens += more
        bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
        bar.update(0)  # a long text shows progress before its row is done

    with progress_bar("Scoring", "row", len(is_scored), resumed) as bar:
        bar.miniters = 0
        with closing(source(is_scored, on_tokens)) as scorings:
            for number, scoring in scorings:
                saved.add(number, json.dumps(scoring))
                bar.update()


def _on_this_machine(
    scorer: Scorer,
    rows: dispatch.Worker,
    assignment: Assignment,
    inputs: Sequence[InputFile],
    is_scored: bytes,
    on_tokens: Callable[[int], object],
) -> Scorings:
    scorer.load()
    unscored = reading.unscored(inputs, assignment, is_scored)
    for chunk in reading.chunks(unscored, scale=scorer.model.describe().replicas):
        for place, scoring in rows.score_rows([content for _, content in chunk], on_tokens):
            yield chunk[place][0], scoring


def _merged(
    saved: Journal, inputs: Sequence[InputFile], assignment: Assignment, tally: Tally
) -> Iterator[tuple[Row, Columns]]:
    for number, row in enumerate(reading.rows(inputs)):
        if not (scoring := _saved(saved, number, row, assignment)):
            raise _input_changed()
        tally.add(row, scoring)
        yield from ((row, added) for added in assignment.output(scoring))


def _input_changed() -> InputError:
    return InputError(
        "the input changed during the run, so no output is written; once it is as it was, the "
        "same command scores the rows that are still missing"
    )
