"""Tokenizes the inputs with the reference, and cuts them into the corpus's windows."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from scorer.commands.messages import progress_bar
from scorer.compare.inputs.corpus import Corpus, SourceChat, Sources, SourceText, Window, cut
from scorer.compare.inputs.questions import Task
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.reader import examples
from scorer.reader.files import FileLayout, InputFile
from scorer.reader.remarks import Remarks
from scorer.reader.shapes import Meaning
from scorer.scores import Ids
from scorer.text import omissions, prompts, templates, turns
from scorer.text.windows import longest_window, start_token
from scorer.work import Sampling

TEXT_CONTEXT = 512
SAMPLED_CONTEXT, _SAMPLED_WINDOWS = 256, 20
SAMPLED = "text sampled from the reference"
_QUESTIONS_CHECKED = 20  # of each task, by the tokenizer check
# Pre-tokenizers differ on digits, contractions, runs of spaces and other scripts.
_SAMPLE_TEXT = (
    "In 1987 they'd paid $12,345.67; WE'LL see (won't we?) by 03:45.\n\n"
    "def area(r):\n    return 3.14159*r**2  # m²\n\n\tnaïve café, Straße, привет, 東京へ行く, 🦔!"
)

T = TypeVar("T")
_Units = Generator[list[Window], None, None]  # the windows of each chat, or each window of a text


class Inputs(NamedTuple):
    texts: Sequence[InputFile] = ()
    chats: Sequence[InputFile] = ()
    context: int | None = None
    chunks: int | None = None  # the most units to take from each file or folder that was named
    variables: Mapping[str, Any] = {}  # for the chat template
    text_field: str | None = None
    separator: str | None = None
    layout: FileLayout = FileLayout()  # `plain` is for the texts alone
    skips_bad_rows: bool = False

    def files(self, noun: str) -> list[InputFile]:
        if noun == "chats":
            return [file._replace(layout=self.layout._replace(plain=False)) for file in self.chats]
        named = (self.text_field,) if self.text_field else ()
        return [file._replace(layout=self.layout._replace(named=named)) for file in self.texts]

    def documents(self, remarks: Remarks, most: int | None) -> Iterator[tuple[str, str]]:
        """The place and the text of each. Of a plain text, only `most` characters are read."""
        fields = {"text": self.text_field} if self.text_field else {}
        return examples.documents(remarks, Meaning(fields, separator=self.separator), most)


def read_each(
    inputs: Inputs,
    noun: str,
    units: Callable[[Remarks, int | None], Generator[T, None, None]],
    notes: list[str],
) -> Iterator[tuple[str, list[T]]]:
    """Each file's name and units, as far as --chunks allows. `noun` is "rows" or "chats"."""
    chunks, taken, unread = inputs.chunks, Counter[int](), dict[str, list[str]]()
    for file in inputs.files(noun):
        left = chunks and chunks - taken[file.argument]
        if file.is_metadata or left == 0:
            why = "describe a data set" if file.is_metadata else "lie beyond --chunks"
            unread.setdefault(why, []).append(file.name)
            continue
        remarks = Remarks(file, noun, inputs.skips_bad_rows)
        with closing(units(remarks, left)) as stream:
            count = len(found := list(islice(stream, left)))
        if not count:
            why = " ".join(remarks.sentences())
            why = why or "a text needs two tokens, and a chat needs an assistant message"
            raise InputError(f"{file.path} holds nothing to score: {why}")
        yield file.name, found
        taken[file.argument] += count
        notes += remarks.notes()
        if count == left:
            kind = ("chat" if noun == "chats" else "window") + "s" * (count > 1)
            notes.append(f"{file.name}: --chunks stops after {count:,} {kind}.")
    for why, names in unread.items():
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        notes.append(f"These files {why}, and are left out: {listed}.")


