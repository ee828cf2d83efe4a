"""The scoring calls. `Scorer` has a blocking and an `async` form of each.

A function here checks its arguments in the caller's thread, since a user's generator may belong to
that thread. It returns a coroutine, which tokenizes on the background loop and gives a `Call`.
"""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from scorer.engine.readers import StatisticsReader
from scorer.errors import InputError, ScorerError, TooLong
from scorer.library import inputs
from scorer.library.inputs import Context, Continuation, Text
from scorer.library.pipeline import Pipeline, Result, succeeded
from scorer.library.results import (
    LabelScores,
    Perplexity,
    Score,
    TokenScore,
    WordScore,
    text_tokens,
    word_scores,
    words_after,
)
from scorer.library.streams import Stream
from scorer.text import prompts, thinking, windows, words
from scorer.text.prompts import Source
from scorer.text.templates import Chat
from scorer.text.vocabulary import Vocabulary
from scorer.text.windows import Document
from scorer.work import Scored

T = TypeVar("T")

Variables = Mapping[str, Any]


@dataclass
class Call(Generic[T]):
    stream: Stream[Any]
    count: int  # of the stream's results
    unit: str | None  # of the progress bar, if there is one
    finish: Callable[[list[Any]], T]  # takes all the results, in order
    convert: Callable[[Any], Any] = lambda result: result  # is applied to each as it arrives


Starting = Coroutine[Any, Any, Call[T]]


def score(
    pipeline: Pipeline,
    pairs: Iterable[tuple[Context, Continuation]],
    *,
    top: int | None = None,
    moments: bool = False,
    truncate: bool | int = False,
    chat_template_args: Variables | None = None,
    return_exceptions: bool = False,
    progress: bool = False,
) -> Starting[list[Score | Any]]:
    """A `Score` for each continuation, in the order given.

    A continuation may be the assistant's message, which is scored with its end-of-turn token.
    With `top` or `moments`, each result holds its tokens. `truncate` cuts contexts from the left:
    to what fits, or so that a pair holds that many tokens. With `return_exceptions`, a pair's
    error takes the place of its score.
    """
    configure(pipeline, top or 0, moments)
    pipeline.framing = pipeline.framing._replace(truncate=inputs.truncation(truncate))
    pipeline.ranks = with_tokens = moments or top is not None
    pipeline.keeps_going, pipeline.refuses_omissions = return_exceptions, True
    pipeline.cure = "Shorten it, or pass truncate=True, which cuts a context from the left."
    given = _pairs(pipeline, pairs, chat_template_args)

    def convert(result: Result) -> Score | ScorerError:
        if isinstance(result, ScorerError):
            return result
        return Score.of(pipeline.vocabulary, *result, with_tokens=with_tokens)

    async def start() -> Call[list[Score | Any]]:
        stream = await pipeline.score(given)
        return Call(stream, len(given), "pair" if progress else None, list, convert)

    return start()


def score_labels(
    pipeline: Pipeline,
    prompts: Iterable[Context],
    labels: Iterable[Text | int],
    *,
    chat_template_args: Variables | None = None,
    progress: bool = False,
) -> Starting[list[LabelScores]]:
    """How likely each label is after each prompt. A label of several tokens is scored whole."""
    if isinstance(prompts, str):
        raise InputError("prompts must be a list; put a single prompt in one", "prompts")
    pipeline.ranks = False
    read, pairs = inputs.labels(pipeline.vocabulary, labels), ((p, "") for p in prompts)
    given = _pairs(pipeline, pairs, chat_template_args)

    async def start() -> Call[list[LabelScores]]:
        stream = await pipeline.score_labels(given, read)
        return Call(stream, len(given), "prompt" if progress else None, list, LabelScores.of)

    return start()


def score_tokens(
    pipeline: Pipeline,
    text: Context,
    *,
    top: int = 0,
    moments: bool = False,
    window: int | None = None,
    stride: int | None = None,
    chat_template_args: Variables | None = None,
    progress: bool = False,
) -> Starting[list[TokenScore]]:
    """A score for each token of a text, with the `top` likeliest tokens in its place.

    `moments` adds the entropy and variance of each position. With `window` or `stride`, the text
    may have any length, and is scored as `perplexity` scores it.
    """
    configure(pipeline, top, moments)
    vocabulary, model = pipeline.vocabulary, pipeline.model
    given = inputs.context(vocabulary, text, chat_template_args or {})
    is_whole = window is None and stride is None
    size = None if is_whole else inputs.window_size(pipeline.framing, window, stride)

    async def start() -> Call[list[TokenScore]]:
        source: Source
        if isinstance(given, Chat):
            source = await model.apply(thinking.render_one, pipeline.template, given)
        else:
            source = given
        if size:
            document = await model.apply(windows.document, size, source)
            return _in_windows(
                pipeline, document, progress, lambda s: text_tokens(vocabulary, document.prompt, s)
            )
        try:
            (prompt,) = await model.apply(prompts.prepare, pipeline.framing, [[source]], 0, "text")
        except TooLong as error:
            error.reason += " Pass a window, to score it in windows as perplexity() does."
            raise
        stream, unit = pipeline.score_span(prompt.span()), "window" if progress else None
        return Call(stream, 1, unit, lambda s: text_tokens(vocabulary, prompt, s), _scored)

    return start()


