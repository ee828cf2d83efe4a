"""The results as a section of a model card: the tables, the verdict and the method."""

import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version

from scorer.commands.messages import printable
from scorer.compare.reporting import findings, tables
from scorer.compare.results import Comparison

# An underscore inside a word, as in Q4_K_M, has no meaning in Markdown and stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")
_LIST_MARKER = re.compile(r"^(\s*\d*)([-+.)])")
_MOST_FILES = 10
# The parts of a note that can quote the inputs: a bad row's error, and the names of fields.
_QUOTATIONS = re.compile(r" The first is .*|(?<=fields are not read):.*|(?<=a field) '.*'", re.S)


def render(comparison: Comparison) -> str:
    main, *others = tables.tables(comparison)
    alarms = findings.on_tokenizers(comparison, is_public=True)
    failures = [f"{c.name} failed." for c in comparison.candidates if c.error]
    blocks = [
        f"## Compared with {_text(comparison.reference.name)}",
        "\n>\n".join(f"> {_text(line)}" for line in alarms),
        _table(main, {comparison.closest: findings.closest_label(comparison), None: "reference"}),
    ]
    for table in (table for table in others if table.kind == "task" and not table.is_detail):
        blocks += [f"### {_text(table.title)}", _table(table, {None: "reference"})]
    blocks.append(_list([*failures, *comparison.findings[len(alarms) :]]))
    notes = (_QUOTATIONS.sub("", note) for note in comparison.notes)
    blocks += ["### Method", " ".join(_method(comparison)), _list(notes)]
    blocks += [_fingerprints(comparison), f"<!-- {comparison.checksum} -->"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    """Names and notes quote users' files, so whatever Markdown or HTML would act on is escaped."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text))
    return (
        _LIST_MARKER.sub(r"\1\\\2", escaped) if re.match(r"\s*(\d+[.)]|[-+])\s", text) else escaped
    )


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table(table: tables.Table, roles: dict[int | None, str]) -> str:
    """`roles` is by a candidate's index, or None for the reference."""
    lines = [_row(["Model", *table.columns]), "|---|" + "--:|" * len(table.columns)]
    for name, index, cells in table.rows:
        role = f" ({roles[index]})" if index in roles else ""
        parts = (cells.get(column, "").partition("\n") for column in table.columns)
        values = (f"{value} ({more})" if more else value for value, _, more in parts)
        lines.append(_row([_text(name) + role, *values]))
    return "\n".join(lines)


def _method(comparison: Comparison) -> Iterator[str]:
    reference, files = comparison.reference, comparison.files
    binding = (
        comparison.llama_cpp_python and f", with llama-cpp-python {comparison.llama_cpp_python}"
    )
    yield f"Measured by scoreproxy-compare {version('scoreproxy')}{binding}."
    if reference.transformers:
        yield f"The reference ran in float32, in Transformers {_text(reference.transformers)}."
    yield _text(tables.scope(comparison))
    if len(files) > 1:
        more = [f"{len(files) - _MOST_FILES} more"] if len(files) > _MOST_FILES else []
        yield f"The files are {_text(tables.listed(files[:_MOST_FILES] + more))}."
    if files:
        yield (
            "Every model read the reference's tokens. All but the first token of each window were "
            "scored, and of a chat only the assistant's. KL is KL(reference ‖ model) over the "
            "whole vocabulary, with the unlikely tokens' part estimated from a sample, and leaves "
            "out each window's first prediction. Same top "
            "token is the share of positions at which both pick the same token. The perplexity "
            "ratio is the model's over the reference's."
        )
    if comparison.has_intervals:
        yield "Intervals come from the jackknife over windows."
    if reference.tasks or reference.task_metrics:
        yield "Tasks are lm-eval's, with no chat template; p tests the change from the reference."


def _fingerprints(comparison: Comparison) -> str:
    lines = [_row(["Model", "Fingerprint", "Settings"]), "|---|---|---|"]
    for model in (comparison.reference, *comparison.candidates):
        if model.system_fingerprint:
            settings = ", ".join(f"{name}={value}" for name, value in model.settings.items())
            settings = "unknown" if getattr(model, "kl_is_lower_bound", False) else settings
            lines.append(_row(map(_text, (model.name, model.system_fingerprint, settings))))
    return "\n".join(lines)
