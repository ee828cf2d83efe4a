"""The request fields that the proxy reads. The others go to llama-server as they came."""

from array import array
from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from scorer.text.fim import ExtraFile
from scorer.text.prompts import Source
from scorer.text.templates import Chat
from scorer.work import NO_TOKEN

Count = Annotated[int, Field(ge=0, lt=2**31)]
Budget = Annotated[int, Field(ge=-1, lt=2**31)]
_MOST_PADDING = 2**22  # a small body must not make a huge matrix
_PROMPT_FORMS = "expected a string, a list of token ids, or a list of those"


def about(default: Any, description: str, **options: Any) -> Any:
    """A field with its default, and what /scoreproxy/openapi.json says about it."""
    return Field(default, description=description, **options)


def _is_ids(value: object) -> bool:
    return isinstance(value, array) or (isinstance(value, list) and set(map(type, value)) <= {int})


def _with_whole_ids(value: Any) -> Any:
    """Some languages write every number as a float."""
    if isinstance(value, list) and float in map(type, value):
        return [int(id) if type(id) is float and id.is_integer() else id for id in value]
    return value


def source(value: Any) -> Source:
    value = _with_whole_ids(value)
    if isinstance(value, str) or _is_ids(value):
        checked: Source = value
        return checked
    raise ValueError("expected a string or a list of token ids")


TextOrIds = Annotated[Source, PlainValidator(source, json_schema_input_type=str | list[int])]


def _id_rows(value: Any) -> NDArray[np.int64]:
    """One row of ids, or a matrix whose short rows are padded with -1."""
    is_matrix = isinstance(value, list) and {int, float}.isdisjoint(map(type, value))
    rows = [_with_whole_ids(row) for row in (value if is_matrix else [value])]
    if not all(map(_is_ids, rows)) or not (width := max(map(len, rows), default=0)):
        raise ValueError("expected a list of token ids, or one such list for each position")
    if len(rows) * width > _MOST_PADDING + 2 * sum(map(len, rows)):
        raise ValueError("its rows differ too much in length; pad them with -1")
    matrix = np.full((len(rows), width), NO_TOKEN, np.int64)
    try:
        for padded, row in zip(matrix, rows, strict=True):
            padded[: len(row)] = row
    except OverflowError:
        raise ValueError("a token id is outside the vocabulary") from None
    return matrix if is_matrix else matrix[0]


def _one_prompt(value: Any) -> list[Source]:
    if isinstance(value, dict) and value.keys() == {"prompt_string"}:
        value = value["prompt_string"]
    if isinstance(value, str) or _is_ids(value):
        return [value]
    if isinstance(value, list) and set(map(type, value)) <= {int, str}:
        return [part if isinstance(part, str) else [part] for part in value]
    if isinstance(value, dict) and "multimodal_data" in value:
        raise ValueError("images can be scored only in a chat's messages")
    raise ValueError(_PROMPT_FORMS)


def split_prompts(value: Any) -> list[list[Source]]:
    """Each prompt as its parts. As in llama-server, a list that holds an id is one prompt."""
    several = isinstance(value, list) and value and {int, float}.isdisjoint(map(type, value))
    return [_one_prompt(_with_whole_ids(prompt)) for prompt in (value if several else [value])]


_ID_ROWS = PlainValidator(_id_rows, json_schema_input_type=list[int] | list[list[int]])
_PROMPTS = PlainValidator(
    split_prompts, json_schema_input_type=str | list[int | str] | list[str | list[int | str]]
)


def _has_media(messages: list[dict[str, Any]], but: tuple[str, ...] = ()) -> bool:
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    parts = (part for content in lists for part in content if isinstance(part, dict))
    return any(part.get("type", "text") not in ("text", *but) for part in parts)