def score_words(
    pipeline: Pipeline,
    text: str | Sequence[str],
    *,
    context: str | None = None,
    separator: str | None = None,
    bow_correction: bool = False,
    window: int | None = None,
    stride: int | None = None,
    progress: bool = False,
) -> Starting[list[WordScore]]:
    """A score for each word. A string is split at whitespace; a list is your own words or regions.

    The first word follows `context`, as a continuation does in `score`. With no context it follows
    BOS, or else EOS, the text may have any length, and `window` and `stride` are `perplexity`'s.
    `separator` goes after the context and between a list's items. `bow_correction` gives each word
    the probability that it ends where it does, as in minicons.
    """
    configure(pipeline, bow_correction=bow_correction)
    vocabulary, segments = pipeline.vocabulary, None
    if isinstance(text, list | tuple) and all(isinstance(word, str) for word in text):
        text, segments = words.joined(text, separator)
    source = inputs.string(vocabulary, text)
    size = inputs.window_size(pipeline.framing, window, stride)

    async def as_document() -> Call[list[WordScore]]:
        document = await pipeline.model.apply(windows.document, size, source)
        document = document._replace(looks_ahead=bow_correction)
        return _in_windows(
            pipeline, document, progress, lambda s: word_scores(vocabulary, document, s, segments)
        )

    if context is None:
        return as_document()
    if window or stride or not source:
        raise InputError("after a context, the text must not be empty or have windows", "context")
    before = inputs.string(vocabulary, context)
    pair = before + words.between(before, source, separator), source
    given: list[inputs.Given] = [pair, *[look_ahead(vocabulary, pair)] * bow_correction]

    async def after_context() -> Call[list[WordScore]]:
        stream, unit = await pipeline.score(given), "pair" if progress else None
        return Call(
            stream, len(given), unit, lambda s: words_after(vocabulary, pair, s, segments), _scored
        )

    return after_context()


def look_ahead(vocabulary: Vocabulary, pair: tuple[str, str]) -> tuple[str, list[int]]:
    """Reads the position after a pair's last token. Any token would do as its continuation."""
    start = "" if pair[0].strip() else vocabulary.spelling(vocabulary.start) or ""
    return start + "".join(pair), [0]


def perplexity(
    pipeline: Pipeline,
    text: Text,
    *,
    window: int | None = None,
    stride: int | None = None,
    progress: bool = False,
) -> Starting[Perplexity]:
    """Scores every token of a text of any length once, in rolling windows.

    `window` is the number of tokens fed at once, by default the most that fit. Each window
    after the first scores `stride` tokens, by default a whole window's, as lm-eval does.
    """
    size = inputs.window_size(pipeline.framing, window, stride)
    source = inputs.source(pipeline.vocabulary, text, "text")
    pipeline.ranks = False

    async def start() -> Call[Perplexity]:
        document = await pipeline.model.apply(windows.document, size, source)
        n_bytes = sum(map(len, pipeline.vocabulary.prompt_pieces(document.scored_ids)))
        call = _in_windows(pipeline, document, progress, lambda s: Perplexity.of(s, n_bytes, *size))
        call.convert = lambda outcome: Score.of(pipeline.vocabulary, *outcome)
        return call

    return start()


def configure(
    pipeline: Pipeline, top: int = 0, moments: bool = False, bow_correction: bool = False
) -> None:
    """Sets what the pipeline reads at each position, and refuses what the engine cannot give."""
    pipeline.top = inputs.whole_number(top, "top", 0, len(pipeline.vocabulary))
    if moments or bow_correction:
        pipeline.model.describe().require_whole_rows("moments" if moments else "bow_correction")
        starts = words.starting_tokens(pipeline.vocabulary) if bow_correction else None
        pipeline.reader = StatisticsReader(moments, starts)


def _pairs(
    pipeline: Pipeline, pairs: Iterable[Any], variables: Variables | None
) -> list[inputs.Given | ScorerError]:
    return inputs.pairs(
        pipeline.vocabulary, pairs, variables or {}, pipeline.failed, pipeline.marked
    )


def _in_windows(
    pipeline: Pipeline, document: Document, progress: bool, finish: Callable[[list[Any]], T]
) -> Call[T]:
    stream = pipeline.score_windows(document.windows())
    return Call(stream, document.n_windows, "window" if progress else None, finish, _scored)


def _scored(result: Result) -> Scored:
    return succeeded(result).scored
