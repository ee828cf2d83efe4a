"""Scores rows. The command and the Ray mapper both do it here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from scorer.dataset import trl
from scorer.dataset.assignment import Columns, Content, Scoring, digest_of
from scorer.dataset.likelihoods import Likelihoods
from scorer.errors import InputError, ScorerError
from scorer.library import calls, inputs, results
from scorer.library.inputs import Given
from scorer.library.pipeline import Outcome, Pipeline, Result, succeeded
from scorer.library.results import Score, TokenScore, WordScore
from scorer.library.scorer import Scorer
from scorer.library.streams import Stream
from scorer.reader import shapes
from scorer.reader.chats import Conversation
from scorer.reader.shapes import Passage
from scorer.text import templates, windows
from scorer.text.replies import ChatReply
from scorer.text.vocabulary import Tokenizer
from scorer.text.windows import Document

# A row is read once, so the usual cache would only fill up with KV that nothing reuses. Prefixes
# that rows share need little, since the rows of a chunk are sorted.
DEFAULTS: dict[str, Any] = {"cache_size": "64 MiB"}
TOKEN_FIELDS = ("id", "text", "offset", "end", "logprob", "rank", "entropy", "variance")
WORD_FIELDS = ("text", "offset", "end", "logprob", "index")

# What one example's scores come from: a whole text, or the pairs whose scores add up to it.
Part = Document | list[Given]


@dataclass
class _Open:
    """A row that waits for results. Each of its parts has a range of a stream's indices."""

    place: int
    parts: list[Part]
    ranges: list[range] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)