def text_and_images(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if _has_media(messages, but=("image_url",)):
        raise ValueError("only text and image_url parts can be scored, and no audio or video")
    return messages


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class LoraScale(Fields):
    id: int
    scale: float = Field(0, gt=-1e6, lt=1e6)


class InputExtra(Fields):
    text: str
    filename: str = "tmp"


class WithFiles(Fields):
    suffix: str | None = about(None, "The text after the middle that is generated or scored.")
    input_extra: list[InputExtra] = []

    @property
    def files(self) -> list[ExtraFile]:
        return [ExtraFile(extra.filename, extra.text) for extra in self.input_extra]


class ModelRequest(Fields):
    model: str | None = about(None, "A router's name for the model. Other servers ignore it.")
    add_special_tokens: bool = about(True, "Adds BOS if the model asks for it.")

    @property
    def needs_scorer(self) -> bool:
        """False if the scorer is used only to fill gaps, or not at all."""
        return False


class WithMessages(Fields):
    """The fields with which a request gives a chat in place of a text."""

    messages: Annotated[list[dict[str, Any]], AfterValidator(text_and_images)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = about(None, "The chat template's variables.")
    tools: list[dict[str, Any]] | None = None

    @property
    def chat_fields(self) -> dict[str, Any]:
        return self.model_dump(include={*WithMessages.model_fields}, exclude_none=True)

    @property
    def chat(self) -> Chat:
        tools = {"tools": self.tools} if self.tools else {}
        variables = (self.chat_template_kwargs or {}) | tools
        flags = self.add_generation_prompt, self.continue_final_message
        return Chat(self.messages or [], *flags, variables)


class TokenizeRequest(ModelRequest, WithMessages):
    prompt: str | None = None

    @model_validator(mode="after")
    def _one_text(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if _has_media(self.messages or []):
            raise ValueError("images and audio have no token ids")
        return self


class DetokenizeRequest(ModelRequest):
    tokens: list[int]

    @field_validator("tokens", mode="wrap")
    @classmethod
    def _may_be_packed(cls, value: object, validate: Callable[[object], object]) -> object:
        return value if isinstance(value, array) else validate(value)


class ScoringRequest(ModelRequest):
    cache_prompt: bool = about(True, "False bypasses the scorer's cache.")
    lora: list[LoraScale] = about([], "The scales of llama-server's adapters.")
    truncate_prompt_tokens: Budget | None = about(
        None, "Keeps the last k tokens; -1 keeps what fits."
    )
    return_tokens_as_token_ids: bool = about(False, "Calls every token `token_id:N`.")

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_something(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("must be at least 1, or -1 for the whole context")
        return value


def _continuation(value: Any) -> Source | dict[str, Any]:
    """Data sets of preferences keep a reply in a list of its own."""
    is_listed = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    if isinstance(message := value[0] if is_listed else value, dict):
        return message
    try:
        return source(value)
    except ValueError:
        raise ValueError("expected a string, a list of token ids, or one message") from None


_CONTINUATION = PlainValidator(
    _continuation, json_schema_input_type=str | list[int] | dict[str, Any] | list[dict[str, Any]]
)


class ScoreItem(WithFiles, WithMessages):
    """A context or messages with their continuations, or else a whole text."""

    model_config = ConfigDict(extra="forbid")

    context: TextOrIds = ""
    continuations: list[Annotated[Source | dict[str, Any], _CONTINUATION]] = about(
        [], "Texts, lists of ids, or after `messages` replies."
    )
    text: TextOrIds | None = about(None, "A text of any length, which is scored whole.")

    @model_validator(mode="after")
    def _one_context(self) -> Self:
        if self.text is not None:
            for other in self.model_fields_set - {"text"}:
                raise ValueError(f"text is scored whole, so it cannot be combined with {other}")
            return self
        if "continuations" not in self.model_fields_set:
            raise ValueError("give continuations, or a whole text")
        if ("context" in self.model_fields_set) == (self.messages is not None):
            raise ValueError("give either context or messages")
        if self.messages is None and self.chat_fields:
            raise ValueError(f"{next(iter(self.chat_fields))} applies only to messages")
        if self.messages is not None and self.suffix is not None:
            raise ValueError("a chat has no middle, so suffix cannot be combined with messages")
        if dict in map(type, self.continuations):
            if self.messages is None:
                raise ValueError("a reply follows messages, and not a context")
            if self.continue_final_message or self.add_generation_prompt is False:
                raise ValueError("a reply is a new turn, so the messages must end in its prompt")
        return self


class ScoreRequest(ScoringRequest):
    model_config = ConfigDict(extra="forbid")

    items: list[ScoreItem]
    logprobs: Count | None = None
    moments: bool = about(False, "Adds each position's `entropy` and `variance`.")
    window: Count | None = about(None, "The tokens of a `text` that are fed at once.")
    stride: Count | None = about(None, "The tokens that each later window scores.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.moments:
            self.logprobs = self.logprobs or 0
        has_text = any(item.text is not None for item in self.items)
        if self.items and not has_text and (self.window, self.stride) != (None, None):
            raise ValueError("window and stride apply only to items with a text")
        if has_text and self.truncate_prompt_tokens:
            raise ValueError("a text is scored in windows, so it takes no truncate_prompt_tokens")
        return self

    @property
    def needs_scorer(self) -> bool:
        return True


class StreamOptions(Fields):
    include_usage: bool | None = None


class GeneratingRequest(ScoringRequest):
    n_predict: Budget | None = None
    max_completion_tokens: Budget | None = None
    max_tokens: Budget | None = None
    n: Annotated[int, Field(ge=1)] = 1
    n_cmpl: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    stop: list[str] = []
    stream: bool = False
    prompt_logprobs: Budget | None = about(None, "Scores the prompt, with this many alternatives.")
    logprob_token_ids: list[Count] = about([], "Ids to score at each generated position.")
    prompt_logprob_token_ids: Annotated[NDArray[np.int64], _ID_ROWS] | None = about(
        None, "Ids to score at each position of the prompt: one list, or a list for each position."
    )
    prompt_logprob_start: Count = 0
    post_sampling_probs: bool = False
    return_token_ids: bool = about(False, "Adds `prompt_token_ids` and `token_ids`.")

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, value: object) -> object:
        return [value] if isinstance(value, str) and value else value

    @model_validator(mode="after")
    def _resolve_aliases(self) -> Self:
        budgets = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        self.max_tokens = next((budget for budget in budgets if budget is not None), None)
        self.n = self.n_cmpl or self.n
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed; use echo with logprobs")
        if self.stream and self.prompt_logprob_token_ids is not None:
            raise ValueError("prompt_logprob_token_ids cannot be streamed")
        if self.logprob_token_ids and self.max_tokens == 0:
            raise ValueError(
                "logprob_token_ids applies to generated tokens, and max_tokens is 0; set it to 1"
            )
        if self.logprob_token_ids and self.post_sampling_probs:
            raise ValueError("logprob_token_ids gives raw scores; leave out post_sampling_probs")
        return self

    @property
    def needs_every_score(self) -> bool:
        """Whether the request must fail rather than return a null score."""
        return bool(self.logprob_token_ids)

    @property
    def needs_scorer(self) -> bool:
        return self.needs_every_score or self.asks_about_prompt

    @property
    def asks_about_prompt(self) -> bool:
        """By vLLM's fields, which do not need `echo`."""
        return self.prompt_logprobs is not None or self.prompt_logprob_token_ids is not None

    def prompt_top(self, vocabulary: int) -> int | None:
        return vocabulary if self.prompt_logprobs == -1 else self.prompt_logprobs

    def seed_of(self, sample: int) -> int | None:
        """Each sample gets the next seed, as in llama-server. -1 means none."""
        return None if self.seed in (None, -1, 2**32 - 1) else (self.seed + sample) % 2**32


class CompletionRequest(GeneratingRequest, WithFiles):
    prompt: Annotated[list[list[Source]], _PROMPTS]
    echo: bool = about(False, "Returns the prompt too, and with `logprobs` its scores.")
    logprobs: Count | None = None
    top_logprobs: Count | None = None  # as on chat
    n_probs: Count | None = None
    best_of: Annotated[int, Field(ge=1)] | None = None
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _lenient_logprobs(cls, fields: dict[str, Any]) -> dict[str, Any]:
        # One alternative, as in llama-server.
        return fields | {"logprobs": 1} if fields.get("logprobs") is True else fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.logprobs = self.n_probs or self.logprobs
        if self.top_logprobs or self.logprob_token_ids:
            self.logprobs = max(self.logprobs or 0, self.top_logprobs or 0)
        if self.max_tokens is None and (self.echo or self.asks_about_prompt):
            self.max_tokens = 16
        if self.samples < self.n:
            raise ValueError("best_of must be at least n")
        if self.samples > self.n and self.stream:
            raise ValueError("best_of above n cannot be streamed")
        if self.echo or self.asks_about_prompt:
            if self.suffix:
                raise ValueError(
                    "echo and prompt_logprobs cannot be combined with suffix; to score a middle, "
                    "send an item with a suffix to /scoreproxy/score"
                )
            self.suffix = None
        return self

    @property
    def needs_every_score(self) -> bool:
        return super().needs_every_score or self.samples > self.n

    @property
    def needs_scorer(self) -> bool:
        return super().needs_scorer or self.scores_prompt

    @property
    def samples(self) -> int:
        return self.best_of or self.n

    @property
    def scores_prompt(self) -> bool:
        return self.asks_about_prompt or (self.echo and self.logprobs is not None)


class ChatRequest(GeneratingRequest):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: Count = 20  # llama-server's default
    n_probs: Count = 0
    field_logprobs: bool = about(False, "Scores each value of a JSON answer, and its options.")
    temperature: float | None = None  # llama-server reads one below 0 as 0

    @field_validator("logprobs", mode="before")
    @classmethod
    def _is_no_count(cls, value: object) -> object:
        if isinstance(value, int | float) and value > 1:
            raise ValueError("on chat it is true or false, and top_logprobs is the number")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.n_probs and not self.logprobs:
            self.top_logprobs = self.n_probs
        is_counted = "top_logprobs" in self.model_fields_set and self.top_logprobs > 0
        self.logprobs = self.logprobs or is_counted or bool(self.logprob_token_ids)
        if self.needs_scorer or self.truncate_prompt_tokens is not None:
            text_and_images(self.messages)
        if self.has_media and self.prompt_logprob_token_ids is not None:
            raise ValueError("prompt_logprob_token_ids cannot be combined with images")
        return self

    @property
    def needs_scorer(self) -> bool:
        return super().needs_scorer or self.field_logprobs

    @property
    def has_media(self) -> bool:
        return _has_media(self.messages)

    @property
    def has_audio_or_video(self) -> bool:
        return _has_media(self.messages, but=("image_url",))
