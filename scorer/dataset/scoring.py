"""Scores rows. The command and the Ray mapper both do it here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from scorer.dataset.shapes import Shape
from scorer.errors import InputError, ScorerError
from scorer.library import calls, inputs, results
from scorer.library.inputs import Given
from scorer.library.pipeline import Outcome, Pipeline, Result, succeeded
from scorer.library.results import Score, TokenScore, WordScore
from scorer.library.scorer import Scorer
from scorer.library.streams import Stream
from scorer.text import templates, windows
from scorer.text.windows import Document

# A row is read once, so the usual cache would only fill up with KV that nothing reuses. Prefixes
# that rows share need little, since the rows of a chunk are sorted.
DEFAULTS: dict[str, Any] = {"cache_size": "64 MiB"}
TOKEN_FIELDS = ("id", "text", "offset", "end", "logprob", "rank", "entropy", "variance")
WORD_FIELDS = ("text", "offset", "end", "logprob")

Row = dict[str, Any] | InputError  # the error stands for a row that could not be read


class Scoring(NamedTuple):
    columns: dict[str, Any]  # each of `Shape.added`
    notes: list[str]  # each ends a sentence that starts like "2 of 9 rows"


@dataclass
class _Open:
    """A row that waits for results. Each of its parts has a range of a stream's indices."""

    place: int
    parts: list[range]
    document: Document | None = None
    results: dict[int, Result] = field(default_factory=dict)


@dataclass
class RowScorer:
    scorer: Scorer

    def check(self, shape: Shape) -> None:
        """Refuses what this model can do for no row."""
        self._pipeline_for(shape)

    def score_rows(
        self, shape: Shape, rows: Sequence[Row], on_tokens: Callable[[int], object] = int
    ) -> Iterator[tuple[int, Scoring]]:
        """Yields each row's index and new columns as soon as they are known."""
        pipeline, parts = self._pipeline_for(shape), dict[int, Any]()
        for place, row in enumerate(rows):
            try:
                parts[place] = shape.parts(self.scorer.vocabulary, succeeded(row))
            except InputError as error:
                yield place, _failed(shape, error)
        if shape.is_text:
            size = inputs.window_size(
                self.scorer.framing, shape.options.window, shape.options.stride
            )
            texts = {place: text for place, (text,) in parts.items()}
            found = self.scorer.loop.run(pipeline.each(windows.document, [size], texts))
            yield from (
                (n, _failed(shape, e)) for n, e in found.items() if isinstance(e, ScorerError)
            )
            stream, owners = _of_documents(pipeline, shape, found)
        else:
            given, owners = _of_pairs(parts)
            stream = self.scorer.loop.run(pipeline.score(given))
        with closing(self.scorer.loop.read(stream)) as arriving:
            for index, result in arriving:
                self.scorer.warn_of_loading()
                on_tokens(len(result.scored.scores) if isinstance(result, Outcome) else 0)
                owner = owners.pop(index)  # so a row's results are freed with its last index
                owner.results[index] = result
                if len(owner.results) == sum(map(len, owner.parts)):
                    yield owner.place, self._finished(pipeline, shape, owner)

    def _pipeline_for(self, shape: Shape) -> Pipeline:
        options, pipeline = shape.options, self.scorer.pipeline()
        calls.configure(
            pipeline,
            0,
            options.tokens and self.scorer.model.describe().whole_rows,
            options.bow_correction,
        )
        pipeline.framing = self.scorer.framing._replace(
            truncate=inputs.truncation(options.truncate)
        )
        pipeline.ranks = options.tokens
        pipeline.keeps_going, pipeline.cure = True, "--truncate cuts a context from the left."
        if shape.is_text:
            windows.start_token(self.scorer.vocabulary)
            inputs.window_size(self.scorer.framing, options.window, options.stride)
        elif shape.is_chat:
            if not self.scorer.chat_template:
                cure = "score plain text with --no-template, or " * ("prompt" in shape.roles)
                raise InputError(
                    f"rows of {shape} are chats, and this model has no chat template, so it is "
                    f"probably a base model; {cure}name one with --settings chat_template=FILE"
                )
            templates.require(self.scorer.chat_template)
        return pipeline

    def _finished(self, pipeline: Pipeline, shape: Shape, row: _Open) -> Scoring:
        columns: dict[str, Any] = {}
        for side, indices in zip(shape.sides, row.parts, strict=True):
            try:
                measured = self._measured(shape, row.document, [row.results[n] for n in indices])
            except ScorerError as error:
                return _failed(shape, error, side.replace("_", ": "))
            columns |= {shape.options.prefix + side + m: measured[m] for m in shape.measures}
        notes = (pipeline.omissions.get(index, ()) for index in sorted(row.results))
        return Scoring(columns | {shape.error_column: None}, [*dict.fromkeys(chain(*notes))])

    def _measured(
        self, shape: Shape, document: Document | None, own: list[Result]
    ) -> dict[str, Any]:
        options, outcomes = shape.options, list(map(succeeded, own))
        tokens: list[TokenScore] = []
        words: list[WordScore] = []
        if document:
            read = [outcome.scored for outcome in outcomes]
            words = (
                results.word_scores(self.scorer.vocabulary, document, read)
                if options.has_words
                else []
            )
            del outcomes[len(read) - document.looks_ahead :], read[len(outcomes) :]
            if options.tokens:
                tokens = results.text_tokens(self.scorer.vocabulary, document.prompt, read)
        elif options.tokens:
            scores = (
                Score.of(self.scorer.vocabulary, *outcome, with_tokens=True) for outcome in outcomes
            )
            tokens = [token for score in scores for token in score.tokens or ()]
        logprob = math.fsum(outcome.scored.scores.logprob for outcome in outcomes)
        n_tokens = sum(len(outcome.scored.scores) for outcome in outcomes)
        return {
            "logprob": logprob,
            "n_tokens": n_tokens,
            "perplexity": results.perplexity_of(logprob, n_tokens),
            "truncated": any(outcome.truncated for outcome in outcomes),
            "tokens": [{name: getattr(token, name) for name in TOKEN_FIELDS} for token in tokens],
            "words": [{name: getattr(word, name) for name in WORD_FIELDS} for word in words],
        }


def _of_documents(
    pipeline: Pipeline, shape: Shape, found: dict[int, Document | ScorerError]
) -> tuple[Stream[Result], dict[int, _Open]]:
    documents, owners = [], dict[int, _Open]()
    for place, document in found.items():
        if isinstance(document, Document):
            documents.append(document._replace(looks_ahead=shape.options.bow_correction))
            own = range(len(owners), len(owners) + documents[-1].n_windows)
            owners |= dict.fromkeys(own, _Open(place, [own], documents[-1]))
    return pipeline.score_windows(chain.from_iterable(d.windows() for d in documents)), owners


def _of_pairs(parts: dict[int, list[list[Given]]]) -> tuple[list[Given], dict[int, _Open]]:
    given, owners = list[Given](), dict[int, _Open]()
    for place, own in parts.items():
        row = _Open(place, [])
        for pairs in own:
            row.parts.append(range(len(given), len(given) + len(pairs)))
            owners |= dict.fromkeys(row.parts[-1], row)
            given += pairs
    return given, owners


def _failed(shape: Shape, error: ScorerError, side: str = "") -> Scoring:
    reason = error.reason if isinstance(error, InputError) else str(error)
    message = (side + reason).encode(errors="backslashreplace").decode()
    return Scoring(dict.fromkeys(shape.added) | {shape.error_column: message}, [])