class RowScorer:
    def __init__(self, scorer: Scorer, assignment: Likelihoods) -> None:
        """Refuses what this model can do for no row."""
        self._scorer, self._assignment, self._options = scorer, assignment, assignment.options
        self._vocabulary = scorer.vocabulary
        self._pipeline()
        self._size = inputs.window_size(scorer.framing, self._options.window, self._options.stride)
        if assignment.is_text:
            windows.start_token(scorer.vocabulary)
        elif assignment.is_chat:
            if not scorer.chat_template:
                is_pair = "prompt" in assignment.shape.kind
                cure = "score plain text with --no-template, or " * is_pair
                raise InputError(
                    f"rows of {assignment} are chats, and this model has no chat template, so it "
                    f"is probably a base model; {cure}name one with --settings chat_template=FILE"
                )
            templates.require(scorer.chat_template)
        elif assignment.options.no_template:
            shapes.eos_text(scorer.vocabulary)

    def score_rows(
        self, contents: Sequence[Content], on_tokens: Callable[[int], object] = int
    ) -> Iterator[tuple[int, Scoring]]:
        """Yields each row's index and result as soon as it is known."""
        if self._options.trl and not self._options.allow_quantised:
            trl.require_unquantised(self._scorer.load())
        pipeline, owners, rows = self._pipeline(), dict[int, _Open](), list[_Open]()
        for place, parts in enumerate(self._parts(pipeline, contents)):
            if isinstance(parts, ScorerError):
                yield place, self._assignment.failed(contents[place], parts)
                continue
            rows.append(row := _Open(place, parts))
            for part in parts:
                count = part.n_windows if isinstance(part, Document) else len(part)
                row.ranges.append(range(len(owners), len(owners) + count))
                owners |= dict.fromkeys(row.ranges[-1], row)
        stream = self._stream(pipeline, [part for row in rows for part in row.parts])
        rows.clear()
        with closing(self._scorer.loop.read(stream)) as arriving:
            for index, result in arriving:
                self._scorer.warn_of_loading()
                on_tokens(len(result.scored.scores) if isinstance(result, Outcome) else 0)
                row = owners.pop(index)  # so a row's results are freed with its last index
                row.results[index] = result
                if len(row.results) == sum(map(len, row.ranges)):
                    yield row.place, self._finished(pipeline, row, succeeded(contents[row.place]))

    def _pipeline(self) -> Pipeline:
        options, pipeline = self._options, self._scorer.pipeline()
        has_moments = options.tokens and self._scorer.model.describe().whole_rows
        calls.configure(pipeline, 0, has_moments, options.bow_correction)
        pipeline.framing = pipeline.framing._replace(truncate=inputs.truncation(options.truncate))
        pipeline.ranks = options.tokens
        pipeline.keeps_going, pipeline.cure = True, "--truncate cuts a context from the left."
        if options.trl:  # `trl.tokenize` puts BOS where the trainer does
            pipeline.framing, pipeline.cure = pipeline.framing._replace(bos=None), ""
        return pipeline

    def _parts(
        self, pipeline: Pipeline, contents: Sequence[Content]
    ) -> Sequence[list[Part] | ScorerError]:
        scorer, found = self._scorer, dict[int, Any](enumerate(contents))
        good = {n: own for n, own in found.items() if not isinstance(own, InputError)}
        if self._options.trl:
            is_trainers = scorer.model.describe().package == "transformers"
            setup = trl.Setup(scorer.chat_template, scorer.framing.bos, is_trainers)
            found |= scorer.loop.run(pipeline.each(_as_trl_does, [setup], good))
        elif self._assignment.is_text:
            shared = [self._size, self._options.bow_correction]
            found |= scorer.loop.run(pipeline.each(_documents, shared, good))
        else:
            for n, own in good.items():
                try:
                    found[n] = [self._pairs(pipeline, example) for example in own]
                except InputError as error:  # about an image
                    found[n] = error
        return list(found.values())

    def _pairs(self, pipeline: Pipeline, example: Passage | Conversation) -> list[Given]:
        if isinstance(example, Conversation):
            variables = {**self._options.chat_template_args, **example.variables}
            messages = pipeline.marked(example.messages)
            return [ChatReply(messages[: n + 1], variables) for n in example.scored]
        pair = self._pair(example)
        return (
            [pair, calls.look_ahead(self._vocabulary, pair)]
            if self._options.bow_correction
            else [pair]
        )

    def _pair(self, passage: Passage) -> tuple[str, str]:
        end = shapes.eos_text(self._vocabulary) if passage.ends_in_eos else ""
        return passage.context or "", passage.text.removesuffix(end) + end

    def _stream(self, pipeline: Pipeline, parts: list[Any]) -> Stream[Result]:
        if self._assignment.is_text:
            return pipeline.score_windows(chain.from_iterable(map(Document.windows, parts)))
        return self._scorer.loop.run(pipeline.score(list(chain.from_iterable(parts))))

    def _finished(self, pipeline: Pipeline, row: _Open, examples: list[Any]) -> Scoring:
        assignment, columns = self._assignment, Columns()
        for n, side in enumerate(assignment.sides):
            example = None if self._options.trl else examples[n]
            try:
                outcomes = [succeeded(row.results[index]) for index in row.ranges[n]]
                measured = self._measured(example, row.parts[n], outcomes)
            except ScorerError as error:
                return assignment.failed(
                    examples, error, side and f"{assignment.shape.scored[n]}: "
                )
            columns |= {self._options.prefix + side + m: measured[m] for m in assignment.measures}
        notes = [one.notes for one in examples if isinstance(one, Conversation)]
        notes += (pipeline.omissions.get(index, []) for index in sorted(row.results))
        columns[assignment.error_column] = None
        return Scoring(columns, [*dict.fromkeys(chain(*notes))], digest_of(examples))

    def _measured(self, example: object, part: Part, outcomes: list[Outcome]) -> Columns:
        options, vocabulary = self._options, self._vocabulary
        read = [outcome.scored for outcome in outcomes]
        own = read[: len(read) - options.bow_correction]  # the last only looks ahead
        logprob = math.fsum(scored.scores.logprob for scored in own)
        n_tokens = sum(len(scored.scores) for scored in own)
        measured: Columns = {
            "logprob": logprob,
            "logps": logprob,
            "n_tokens": n_tokens,
            "perplexity": results.perplexity_of(logprob, n_tokens),
            "truncated": any(outcome.truncated for outcome in outcomes),
        }
        tokens: list[TokenScore] = []
        words: list[WordScore] = []
        if isinstance(example, Passage) and isinstance(part, Document):
            measured["bits_per_byte"] = bits_per_byte(logprob, example.text)
            if options.has_words:
                words = results.word_scores(vocabulary, part, read, example.segments)
            if options.has_tokens:
                tokens = results.text_tokens(vocabulary, part.prompt, own)
        elif isinstance(example, Passage):
            if options.has_words:
                words = results.words_after(vocabulary, self._pair(example), read, example.segments)
            if options.has_tokens:
                tokens = results.tokens_after(vocabulary, self._pair(example), own[0])
        elif options.has_tokens:
            scores = (Score.of(vocabulary, *outcome, with_tokens=True) for outcome in outcomes)
            tokens = [token for score in scores for token in score.tokens or ()]
        return measured | {
            "tokens": [{name: getattr(token, name) for name in TOKEN_FIELDS} for token in tokens],
            "words": [{name: getattr(word, name) for name in WORD_FIELDS} for word in words],
        }


def bits_per_byte(logprob: float, text: str) -> float:
    return -logprob / math.log(2) / len(text.encode())


def _documents(
    tokenizer: Tokenizer, size: windows.Size, looks_ahead: bool, passages: list[Passage]
) -> list[Part]:
    documents = (windows.document(tokenizer, size, passage.text) for passage in passages)
    return [document._replace(looks_ahead=looks_ahead) for document in documents]


def _as_trl_does(
    tokenizer: Tokenizer, setup: trl.Setup, content: list[trl.Preference]
) -> list[Part]:
    return [[pair] for pair in trl.tokenize(tokenizer, setup, content[0])]