class Builder:
    def __init__(self, scorer: Scorer, inputs: Inputs) -> None:
        limit, vocabulary = scorer.max_length, scorer.vocabulary
        if inputs.context and inputs.context > limit:
            reason = f"--context {inputs.context} is over the reference's limit of {limit} tokens"
            raise InputError(reason)
        self._scorer, self._inputs, self._bos = scorer, inputs, scorer.framing.bos
        spare = [not piece or n in vocabulary.special for n, piece in enumerate(vocabulary.pieces)]
        is_replaced = scorer.chat_template != vocabulary.chat_template
        self._sources = Sources(
            max_length=limit,
            bos=self._bos,
            bos_is_set=scorer.options.add_bos is not None,
            asks_for_eos=vocabulary.asks_for_eos,
            template=None if is_replaced else vocabulary.chat_template,
            special_tokens=templates.special_tokens_of(vocabulary),
            texts=[],
            chats=[],
        )
        self.corpus = Corpus(vocabulary.pieces, spare, sources=self._sources)
        self.corpus.add_bos = self._bos is not None
        self._keep(None, _SAMPLE_TEXT, self._encode(_SAMPLE_TEXT))

    def add_files(self) -> None:
        for noun, units in (("rows", self._text_units), ("chats", self._chat_units)):
            for name, found in read_each(self._inputs, noun, units, self.corpus.notes):
                self._add(name, found)

    def add_tasks(self, tasks: Sequence[Task]) -> None:
        """A rolling task gets the longest window that its texts can fill."""
        for task in tasks:
            texts = ["".join(question.pairs()[0]) for question in task.questions]
            for text in texts[:_QUESTIONS_CHECKED]:
                self._keep(task.name, text, self._encode(text))
            if task.window:
                longest = max(len(self._encode(text)) for text in texts)
                window = min(max(longest, 1), longest_window(self._scorer.framing))
                task = task.model_copy(update={"window": window})
            self.corpus.tasks.append(task)

    def add_sample(self, label: str) -> None:
        """Lets the reference write the text. It is then tokenized as any other text would be."""
        scorer, count = self._scorer, self._inputs.chunks or _SAMPLED_WINDOWS
        context = self._inputs.context or min(SAMPLED_CONTEXT, scorer.max_length)
        banned = {*np.flatnonzero(self.corpus.spare).tolist(), *scorer.vocabulary.end_tokens}
        length = context - 1
        with progress_bar(f"{label}, sampling", "token", count * length) as progress:
            start = start_token(scorer.vocabulary)
            sample = Sampling(start, count, length, tuple(sorted(banned)), scorer.adapters)
            drawn = scorer.loop.run(scorer.model.sample(sample, progress.update))
        texts = (scorer.detokenize(ids).replace("\0", "") for ids in drawn)
        windows = [window for text in texts for window in self._cut(SAMPLED, text, context, 1)]
        if not self._add(SAMPLED, ([window] for window in windows)):
            raise InputError("the reference wrote too little to score; raise --context")
        self.corpus.notes.append(
            "No text was given, so the reference wrote its own, at temperature 1. Perplexity on it "
            "favours the reference. For the figures on your kind of text, give --text or --chats."
        )

    def _add(self, name: str, units: Iterable[list[Window]]) -> int:
        """Returns the number of units."""
        corpus, count = self.corpus, 0
        first = corpus.windows[-1].unit + 1 if corpus.windows else 0
        for count, windows in enumerate(units, 1):
            place = {"file": len(corpus.files), "unit": first + count - 1}
            corpus.windows += [Window(w.tokens, w.scored, **place) for w in windows]
        corpus.files.append(name)
        return count

    def _text_units(self, remarks: Remarks, left: int | None) -> _Units:
        inputs, vocabulary = self._inputs, self._scorer.vocabulary
        context = inputs.context or min(TEXT_CONTEXT, self._scorer.max_length)
        # This many characters hold more tokens than are needed, even if each is the longest.
        most = left and (left + 1) * context * vocabulary.longest_piece
        for place, text in inputs.documents(remarks, most):
            windows = self._cut(_place(remarks, place), text, context, left)
            if place and not windows:
                remarks.count("hold a single token, which cannot be scored", place)
            left = left and left - len(windows)
            yield from ([window] for window in windows)

    def _cut(self, place: str, text: str, context: int, most: int | None) -> list[Window]:
        tokens = self._encode(text)
        windows = list(islice(cut(tokens, np.ones(len(tokens), bool), self._bos, context), most))
        if most and len(tokens) > most * context:  # only the part that is scored is kept
            text = text[: len(self._scorer.detokenize(tokens[: most * context].tolist()))]
            tokens = self._encode(text)
        self._keep(place, text, tokens)
        return windows

    def _chat_units(self, remarks: Remarks, left: int | None) -> _Units:
        scorer, template = self._scorer, self._scorer.chat_template
        context = self._inputs.context or scorer.max_length
        if not template:
            raise InputError(
                "the reference has no chat template, so it is probably a base model: use --text, "
                "or name a Jinja file as in model.gguf:chat_template=FILE"
            )
        for place, (messages, chosen, own, _) in examples.chats(remarks):
            variables = {"tools": None, **self._inputs.variables, **own}
            with remarks.checking(place):
                found = scorer.apply(turns.find, template, self._bos, messages, variables, chosen)
                answers = [messages[index] for index in chosen]
                if not answers:
                    what = "have no turn of the assistant's, and are left out"
                    remarks.count(what, f"chat {remarks.rows}")
                if any(map(omissions.is_empty, answers)):
                    remarks.count("have empty answers, of which only the end is scored", place)
                for what in found.omissions:
                    remarks.count(what, place)
                if any(len(sequence.tokens) > context for sequence in found.sequences):
                    what = "so their later windows do not see how they began"
                    remarks.count(f"are longer than {context} tokens, {what}")
                windows, where = list[Window](), _place(remarks, place)
                for tokens, scored, text, text_tokens in found.sequences:
                    windows += cut(tokens, scored, self._bos, context)
                    self._keep(where, text, text_tokens)
                if windows:
                    chat = SourceChat(place=where, messages=messages, variables=variables)
                    self._sources.chats.append(chat)
                    yield windows

    def _encode(self, text: str) -> Ids:
        return self._scorer.apply(prompts.encode_packed, text, None)

    def _keep(self, place: str | None, text: str, tokens: Ids) -> None:
        self._sources.texts.append(SourceText(place=place, text=text, length=len(tokens)))
        self.corpus.source_tokens.append(tokens)


def _place(remarks: Remarks, place: str) -> str:
    return f"{remarks.file.name}, {place}" if place else remarks.file.name
