"""A run from start to end: check everything, score the reference, then score each candidate."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import orjson

from scorer.commands import outputs
from scorer.commands.messages import say
from scorer.commands.runner import Status
from scorer.compare.analysis import summary
from scorer.compare.inputs import building, harness, models, selection
from scorer.compare.inputs.corpus import Corpus
from scorer.compare.inputs.models import ModelSpec
from scorer.compare.measuring import fit, passes, reference, tokenization
from scorer.compare.measuring.reference import SavedReference
from scorer.compare.reporting import findings, markdown, terminal
from scorer.compare.results import Candidate, Comparison
from scorer.errors import InputError, ScorerError
from scorer.reader import files

_INTERRUPTED = "the run was interrupted"
_INPUT_FLAGS = ("text", "chats", "context", "chunks", "save_reference")


def run(options: Namespace) -> int:
    """Returns the exit status."""
    inputs = _inputs(options)
    given, notes = selection.select([options.reference, *options.candidates])
    for note in notes:
        say(note)
    if len(given) < 2 and not options.save_reference:
        raise InputError("name at least one candidate after the reference, or use --save-reference")
    first, *candidates = every = [spec.found() for spec in models.parse(given, options.settings)]
    _check_outputs(options, every, inputs)

    with ExitStack() as stack:
        path = first.path
        if reference.is_archive(path):
            _refuse_inputs(first, options)
            saved = SavedReference(stack.enter_context(path.open("rb")))
            tasks = _tasks_again(options, saved.corpus)
            notes += _check(candidates, saved.corpus)
        else:
            # Candidates always read the reference from a file, so one model is loaded at a time.
            with first.open() as scorer:
                builder = building.Builder(scorer, inputs)
                builder.add_files()
                tasks = _tasks(options)
                builder.add_tasks(tasks.tasks, [n for n, c in tasks.code.items() if c.is_rolling])
                builder.corpus.notes += tasks.notes
                if not (inputs.texts or inputs.chats or options.tasks):
                    _check(candidates, builder.corpus)  # sampling is slow, so errors come first
                    builder.add_sample(first.label)
                notes += _check(candidates, builder.corpus)
                if path := options.save_reference:
                    passes.save_reference(first, scorer, builder.corpus, path, options.overwrite)
                    stream = stack.enter_context(path.open("rb"))
                else:  # a file with no name, so that even a kill leaves nothing behind
                    stream = stack.enter_context(tempfile.TemporaryFile())
                    passes.scratch_reference(first, scorer, builder.corpus, stream)
            del builder  # the saved reference holds the same corpus
            saved = SavedReference(stream)
        comparison = summary.summarise(saved, _measure(candidates, saved), tasks.code)

    findings.add_to(comparison)
    comparison.notes += [*(note for spec in every for note in spec.notes), *notes]
    comparison.notes += _lacking_code(saved.corpus, tasks)
    _publish(comparison, options)
    errors = [candidate.error for candidate in comparison.candidates]
    return Status.INTERRUPTED if _INTERRUPTED in errors else any(errors)


def _inputs(options: Namespace) -> building.Inputs:
    return building.Inputs(
        texts=files.find(options.text),
        chats=files.find(options.chats),
        context=options.context,
        chunks=options.chunks,
        variables=options.chat_template_args,
        text_field=options.text_field,
        separator=options.separator,
        layout=files.Layout((), options.no_header, options.tsv_quotes, options.plain),
        skips_bad_rows=options.skip_bad_rows,
    )


def _check_outputs(options: Namespace, every: list[ModelSpec], inputs: building.Inputs) -> None:
    written = [options.json, options.report, options.markdown, options.save_reference]
    written.append(options.save_reference and passes.journal_beside(options.save_reference))
    read = [path for spec in every for path in spec.files()]
    read += [file.path for file in (*inputs.texts, *inputs.chats)]
    for pattern in ("*.yaml", "*.py") if options.include_path else ():
        read += options.include_path.rglob(pattern)
    outputs.check([path for path in written if path], read)
    for path in () if options.overwrite else filter(None, written[:3]):
        outputs.require_free(path)


def _refuse_inputs(saved: ModelSpec, options: Namespace) -> None:
    for name in _INPUT_FLAGS:
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{saved.path} is a saved reference with its own inputs; drop {flag}")
    if saved.has_own_settings:
        raise InputError(f"{saved.path} is a saved reference, so it takes no settings")


def _tasks(options: Namespace) -> harness.Loaded:
    return harness.load(options.tasks, options.include_path, options.limit, options.num_fewshot)


def _tasks_again(options: Namespace, corpus: Corpus) -> harness.Loaded:
    """A saved reference holds no code, so a metric that needs some takes its task named again."""
    loaded, saved = _tasks(options), {task.name: task.questions for task in corpus.tasks}
    for task in loaded.tasks:
        if saved.get(task.name) != task.questions:
            raise InputError(
                f"the saved reference does not hold these questions of {task.name}; drop --tasks, "
                "or give the --limit and --num_fewshot that it was saved with"
            )
    return loaded


def _lacking_code(corpus: Corpus, loaded: harness.Loaded) -> list[str]:
    return [
        f"{task.name}: {', '.join(coded)} can be computed only by the task's own code, which a "
        "saved reference does not hold. To get that too, name the task again with --tasks."
        for task in corpus.tasks
        if task.name not in loaded.code
        and (coded := [metric for metric, rule in task.rules.items() if rule == "code"])
    ]


def _check(candidates: Sequence[ModelSpec], corpus: Corpus) -> list[str]:
    """Refuses a bad candidate before any model is scored. Returns notes for the results."""
    notes = []
    for candidate in candidates:
        if reference.is_archive(candidate.path):
            raise InputError(f"{candidate.path} is not a GGUF; a saved reference must come first")
        with candidate.open(corpus.add_bos) as scorer:
            notes += fit.check(candidate.name, scorer, corpus)
    return notes


def _measure(
    specs: Sequence[ModelSpec], saved: SavedReference
) -> list[tuple[Candidate, passes.Measured | None]]:
    """A candidate that fails keeps its error, so that the others' results are not lost."""
    candidates, corpus = [Candidate(spec.name) for spec in specs], saved.corpus
    measured: list[passes.Measured | None] = [None] * len(specs)
    for index, (spec, candidate) in enumerate(zip(specs, candidates, strict=True)):
        try:
            if saved.header.transformers:
                with spec.open() as scorer:
                    if side := fit.rope_side(spec.name, scorer, corpus):
                        spec = spec._replace(arguments=spec.arguments | {"longrope": side})
            with spec.open(corpus.add_bos) as scorer:
                # The first check may be hours old, and the file may have been replaced since.
                fit.check(spec.name, scorer, corpus)
                candidate.tokenizer = tokenization.check(scorer, corpus)
                measured[index] = passes.measure(spec, scorer, saved)
        except ScorerError as error:
            say(f"{spec.name} failed: {error}")
            candidate.error = str(error)
        except KeyboardInterrupt:
            if not index:
                raise
            for unfinished in candidates[index + bool(measured[index]) :]:
                unfinished.error = _INTERRUPTED
            break
    return list(zip(candidates, measured, strict=True))


def _publish(comparison: Comparison, options: Namespace) -> None:
    """Each output is tried, so that a full disk or a closed terminal does not lose the numbers."""
    writers: dict[Path | None, Callable[[Comparison], str]] = {
        options.json: lambda c: orjson.dumps(c, option=orjson.OPT_INDENT_2).decode() + "\n",
        options.markdown: markdown.render,
        options.report: _report,
    }
    failures = []
    try:
        terminal.show(comparison)
    except OSError as error:
        say(f"cannot write to standard output: {error.strerror}")
        failures += [] if any(writers) else ["the results are lost"]
    finally:
        for path, writer in writers.items():
            try:
                if path:
                    outputs.write_report(path, writer(comparison), options.overwrite)
            except ScorerError as error:
                failures.append(str(error))
    if failures:
        raise ScorerError("; ".join(failures))


def _report(comparison: Comparison) -> str:
    from scorer.compare.reporting import report  # Matplotlib takes a second to import

    return report.render(comparison)
