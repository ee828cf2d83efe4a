"""A run from start to end: check everything, score each model, and write the results."""

from argparse import Namespace
from collections.abc import Callable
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
from scorer.compare.measuring import passes, reference
from scorer.compare.measuring.reference import SavedReference
from scorer.compare.measuring.shelf import INTERRUPTED, Procedure, Shelf
from scorer.compare.reporting import findings, markdown, spreadsheet, terminal
from scorer.compare.results import Comparison
from scorer.errors import InputError, ScorerError
from scorer.reader import files

_INPUT_FLAGS = ("text", "chats", "context", "chunks", "save_reference", "apply_chat_template")


def run(options: Namespace) -> int:
    """Returns the exit status."""
    inputs, (specs, notes) = _inputs(options), _models(options)
    _check_outputs(options, specs, inputs)
    procedure = Procedure(
        options.results,
        options.save_reference,
        options.overwrite,
        options.apply_chat_template,
        options.fewshot_as_multiturn != "false",
        options.chat_template_args,
    )
    with ExitStack() as stack:
        shelf = Shelf(specs, inputs, procedure, stack)
        if reference.is_archive(specs[0].path):
            _refuse_inputs(specs[0], options)
            saved = SavedReference(stack.enter_context(specs[0].path.open("rb")))
            shelf.start_from_saved(saved, _tasks_again(options, saved.corpus))
            notes += _lacking_code(saved.corpus, shelf.loaded)
        else:
            shelf.start_from_inputs(bool(options.tasks), lambda: _tasks(options))
        shelf.score()
        comparison = summary.summarise(shelf.models, shelf.tasks, shelf.loaded.code, shelf.saved)
    comparison.notes = [*dict.fromkeys(shelf.notes + notes)]
    findings.add_to(comparison)
    _publish(comparison, options)
    errors = [model.error for model in comparison.models]
    return Status.INTERRUPTED if INTERRUPTED in errors else any(errors)


def _models(options: Namespace) -> tuple[list[ModelSpec], list[str]]:
    given, notes = selection.select(options.models)
    for note in notes:
        say(note)
    specs = [one for spec in models.parse(given, options.settings) for one in spec.expanded()]
    if len(specs) < 2 and not (options.save_reference or options.tasks):
        raise InputError("name at least one candidate after the reference, or use --save-reference")
    labelled = (s._replace(label=f"[{n}/{len(specs)}] {s.name}") for n, s in enumerate(specs, 1))
    return [spec.found() for spec in labelled], [*(note for s in specs for note in s.notes), *notes]


def _inputs(options: Namespace) -> building.Inputs:
    return building.Inputs(
        texts=files.find(options.text),
        chats=files.find(options.chats),
        context=options.context,
        chunks=options.chunks,
        variables=options.chat_template_args,
        text_field=options.text_field,
        separator=options.separator,
        layout=files.FileLayout((), options.no_header, options.tsv_quotes, options.plain),
        skips_bad_rows=options.skip_bad_rows,
    )


def _check_outputs(options: Namespace, every: list[ModelSpec], inputs: building.Inputs) -> None:
    written = [options.json, options.report, options.markdown, options.csv, options.save_reference]
    written.append(options.save_reference and passes.journal_beside(options.save_reference))
    read = [path for spec in every for path in spec.files()]
    read += [file.path for file in (*inputs.texts, *inputs.chats)]
    for pattern in ("*.yaml", "*.py") if options.include_path else ():
        read += options.include_path.rglob(pattern)
    outputs.check([path for path in written if path], read)
    for path in () if options.overwrite else filter(None, written[:4]):
        outputs.require_free(path)
    if options.results:
        options.results.mkdir(parents=True, exist_ok=True)


def _refuse_inputs(saved: ModelSpec, options: Namespace) -> None:
    for name in _INPUT_FLAGS:
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{saved.path} is a saved reference with its own inputs; drop {flag}")
    if saved.own_settings:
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


def _publish(comparison: Comparison, options: Namespace) -> None:
    """Each output is tried, so that a full disk or a closed terminal does not lose the numbers."""
    writers: dict[Path | None, Callable[[Comparison], str]] = {
        options.json: lambda c: orjson.dumps(c, option=orjson.OPT_INDENT_2).decode() + "\n",
        options.markdown: markdown.render,
        options.csv: spreadsheet.render,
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
