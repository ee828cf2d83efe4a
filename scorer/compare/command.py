"""A run from start to end: check everything, score the reference, then each candidate."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import orjson

from scorer.compare import (
    corpus,
    files,
    findings,
    harness,
    models,
    passes,
    reference,
    summary,
    terminal,
)
from scorer.compare.models import ModelArgument, Pieces, Settings
from scorer.compare.passes import Measured
from scorer.compare.reference import Inputs, Reference
from scorer.compare.results import Comparison
from scorer.compare.summary import Failure
from scorer.errors import InputError, ScorerError

_INTERRUPTED = "the run was interrupted"


def run(options: Namespace) -> int:
    """Returns the exit status."""
    first, *candidates = models.parse_all([options.reference, *options.candidates])
    shared = models.parse_settings(options.settings) if options.settings else ()
    for candidate in candidates:
        candidate.refuse_framing()
    texts, chats = files.find(options.text), files.find(options.chats)
    outputs = [path for path in (options.json, options.report, options.save_reference) if path]
    read = [model.path for model in (first, *candidates)] + [file.path for file in texts + chats]
    files.check_outputs(outputs, read)

    with ExitStack() as stack:
        if reference.is_archive(first.path):
            _refuse_inputs(first, options)
            saved = stack.enter_context(closing(Reference(first.path)))
            notes = _check(candidates, shared, saved.inputs)
        else:
            if not (texts or chats or options.tasks or not first.path.exists()):
                raise InputError("there is nothing to score; give --text, --chats or --tasks")
            path = options.save_reference
            path = path or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "reference"
            with first.open(shared) as scorer:
                models.check_adapters(scorer)
                variables = options.chat_template_args or {}
                tokens = corpus.build(scorer, texts, chats, options.context, variables)
                tasks = harness.load(options.tasks, options.include_path, options.limit)
                inputs = Inputs(tokens, tasks, Pieces.of(scorer.vocabulary), scorer.options.add_bos)
                notes = _check(candidates, shared, inputs)
                label = f"[1/{len(candidates) + 1}] {first.name}"
                is_kept = bool(options.save_reference)
                passes.save_reference(scorer, first.name, label, inputs, path, compress=is_kept)
            saved = stack.enter_context(closing(Reference(path)))
        outcomes = list(_measure(candidates, shared, saved))
        comparison = summary.summarise(saved, outcomes)

    comparison.findings = findings.findings(comparison)
    comparison.notes = [*findings.notes(comparison), *saved.header.notes, *notes]
    _publish(comparison, options)
    errors = [candidate.error for candidate in comparison.candidates]
    return 130 if _INTERRUPTED in errors else int(any(errors))


def _refuse_inputs(saved: ModelArgument, options: Namespace) -> None:
    for name in ("text", "chats", "tasks", "context", "save_reference"):
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{saved.path} is a saved reference, with its inputs; drop {flag}")
    if saved.settings:
        raise InputError(f"{saved.path} is a saved reference, so it takes no settings")


def _framed(shared: Settings, inputs: Inputs) -> Settings:
    return shared if inputs.add_bos is None else (*shared, ("add_bos", str(inputs.add_bos)))


def _check(candidates: Sequence[ModelArgument], shared: Settings, inputs: Inputs) -> list[str]:
    notes = []
    for candidate in candidates:
        if reference.is_archive(candidate.path):
            raise InputError(f"{candidate.path} is no GGUF; a saved reference must come first")
        with candidate.open(_framed(shared, inputs)) as scorer:
            models.check_adapters(scorer)
            notes += models.check_fit(candidate.name, scorer, inputs.pieces, inputs.corpus)
    return notes


def _measure(
    candidates: Sequence[ModelArgument], shared: Settings, saved: Reference
) -> Iterator[Measured | Failure]:
    inputs = saved.inputs
    for index, candidate in enumerate(candidates):
        name, label = candidate.name, f"[{index + 2}/{len(candidates) + 1}] {candidate.name}"
        try:
            with candidate.open(_framed(shared, inputs)) as scorer:
                # Again, since the file may have been replaced in the hours since.
                models.check_fit(name, scorer, inputs.pieces, inputs.corpus)
                measured = passes.measure(scorer, name, label, saved)
        except ScorerError as error:
            terminal.say(f"{name} failed: {error}")
            yield Failure(name, str(error))
        except KeyboardInterrupt:
            if not index:
                raise
            yield from (Failure(other.name, _INTERRUPTED) for other in candidates[index:])
            return
        else:
            yield measured


def _publish(comparison: Comparison, options: Namespace) -> None:
    """The table comes first, so that a full disk does not lose the numbers."""
    try:
        terminal.show(comparison)
    finally:
        if options.json:
            with files.replacing(options.json) as stream:
                layout = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
                stream.write(orjson.dumps(comparison, option=layout))
        if options.report:
            from scorer.compare import report  # Matplotlib takes a second to import

            with files.replacing(options.report) as stream:
                stream.write(report.render(comparison).encode())
