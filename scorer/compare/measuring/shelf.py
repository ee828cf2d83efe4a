"""Checks all models, and then scores them one at a time. One that fails keeps its error.

Every model answers the tasks. Those with the first model's vocabulary also read its tokens of the
texts and chats, for KL. If some cannot, all read the texts as stretches of bytes too.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from scorer.commands.journal import Journal
from scorer.commands.messages import listed, say
from scorer.compare.inputs import building, logged, stretches
from scorer.compare.inputs.corpus import Corpus
from scorer.compare.inputs.harness import Loaded
from scorer.compare.inputs.logged import LoggedRun
from scorer.compare.inputs.models import Identity, ModelSpec
from scorer.compare.inputs.questions import ANSWER, ANY_WINDOW, Pairs, Task
from scorer.compare.measuring import answers, fit, kept, passes, reference, tokenization
from scorer.compare.measuring.reference import SavedReference
from scorer.compare.results import Array, TokenizerCheck
from scorer.errors import InputError, ScorerError
from scorer.library.scorer import Scorer
from scorer.reader import files
from scorer.text import templates
from scorer.text.task_prompts import ChatFormat

INTERRUPTED = "the run was interrupted"


class Procedure(NamedTuple):
    """What the flags say about how to score."""

    results: Path | None
    save_reference: Path | None
    overwrite: bool
    apply_chat_template: bool
    fewshot_as_multiturn: bool
    chat_template_args: dict[str, Any]


@dataclass
class Measured:
    """What one model gave. It is complete once it has an `identity` or an `error`."""

    spec: ModelSpec
    identity: Identity | None = None
    error: str | None = None
    answers: Array = field(default_factory=lambda: np.empty(0, ANSWER))  # to all tasks' pairs
    shares_tokens: bool = False  # with the reference
    tokens: Array | None = None  # a `passes.TOKEN` for each scored token of the windows
    is_served: bool = False  # so its KL is a lower bound
    tokenizer: TokenizerCheck | None = None
    has_template: bool | None = None  # None unless chat templates were asked for
    libraries: dict[str, Any] = field(default_factory=dict)  # their versions


class Shelf:
    def __init__(
        self,
        specs: Sequence[ModelSpec],
        inputs: building.Inputs,
        procedure: Procedure,
        stack: ExitStack,
    ) -> None:
        self.models = list(map(Measured, specs))
        self.tasks: list[Task] = []
        self.loaded = Loaded([], {}, [])
        self.notes: list[str] = []
        self.saved: SavedReference | None = None
        self._corpus: Corpus | None = None
        self._foreign: list[str] = []  # the models with another vocabulary
        self._first: Scorer | None = None  # stays open from its tokenizing to its scoring
        self._inputs, self._procedure, self._stack = inputs, procedure, stack

    def start_from_saved(self, saved: SavedReference, loaded: Loaded) -> None:
        first, self.saved, self._corpus = self.models[0], saved, saved.corpus
        first.identity, first.answers = saved.header.model, saved.answers
        first.libraries = saved.header.model_dump(include={"llama_cpp_python", "transformers"})
        self.loaded, self.tasks = loaded, [*saved.corpus.tasks]
        self.notes += saved.corpus.notes
        self._check_candidates(bool(saved.corpus.windows))

    def start_from_inputs(self, has_tasks: bool, load_tasks: Callable[[], Loaded]) -> None:
        first, inputs, builder = self.models[0], self._inputs, None
        if first.spec.is_logged or first.spec.is_address:
            if self._procedure.save_reference or not (has_tasks or inputs.texts):
                raise InputError(
                    f"{first.spec.name} does not give whole rows of logits, so it can be a "
                    "candidate but not the reference; name a GGUF or a Transformers model first"
                )
        else:
            with self._checking(first, is_needed=not has_tasks):
                self._first = self._stack.enter_context(first.spec.open())
        if self._first:
            builder, first.shares_tokens = building.Builder(self._first, inputs), True
            builder.add_files()
            first.libraries = passes.libraries(self._first)
        self.loaded = load_tasks()
        self.tasks = [*self.loaded.tasks]
        if builder:
            builder.add_tasks(self.tasks)
            self._corpus, self.tasks = builder.corpus, [*builder.corpus.tasks]
            builder.corpus.notes += self.loaded.notes
        self._check_candidates(bool(inputs.texts or inputs.chats or not has_tasks))
        if builder and not (has_tasks or inputs.texts or inputs.chats):
            builder.add_sample(first.spec.label)
        self.notes += builder.corpus.notes if builder else self.loaded.notes

    def score(self) -> None:
        for model in (model for model in self.models if not (model.identity or model.error)):
            try:
                self._score(model)
            except ScorerError as error:
                is_first = model is self.models[0]
                self._fail(model, error, is_needed=is_first and not self.loaded.tasks)
                if is_first:
                    self._go_on_without_a_reference()
            except KeyboardInterrupt:
                if sum(bool(model.identity) for model in self.models) < 2:
                    raise
                for other in self.models:
                    other.error = other.error or (None if other.identity else INTERRUPTED)
        if not any(model.identity for model in self.models):
            raise ScorerError(f"no model could be scored: {self.models[0].error}")

    @contextmanager
    def _checking(self, model: Measured, is_needed: bool = False) -> Iterator[None]:
        """A mistake in the command ends the run. A model that does not open costs only its row."""
        try:
            yield
        except InputError:
            raise
        except ScorerError as error:
            is_mistyped = not (
                model.spec.is_address or all(map(os.path.exists, model.spec.files()))
            )
            self._fail(model, error, is_needed or is_mistyped)

    def _fail(self, model: Measured, error: ScorerError, is_needed: bool) -> None:
        if is_needed or (model is self.models[0] and self._procedure.save_reference):
            raise error
        say(f"{model.spec.name} failed: {error}")
        model.error = str(error)

    def _check_candidates(self, has_windows: bool) -> None:
        first, *candidates = self.models
        for model in (model for model in candidates if not model.spec.is_logged):
            if reference.is_archive(model.spec.path):
                raise InputError(f"{model.spec.path} is a saved reference, which must come first")
            if model.spec.unloads and not has_windows:  # a router would load it just for this
                continue
            is_last = all(other.error for other in candidates if other is not model)
            with self._checking(model, is_last and not self.tasks), model.spec.open() as scorer:
                self._check(model, scorer, has_windows)
        if self._corpus is None:
            self._go_on_without_a_reference()
        elif self._foreign:
            differ = (
                "has another vocabulary" if len(self._foreign) == 1 else "have other vocabularies"
            )
            self._compare_bytes(f"{listed(self._foreign)} {differ} than {first.spec.name}")
        elif has_windows and candidates and not any(model.shares_tokens for model in candidates):
            self._compare_bytes(f"No other model can read the tokens of {first.spec.name}")
        for model in (model for model in self.models if model.spec.is_logged):
            self._read_logged(model)

    def _check(self, model: Measured, scorer: Scorer, has_windows: bool) -> None:
        spec, corpus = model.spec, self._corpus
        if "chat_template" in spec.own_settings and not self._procedure.apply_chat_template:
            raise InputError(f"{spec.name}: set chat_template on the reference, for its tokens")
        if corpus is None:
            return
        if difference := fit.other_vocabulary(scorer, corpus):
            if not (self.tasks or self._inputs.texts):
                cure = "only --tasks and --text can be compared across vocabularies"
                raise InputError(f"{spec.name} has another vocabulary: {difference}; {cure}")
            self._foreign.append(spec.name)
            return
        if "add_bos" in spec.own_settings and has_windows:
            raise InputError(f"{spec.name}: set add_bos on the reference, for its tokens")
        self.notes += fit.check(spec.name, scorer, corpus)
        followed: dict[str, object] = {}
        if corpus.sources and corpus.sources.bos_is_set:
            followed["add_bos"] = corpus.add_bos
        if has_windows and self.models[0].libraries["transformers"]:
            sampled = self._inputs.context or building.SAMPLED_CONTEXT
            lengths = {len(window.tokens) for window in corpus.windows} or {sampled}
            followed["longrope"] = fit.rope_side(spec.name, scorer, lengths)
        model.spec, model.shares_tokens = spec._replace(arguments=followed | spec.arguments), True

    def _go_on_without_a_reference(self) -> None:
        self._corpus = self.saved = None
        if self._inputs.texts or self._inputs.chats:
            self._compare_bytes(f"The first model, {self.models[0].spec.name}, gives no logits")

    def _compare_bytes(self, why: str) -> None:
        instead = " Texts are compared by bits per byte." * bool(self._inputs.texts)
        self.notes.append(
            f"{why}, so KL and all else that needs shared tokens is left out.{instead}"
        )
        if self._inputs.texts and not any(task.name == stretches.NAME for task in self.tasks):
            self.tasks.append(stretches.as_task(self._inputs, self.notes))

    def _read_logged(self, model: Measured) -> None:
        def prompts(task: Task, run: LoggedRun) -> list[Pairs]:
            chat = run.chat(self._procedure.chat_template_args)
            if model.has_template and not (chat.template or task.window):
                raise InputError("it ran with no chat template, and we have --apply_chat_template")
            return self._prompts(task, chat)

        model.has_template = self._procedure.apply_chat_template or None
        with files.errors_at(model.spec.source):
            if model.spec.own_settings:
                raise InputError("lm-eval's results are already scored, so they take no settings")
            if not (tasks := [task for task in self.tasks if task.name != stretches.NAME]):
                raise InputError("lm-eval's results hold only answers to tasks; give --tasks")
            run, model.answers = logged.read(model.spec.path, tasks, prompts)
        name = run.name
        if any(other.identity and other.identity.name == name for other in self.models):
            name = f"{name} #{self.models.index(model) + 1}"
        model.identity = Identity(name=name, engine=f"lm-eval {run.backend}")

    def _prompts(self, task: Task, chat: ChatFormat) -> list[Pairs]:
        if not (self._procedure.apply_chat_template and chat.template) or task.window:
            return [question.pairs() for question in task.questions]
        return self.loaded.code[task.name].as_chats(chat, self._procedure.fewshot_as_multiturn)

    def _score(self, model: Measured) -> None:
        first = self._first if model is self.models[0] else None
        opening = nullcontext(first) if first else model.spec.open()
        with opening as scorer, scorer, kept.opened(self._procedure.results, scorer) as saved:
            model.is_served = not scorer.model.describe().whole_rows
            if model.is_served and self._procedure.results:
                say(f"{model.spec.name} may change unseen, so its answers are not kept.")
            tasks, identity = self.tasks, passes.identify(model.spec, scorer, saved)
            model.libraries = passes.libraries(scorer)
            if first:
                tasks = tasks[self._score_reference(model, scorer) :]
            elif self._corpus and model.shares_tokens:
                # The first check may be hours old, and the file may have been replaced since.
                fit.check(model.spec.name, scorer, self._corpus)
                model.tokenizer = tokenization.check(scorer, self._corpus)
                if self.saved and self.saved.corpus.windows:
                    model.tokens = passes.measure(model.spec, scorer, self.saved, saved)
            found = [self._answer(model, scorer, task, saved) for task in tasks]
            model.answers, model.identity = np.concatenate([model.answers, *found]), identity

    def _score_reference(self, model: Measured, scorer: Scorer) -> int:
        """Candidates read it from a file, so that one model is loaded at a time. Returns the
        number of tasks whose answers that file holds."""
        corpus, (folder, path, overwrites, *_) = self._corpus, self._procedure
        assert corpus
        if not path:
            if not (corpus.windows and any(other.shares_tokens for other in self.models[1:])):
                return 0
            corpus, overwrites = corpus.windows_alone(), False
            if folder and (run := kept.run_of(scorer)):
                path = kept.place(folder, run._replace(input=reference.digest(corpus)), ".zip")
        stream: IO[bytes]
        if path:
            passes.save_reference(model.spec, scorer, corpus, path, overwrites)
            stream = self._stack.enter_context(path.open("rb"))
        else:  # a file with no name, so that even a kill leaves nothing behind
            stream = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            passes.scratch_reference(model.spec, scorer, corpus, stream)
        self.saved = SavedReference(stream)
        model.answers = self.saved.answers
        return len(corpus.tasks)

    def _answer(self, model: Measured, scorer: Scorer, task: Task, saved: Journal | None) -> Array:
        tokens, name = templates.special_tokens_of(scorer.vocabulary), model.spec.name
        chat = ChatFormat(scorer.chat_template, tokens, self._procedure.chat_template_args)
        model.has_template = bool(chat.template) if self._procedure.apply_chat_template else None
        asked = self._prompts(task, chat)
        if not task.window and (cut := answers.count_cut(scorer, asked)):
            limit = f"{name} takes {scorer.max_length:,} tokens at most"
            self.notes.append(f"{limit}, so {cut:,} questions of {task.name} lose their start.")
        window = task.window and (task.window if model.shares_tokens else ANY_WINDOW)
        return answers.score(f"{model.spec.label}, {task.name}", scorer, asked, window, saved)
