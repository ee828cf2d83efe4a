"""The library's entry point."""

import inspect
import warnings
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, closing, contextmanager, nullcontext
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tqdm.auto import tqdm

from scorer.errors import InputError
from scorer.library import calls, inputs
from scorer.library.calls import Call, Starting
from scorer.library.loop import BackgroundLoop
from scorer.library.pipeline import Pipeline
from scorer.opening.opener import Lora, Path, open_model
from scorer.options import ScorerInfo
from scorer.text import prompts, thinking
from scorer.text.templates import Chat, Message
from scorer.text.vocabulary import Tokenizer

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Definition = Callable[Concatenate[Pipeline, P], Starting[T]]  # a function of `calls`


def _blocking(define: Definition[P, T]) -> Callable[Concatenate["Scorer", P], T]:
    def method(self: "Scorer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        pipeline = self.pipeline()
        call = self.loop.run(define(pipeline, *args, **kwargs))
        results = dict(self._results(pipeline, call))
        return call.finish([results[index] for index in range(call.count)])

    return _described(method, define)


def _awaitable(
    define: Definition[P, T],
) -> Callable[Concatenate["Scorer", P], Coroutine[Any, Any, T]]:
    async def method(self: "Scorer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        pipeline = self.pipeline()
        call = await self.loop.run_async(define(pipeline, *args, **kwargs))
        results = {index: result async for index, result in self._results_async(pipeline, call)}
        return call.finish([results[index] for index in range(call.count)])

    return _described(method, define, "The `async` form. Cancelling it stops its work.")


_AS_KNOWN = "Yields each item's index and result as soon as it is known."


def _iterating(
    define: Definition[P, list[T]],
) -> Callable[Concatenate["Scorer", P], Iterator[tuple[int, T]]]:
    def method(self: "Scorer", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[tuple[int, T]]:
        pipeline = self.pipeline()
        return self._results(pipeline, self.loop.run(define(pipeline, *args, **kwargs)))

    return _described(method, define, _AS_KNOWN)


def _iterating_async(
    define: Definition[P, list[T]],
) -> Callable[Concatenate["Scorer", P], AsyncIterator[tuple[int, T]]]:
    async def method(
        self: "Scorer", /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncIterator[tuple[int, T]]:
        pipeline = self.pipeline()
        call = await self.loop.run_async(define(pipeline, *args, **kwargs))
        async with aclosing(self._results_async(pipeline, call)) as results:
            async for result in results:
                yield result

    return _described(method, define, _AS_KNOWN)


def _described(method: F, define: Callable[..., Any], note: str = "") -> F:
    """Lets `help` show the arguments and the text of a call's definition."""
    pipeline, *others = inspect.signature(define).parameters.values()
    own = pipeline.replace(name="self", annotation=pipeline.empty)
    vars(method)["__signature__"] = inspect.Signature([own, *others])
    method.__name__ = define.__name__
    method.__doc__ = f"{note}\n\n{inspect.getdoc(define)}".strip()
    return method


class Scorer:
    """A GGUF, a llama-server or a Transformers model. Use it in `with`, or call `close`.

    `settings` are those of the config file's section `scorer`, such as `threads` or `gpu_layers`.
    `lora` is an adapter's path, or a scale for each of several paths. `chat_template` is Jinja
    that replaces the GGUF's own. With `lazy`, the weights are loaded when they are first needed.
    With an address, `api_key` is llama-server's key, and `name` picks a router's model.

    The members that docs/python.md does not list are for this package's own commands.
    """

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
        self.loop = BackgroundLoop(stack.aclose)
        self._close = weakref.finalize(self, self.loop.close)
        try:
            arguments = settings | {"lora": lora, "api_key": api_key, "name": name}
            opening = open_model(stack, model, add_bos, arguments)
            self.model, self.options, self.adapters = self.loop.run(opening)
            if not lazy:
                self.start_loading()  # while the tokenizer loads
            self.vocabulary = self.loop.run(self.model.vocabulary())
            self.framing = self.model.framing(self.vocabulary)
            self.chat_template = chat_template or self.vocabulary.chat_template
            if not lazy:
                self.load()
                self.warn_of_loading()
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

    def start_loading(self) -> None:
        self.loop.submit(self.model.load())

    def load(self) -> ScorerInfo:
        return self.loop.run(self.model.load())

    def unload(self) -> None:
        """Frees the weights and the cache until they are next needed."""
        self.loop.run(self.model.close())

    @property
    def path(self) -> str:
        return self.model.describe().path

    @property
    def engine(self) -> str:
        """`local` for a GGUF, `server` for an address, and `transformers` for a folder."""
        return self.model.describe().engine

    @property
    def max_length(self) -> int:
        """The most tokens that a context and its continuation may hold, BOS included."""
        return self.framing.max_length

    @property
    def fingerprint(self) -> str:
        """The HTTP routes' `system_fingerprint`. It waits until the file has been hashed."""
        return self.loop.run(self.model.fingerprint(self.vocabulary, self.adapters))

    @property
    def settings(self) -> dict[str, object]:
        """The settings that scores depend on: the cache's types, and any other that is set."""
        return self.model.effective_settings(self.vocabulary)

    @property
    def repeatable(self) -> bool | None:
        """Whether the same input gives the same bits. None until the weights have loaded."""
        return self.model.describe().repeatable

    score = _blocking(calls.score)
    score_async = _awaitable(calls.score)
    as_scored = _iterating(calls.score)
    as_scored_async = _iterating_async(calls.score)
    score_labels = _blocking(calls.score_labels)
    score_labels_async = _awaitable(calls.score_labels)
    score_tokens = _blocking(calls.score_tokens)
    score_tokens_async = _awaitable(calls.score_tokens)
    score_words = _blocking(calls.score_words)
    score_words_async = _awaitable(calls.score_words)
    perplexity = _blocking(calls.perplexity)
    perplexity_async = _awaitable(calls.perplexity)

    def tokenize(self, text: str) -> list[int]:
        """Ids with no BOS added."""
        source = inputs.string(self.vocabulary, text)
        return self.apply(prompts.encode, source)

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
        """The text that a chat is scored as. Thinking is off, unless a variable turns it on."""
        chat = Chat(messages, add_generation_prompt, continue_final_message, variables)
        return self.apply(thinking.render_one, self.chat_template, chat)

    def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a module-level function with the tokenizer, in the process that holds it."""
        return self.loop.run(self.model.apply(rule, *args, **kwargs))

    def pipeline(self) -> Pipeline:
        model = self.model, self.vocabulary, self.adapters
        return Pipeline(*model, self.framing, self.chat_template)

    def _results(self, pipeline: Pipeline, call: Call[T]) -> Iterator[tuple[int, Any]]:
        with self._receiving(pipeline, call) as take, closing(self.loop.read(call.stream)) as read:
            for index, result in read:
                yield index, take(result)

    async def _results_async(
        self, pipeline: Pipeline, call: Call[T]
    ) -> AsyncGenerator[tuple[int, Any], None]:
        with self._receiving(pipeline, call) as take:
            async with aclosing(self.loop.read_async(call.stream)) as read:
                async for index, result in read:
                    yield index, take(result)

    @contextmanager
    def _receiving(self, pipeline: Pipeline, call: Call[T]) -> Iterator[Callable[[Any], Any]]:
        """Warnings and the progress bar belong in the caller's thread, as a notebook needs them."""
        bar = tqdm(desc="Scoring", total=call.count, unit=call.unit) if call.unit else None

        def take(result: Any) -> Any:
            self.warn_of_loading()
            if bar is not None:
                bar.update()
            return call.convert(result)

        with nullcontext() if bar is None else bar:
            yield take

    def warn_of_loading(self) -> None:
        if not self._has_warned and (info := self.model.describe().info):
            self._has_warned = True
            for warning in info.warnings:
                warnings.warn(warning, stacklevel=3)
