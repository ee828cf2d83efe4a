"""The results as a section of a model card: the grid, the verdict and the method."""

import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version

from scorer.commands.messages import listed, printable
from scorer.compare.reporting import findings, tables
from scorer.compare.results import Comparison, ModelResult

# An underscore inside a word, as in Q4_K_M, has no meaning in Markdown and stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")
_LIST_MARKER = re.compile(r"^(\s*\d*)([-+.)])")
_MOST_FILES = 10
# The parts of a note that can quote the inputs: a bad row's error, and the names of fields.
_QUOTATIONS = re.compile(r" The first is .*|(?<=fields are not read):.*|(?<=a field) '.*'", re.S)


def render(comparison: Comparison) -> str:
    alarms = findings.on_tokenizers(comparison, is_public=True)
    failures = [f"{c.name} failed." for c in comparison.candidates if c.error]
    roles = {0: "reference"} if comparison.tokens else {}
    if comparison.closest is not None:
        roles[comparison.closest + 1] = findings.closest_label(comparison)
    blocks = [
        f"## {_text(tables.title(comparison))}",
        "\n>\n".join(f"> {_text(line)}" for line in alarms),
        _table(next(tables.tables(comparison)), roles),
        tables.legend(comparison),
    ]
    blocks.append(_list([*failures, *comparison.findings[len(alarms) :]]))
    notes = (_QUOTATIONS.sub("", note) for note in comparison.notes)
    blocks += ["### Method", " ".join(_method(comparison))]
    blocks.append(f"{_list(notes)}\n{_fingerprints(comparison)}".strip())
    blocks.append(f"<!-- {comparison.checksum} -->")
    text = "\n\n".join(filter(None, blocks)) + "\n"
    servers = sorted([m.address for m in comparison.models if m.address], key=len, reverse=True)
    for number, address in enumerate(servers, 1):  # a private network is no part of a model card
        text = text.replace(_text(address), f"server {number}")
    return text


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


def _table(table: tables.Table, roles: dict[int, str]) -> str:
    """`roles` is by a model's row."""
    lines = [_row(["Model", *map(_text, table.columns)]), "|---|" + "--:|" * len(table.columns)]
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
        yield f"The files are {_text(listed(files[:_MOST_FILES] + more))}."
    if files:
        yield (
            "Every model read the reference's tokens. All but the first token of each window were "
            "scored, and of a chat only the assistant's. KL is KL(reference ‖ model) over the "
            "whole vocabulary, with the unlikely tokens' part estimated from a sample, and leaves "
            "out each window's first prediction. Same top token is the share of positions at "
            "which both pick the same token."
        )
    if comparison.has_intervals:
        yield "Intervals come from the jackknife over windows."
    if any(column.kind == "task" for column in comparison.grid.columns):
        is_chat = any(model.has_chat_template for model in comparison.models)
        prompts = "each model's own chat template, with thinking off unless it was asked for"
        yield f"Tasks are lm-eval's, with {prompts if is_chat else 'no chat template'}."


def _fingerprints(comparison: Comparison) -> str:
    def settings(model: ModelResult) -> str:
        own = ", ".join(f"{name}={value}" for name, value in model.settings.items())
        return "settings unknown" if model.is_served else own

    known = (model for model in comparison.models if model.system_fingerprint)
    return _list(f"{m.name} is {m.system_fingerprint} ({settings(m)})." for m in known)
