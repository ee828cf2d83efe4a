"""Classifies each row: its columns fill a prompt, and the model chooses among labels."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from scorer.dataset.assignment import Assignment, Content, Scoring, digest_of
from scorer.dataset.options import Options
from scorer.errors import Crashed, InputError, ScorerError, Unavailable, Unsupported, did_you_mean
from scorer.library import inputs
from scorer.library.pipeline import succeeded
from scorer.library.results import LabelScores
from scorer.library.scorer import Scorer
from scorer.reader import images, shapes
from scorer.reader.fields import Fields
from scorer.text import templates, thinking, words
from scorer.text.forms import Form

_WHOLE_ROW = "row"  # for a column whose name is no identifier, as in `row["Ticket body"]`
_NOT_COLUMNS = {"bos_token", "eos_token", "pad_token"}
_ENDS_IN_TEXT = re.compile(r"([\w.,:;!?]|[}%]\})\n?\Z")  # Jinja drops one last line break
_ITS_OWN = ("labels", "prompt", "user_turn", "prefix", "separator", "chat_template_args")


@dataclass(frozen=True)
class Classification(Assignment):
    prompt: str
    labels: tuple[str, ...]  # as they are scored
    variables: tuple[str, ...]  # those of the prompt that are columns
    takes_whole_row: bool

    def __str__(self) -> str:
        return f"the labels {shapes.listed(self.labels)}"

    @property
    def is_chat(self) -> bool:
        return self.options.user_turn

    @cached_property
    def names(self) -> list[str]:
        """The labels as the output shows them."""
        return [label.strip() for label in self.options.labels or ()]

    @cached_property
    def added(self) -> dict[str, str]:
        shares = ["probability", "mass", *(f"probability_{name}" for name in self.names)]
        names = {"label": "text", **dict.fromkeys(shares, "probability"), "error": "text"}
        return {self.options.prefix + name: measure for name, measure in names.items()}

    @cached_property
    def image_variables(self) -> list[str]:
        return [name for name in self.variables if name.lower() in images.COLUMNS]

    def has_images(self, content: Content) -> bool:
        return bool(self.image_variables) and isinstance(content, list)

    def _examples(self, fields: Fields) -> list[Any]:
        values = {name: fields.take(name) for name in self.variables}
        for name in self.image_variables:
            if not (shown := images.of_cell(values[name], fields.folder)):
                raise InputError(f'"{name}" is empty or missing')
            values[name] = shown
        if self.takes_whole_row:
            values[_WHOLE_ROW] = fields.take_all()
        elif all(value in (None, "") for value in values.values()):
            raise InputError(f"{shapes.listed(self.variables)} is empty or missing")
        return [values]


def columns_in(prompt: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(templates.variables_of(prompt) - _NOT_COLUMNS))
    except ValueError as error:
        raise InputError(f"--prompt is not Jinja: {error}", "prompt") from None


def find(names: Collection[str], options: Options) -> Classification:
    labels, prompt = options.labels or (), options.prompt
    if isinstance(labels, str) or len(labels) < 2 or not prompt:
        raise InputError("to classify, give two or more --labels and a --prompt", "labels")
    if len({label.strip() for label in labels} - {""}) < len(labels):
        raise InputError("the labels must differ in more than spaces, and none be empty", "labels")
    for name, default in vars(Options()).items():
        if name not in _ITS_OWN and getattr(options, name) != default:
            flag = "text-field" if name == "fields" else name.replace("_", "-")
            raise InputError(f"flags such as --{flag} do not apply to --labels", name)
    if options.chat_template_args and not options.user_turn:
        raise InputError("with --labels, --chat-template-args needs --user-turn")
    columns, used = Fields(dict.fromkeys(names, True)), columns_in(prompt)
    variables = tuple(name for name in used if name != _WHOLE_ROW or columns.find(name))
    for name in variables:
        if columns.find(name) is None:
            reason = f'--prompt reads "{name}", which is no column{did_you_mean(name, names)}'
            raise InputError(f"{reason}; the input has {shapes.listed(names)}", "prompt")
    if not used:
        raise InputError(
            "--prompt reads no column; write one as {{ body }}, or as {{ image }}", "prompt"
        )
    spelled = tuple(_lead(prompt, label, options) + label for label in labels)
    return Classification(options, prompt, spelled, variables, variables != used)


def _lead(prompt: str, label: str, options: Options) -> str:
    """After "Team:" a model writes " billing", and at the start of its turn "billing"."""
    if options.separator is not None:
        return words.between(prompt, label, options.separator)
    is_word = not (label[0].isspace() or words.is_unspaced(label[0]))
    return " " * bool(is_word and not options.user_turn and _ENDS_IN_TEXT.search(prompt))


class RowClassifier:
    def __init__(self, scorer: Scorer, assignment: Classification) -> None:
        self._scorer, self._assignment, options = scorer, assignment, assignment.options
        if options.user_turn:
            templates.require(scorer.chat_template)
        turn = scorer.chat_template, options.user_turn, options.chat_template_args
        self._form = Form(assignment.prompt, "--prompt", *turn)
        labels = assignment.labels
        if options.user_turn and options.separator is None:  # as after SmolVLM's "Assistant:"
            special_tokens = templates.special_tokens_of(scorer.vocabulary)
            prompt, whole = thinking.headers(turn[0], special_tokens, turn[2])
            lead = " " * (whole == prompt + " ")
            labels = tuple(label if label[0].isspace() else lead + label for label in labels)
        self._labels = inputs.labels(scorer.vocabulary, labels)

    def score_rows(
        self, contents: Sequence[Content], on_tokens: Callable[[int], object] = int
    ) -> Iterator[tuple[int, Scoring]]:
        """Yields each row's index and result as soon as it is known."""
        left = dict(enumerate(contents))
        for place, content in enumerate(contents):
            if isinstance(content, InputError):
                yield place, self._assignment.failed(left.pop(place), content)
        try:
            for place, scoring in self._classified(dict(left)):
                del left[place]
                yield place, scoring
        except ScorerError as error:
            if isinstance(error, Unavailable | Unsupported) and not isinstance(error, Crashed):
                raise
            for place, content in left.items():  # each alone, to find the row that is to blame
                if len(contents) == 1:
                    yield place, self._assignment.failed(content, error)
                else:
                    yield from ((place, scoring) for _, scoring in self.score_rows([content]))

    def _classified(self, contents: dict[int, Content]) -> Iterator[tuple[int, Scoring]]:
        scorer, assignment, pipeline = self._scorer, self._assignment, self._scorer.pipeline()
        pipeline.keeps_going, pipeline.ranks = True, False
        places, rows = [], []
        for place, content in contents.items():
            row = dict(succeeded(content)[0])
            try:
                for name in assignment.image_variables:
                    row[name] = "".join(pipeline.marker(part["image"]) for part in row[name])
            except InputError as error:
                yield place, assignment.failed(content, error)
            else:
                places.append(place)
                rows.append(row)
        stream = scorer.loop.run(pipeline.classify(self._form, rows, self._labels))
        with closing(scorer.loop.read(stream)) as arriving:
            for index, answer in arriving:
                scorer.warn_of_loading()
                content = contents[places[index]]
                if isinstance(answer, ScorerError):
                    yield places[index], assignment.failed(content, answer)
                    continue
                _, shares, mass = astuple(LabelScores.of(answer))
                best = assignment.names[shares.index(max(shares))]
                values = best, max(shares), mass, *shares, None
                columns = dict(zip(assignment.added, values, strict=True))
                yield places[index], Scoring(columns, [], digest_of(content))
