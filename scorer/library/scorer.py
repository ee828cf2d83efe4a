"""The library's entry point."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import islice
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from scorer.errors import InputError, TooLong
from scorer.library import inputs, opening
from scorer.library.inputs import Context, Lora, Path, Text
from scorer.library.loop import BackgroundLoop
from scorer.library.pipeline import Pipeline
from scorer.library.results import LabelScores, Perplexity, Score, TokenScore, token_scores
from scorer.scores import Entry, Scores
from scorer.text import prompts, templates, windows
from scorer.text.batches import Pair
from scorer.text.offsets import locate_joined
from scorer.text.prompts import Source
from scorer.text.templates import Chat, Message
from scorer.work import Work

T = TypeVar("T")

_WINDOWS_AT_ONCE = 64


class Scorer:
    """A GGUF loaded for scoring, or a llama-server's URL. Use it in `with`, or call `close`.

    `settings` are those of the config file's section `scorer`, such as `threads` or `gpu_layers`.
    `lora` is an adapter's path, or a scale for each of several paths. `chat_template` is Jinja
    that replaces the GGUF's own. With `lazy`, the weights are loaded when they are first needed.
    With a URL, `api_key` is llama-server's key, and `name` picks a router's model.
    """

    _open_file = staticmethod(opening.open_file)

    def __init__(
        self,
        model: Path,
        *,
        add_bos: bool | None = None,
        lora: Lora | None = None,
        chat_template: str | None = None,
        lazy: bool = False,
        api_key: str | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self._has_warned = False
        stack = AsyncExitStack()
        self._loop = BackgroundLoop(stack.aclose)
        self._close = weakref.finalize(self, self._loop.close)
        try:
            if opening.is_url(model):
                if lora is not None:
                    raise InputError("a llama-server applies its own adapters", "lora")
                opens = opening.open_server(stack, str(model), add_bos, api_key, name, settings)
            elif api_key or name:
                raise InputError("api_key and name apply to a llama-server's URL, not to a file")
            else:
                opens = self._open_file(stack, model, add_bos, lora, settings)
            self._model, self.options, self.adapters = self._loop.run(opens)
            if not lazy:
                self._loop.submit(self._model.load())  # loads while the tokenizer does
            self.vocabulary = self._loop.run(self._model.vocabulary())
            self.framing = self._model.framing(self.vocabulary)
            self.chat_template = chat_template or self.vocabulary.chat_template
            if not lazy:
                self._load()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model, and ends the processes that hold it."""
        self._close()

    def unload(self) -> None:
        """Frees the weights and the cache until they are next needed. Tokenizing goes on."""
        self._loop.run(self._model.unload())

    @property
    def path(self) -> str:
        return self._model.path

    @property
    def engine(self) -> str:
        """`local` for a file, and `server` for a URL."""
        return self._model.engine

    @property
    def max_length(self) -> int:
        """The most tokens that a context and its continuation may hold, BOS included."""
        return self.framing.max_length

    @property
    def fingerprint(self) -> str:
        """The HTTP routes' `system_fingerprint`. It waits until the file has been hashed."""
        return self._loop.run(self._model.fingerprint(self.vocabulary, self.adapters))

    @property
    def settings(self) -> dict[str, object]:
        """The settings that scores depend on: the cache's types, and any other that is set."""
        return self._model.effective_settings(self.vocabulary)

    @property
    def repeatable(self) -> bool | None:
        """Whether the same input gives the same bits. None until the weights have loaded."""
        return self._model.capabilities.repeatable

    def score(
        self,
        pairs: Iterable[tuple[Context, Text]],
        *,
        top: int | None = None,
        truncate: bool | int = False,
        chat_template_args: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> list[Score]:
        """The log-likelihood of each continuation, in the order given.

        With `top`, each result holds its tokens, with that many alternatives. `truncate` cuts
        contexts from the left: to what fits, or so that a pair holds that many tokens.
        """
        pipeline = self._pipeline(top, truncate)
        given = inputs.pairs(self.vocabulary, pairs, chat_template_args or {})
        scored = self._scored(pipeline, pipeline.render(given, self.chat_template), top is not None)
        return _in_order(scored, len(given), "pair" if progress else None)

    def as_scored(
        self,
        pairs: Iterable[tuple[Context, Text]],
        *,
        top: int | None = None,
        truncate: bool | int = False,
        chat_template_args: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[int, Score]]:
        """As `score`, but yields each pair's index and result as soon as it is known."""
        pipeline = self._pipeline(top, truncate)
        given = inputs.pairs(self.vocabulary, pairs, chat_template_args or {})
        return self._scored(pipeline, pipeline.render(given, self.chat_template), top is not None)

    def score_labels(
        self,
        prompts: Iterable[Context],
        labels: Iterable[Text | int],
        *,
        chat_template_args: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> list[LabelScores]:
        """How likely each label is after each prompt. A label of several tokens is scored whole."""
        if isinstance(prompts, str):
            raise InputError("prompts must be a list; put a single prompt in one", "prompts")
        pipeline, read = self._pipeline(None, False), inputs.labels(self.vocabulary, labels)
        pairs = ((prompt, "") for prompt in prompts)
        given = inputs.pairs(self.vocabulary, pairs, chat_template_args or {})
        texts = [prompt for prompt, _ in pipeline.render(given, self.chat_template)]
        scored = ((n, LabelScores.of(answer)) for n, answer in pipeline.score_labels(texts, read))
        results = _in_order(scored, len(texts), "prompt" if progress else None)
        if results:
            self._load()
        return results

    def score_tokens(
        self, text: Context, *, top: int = 0, chat_template_args: Mapping[str, Any] | None = None
    ) -> list[TokenScore]:
        """A score for each token of a text, with the `top` likeliest tokens in its place."""
        top = inputs.whole_number(top, "top", 0, len(self.vocabulary))
        source = self._source(text, chat_template_args)
        with _advising("Shorten it, or use perplexity(), which scores in windows."):
            preparing = self._model.apply(prompts.prepare, self.framing, [[source]], 0, "text")
            (prompt,) = self._loop.run(preparing)
        self._load()
        work = Work([prompt.span()], top, adapters=self.adapters, bulk=True)
        (result,) = self._loop.run(self._model.score(work))
        entries = ([] if prompt.added else [Entry(prompt.ids[0])]) + result.scores.entries()
        return token_scores(self.vocabulary, entries, prompt.offsets(self.vocabulary))

    def perplexity(
        self,
        text: Text,
        *,
        window: int | None = None,
        stride: int | None = None,
        progress: bool = False,
    ) -> Perplexity:
        """Scores every token of a text of any length once, in rolling windows.

        `window` is the number of tokens fed at once, by default the most that fit. Each window
        after the first scores `stride` tokens, by default a whole window's, as lm-eval does.
        """
        longest = windows.longest_window(self.framing)
        window = inputs.whole_number(longest if window is None else window, "window", 1, longest)
        stride = inputs.whole_number(window if stride is None else stride, "stride", 1, window)
        source = inputs.source(self.vocabulary, text, "text")
        ids = self.tokenize(source) if isinstance(source, str) else list(source)
        start = windows.start_token(self.vocabulary)
        ids = ids[1:] if ids[:1] == [start] else ids  # it is context, and never scored
        if not ids:
            raise InputError("the text is empty; it must hold at least one token", "text")
        rolling = self._rolling(windows.rolling(ids, start, window, stride))
        count = windows.count(len(ids), window, stride)
        scores = _in_order(enumerate(rolling), count, "window" if progress else None)
        n_bytes = sum(map(len, self.vocabulary.prompt_pieces(ids)))
        return Perplexity.of(scores, n_bytes, window, stride)

    def tokenize(self, text: str) -> list[int]:
        """Ids with no BOS added."""
        source = inputs.source(self.vocabulary, text, "text")
        if not isinstance(source, str):
            raise InputError("the text must be a string", "text")
        return self._loop.run(self._model.apply(prompts.encode, source))

    def detokenize(self, ids: Sequence[int]) -> str:
        source = inputs.source(self.vocabulary, ids, "ids")
        if isinstance(source, str):
            raise InputError("the ids must be whole numbers", "ids")
        return self.vocabulary.prompt_text(source)

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        **variables: Any,
    ) -> str:
        """The text that a chat is scored as."""
        chat = Chat(messages, add_generation_prompt, continue_final_message, variables)
        return self._loop.run(self._model.apply(templates.render_one, self.chat_template, chat))

    def _source(self, value: Context, variables: Mapping[str, Any] | None) -> Source:
        read = inputs.context(self.vocabulary, value, {})
        if isinstance(read, Chat):
            return self.apply_chat_template(read.messages, **variables or {})
        return read

    def _load(self) -> None:
        if not self._has_warned:
            info, self._has_warned = self._loop.run(self._model.load()), True
            for warning in info.warnings:
                warnings.warn(warning, stacklevel=3)

    def _pipeline(self, top: int | None, truncate: bool | int) -> Pipeline:
        if isinstance(truncate, bool):
            kept = -1 if truncate else None
        else:
            kept = inputs.whole_number(truncate, "truncate", 1, 2**31)
        top = inputs.whole_number(top or 0, "top", 0, len(self.vocabulary))
        framing = self.framing._replace(truncate=kept)
        return Pipeline(self._loop, self._model, self.adapters, framing, top)

    def _scored(
        self, pipeline: Pipeline, pairs: Sequence[Pair], with_tokens: bool
    ) -> Iterator[tuple[int, Score]]:
        with _advising("Shorten it, or pass truncate=True, which cuts a context from the left."):
            for index, scores in pipeline.score(pairs):
                self._load()
                tokens = self._tokens(scores) if with_tokens else None
                yield index, Score(scores.logprob, scores.is_greedy, len(scores), tokens)

    def _rolling(self, cuts: Iterator[Pair]) -> Iterator[Score]:
        """Windows overlap, so all of a book's at once could take far more memory than the book."""
        pipeline = self._pipeline(None, False)
        while some := list(islice(cuts, _WINDOWS_AT_ONCE)):
            yield from (score for _, score in self._scored(pipeline, some, with_tokens=False))

    def _tokens(self, scores: Scores) -> tuple[TokenScore, ...]:
        offsets = locate_joined([self.vocabulary.pieces[token] for token in scores.tokens.tolist()])
        return tuple(token_scores(self.vocabulary, scores.entries(), offsets))


def _in_order(scored: Iterator[tuple[int, T]], count: int, unit: str | None) -> list[T]:
    """Shows a progress bar if `unit` is given."""
    results = dict(tqdm(scored, "Scoring", count, unit=unit) if unit else scored)
    return [results[index] for index in range(count)]


@contextmanager
def _advising(cure: str) -> Iterator[None]:
    try:
        yield
    except TooLong as error:
        error.reason += f" {cure}" if error.truncation_helps else ""
        raise
