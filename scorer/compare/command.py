"""A run from start to end: check everything, score the reference, then score each candidate."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import orjson

from scorer.compare import corpus, files, harness, models, passes, reference, summary, terminal
from scorer.compare.models import ModelSpec
from scorer.compare.reference import Reference
from scorer.compare.results import Candidate, Comparison
from scorer.errors import InputError, ScorerError

_INTERRUPTED = "the run was interrupted"


def run(options: Namespace) -> int:
    """Returns the exit status."""
    first, *candidates = models.parse([options.reference, *options.candidates], options.settings)
    texts, chats = files.find(options.text), files.find(options.chats)
    outputs = [path for path in (options.json, options.report, options.save_reference) if path]
    read = [model.path for model in (first, *candidates)] + [file.path for file in texts + chats]
    files.check_outputs(outputs, read)

    with ExitStack() as stack:
        if reference.is_archive(first.path):
            _refuse_inputs(first, options)
            saved = stack.enter_context(closing(Reference(first.path)))
            notes = _check(candidates, saved.corpus)
        else:
            if first.path.exists() and not (texts or chats or options.tasks):
                raise InputError("there is nothing to score; give --text, --chats or --tasks")
            # Candidates always read the reference from a file, so one model is loaded at a time.
            path = options.save_reference
            path = path or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "reference"
            with first.open() as scorer:
                inputs = corpus.build(
                    scorer, texts, chats, options.context, options.chat_template_args or {}
                )
                inputs.tasks = harness.load(options.tasks, options.include_path, options.limit)
                inputs.add_bos = first.arguments.get("add_bos")
                notes = _check(candidates, inputs)
                passes.save_reference(first, scorer, inputs, path, bool(options.save_reference))
            saved = stack.enter_context(closing(Reference(path)))
        comparison = summary.summarise(saved, list(_measure(candidates, saved)))

    comparison.notes += notes
    _publish(comparison, options)
    errors = [candidate.error for candidate in comparison.candidates]
    return 130 if _INTERRUPTED in errors else int(any(errors))


def _refuse_inputs(saved: ModelSpec, options: Namespace) -> None:
    for name in ("text", "chats", "tasks", "context", "save_reference"):
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{saved.path} is a saved reference with its own inputs; drop {flag}")
    if saved.has_own_settings:
        raise InputError(f"{saved.path} is a saved reference, so it takes no settings")


def _check(candidates: Sequence[ModelSpec], inputs: corpus.Corpus) -> list[str]:
    """Refuses a bad candidate before any model is scored. Returns notes for the results."""
    notes = []
    for candidate in candidates:
        if reference.is_archive(candidate.path):
            raise InputError(f"{candidate.path} is not a GGUF; a saved reference must come first")
        with candidate.open(inputs.add_bos) as scorer:
            notes += models.check_fit(candidate.name, scorer, inputs)
    return notes


def _measure(
    candidates: Sequence[ModelSpec], saved: Reference
) -> Iterator[passes.Measured | Candidate]:
    """A candidate that fails yields its error, so that the others' results are not lost."""
    for index, candidate in enumerate(candidates):
        try:
            with candidate.open(saved.corpus.add_bos) as scorer:
                # The first check may be hours old, and the file may have been replaced since.
                models.check_fit(candidate.name, scorer, saved.corpus)
                measured = passes.measure(candidate, scorer, saved)
            yield measured
        except ScorerError as error:
            terminal.say(f"{candidate.name} failed: {error}")
            yield Candidate(candidate.name, error=str(error))
        except KeyboardInterrupt:
            if not index:
                raise
            yield from (Candidate(other.name, error=_INTERRUPTED) for other in candidates[index:])
            return


def _publish(comparison: Comparison, options: Namespace) -> None:
    """The tables are printed first, so that a full disk does not lose the numbers."""
    try:
        terminal.show(comparison)
    finally:
        if options.json:
            with files.replacing(options.json) as stream:
                stream.write(orjson.dumps(comparison, option=orjson.OPT_INDENT_2) + b"\n")
        if options.report:
            from scorer.compare import report  # Matplotlib takes a second to import

            with files.replacing(options.report) as stream:
                stream.write(report.render(comparison).encode())
