"""The requests of the routes that read a few labels after each prompt."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from proxy.http.schemas import Fields, ScoringRequest, TextOrIds, about, source, text_and_images
from scorer.text.prompts import Source
from scorer.text.templates import Chat


def refused(reason: str) -> Any:
    """The type of a field that must not be set, since ignoring it would change the answer."""

    def refuse(value: object) -> None:
        if value:
            raise ValueError(reason)

    return PlainValidator(refuse, json_schema_input_type=None)


def _not_empty(value: Any) -> Any:
    if not value:
        raise ValueError("must not be empty")
    return value


def _label_id(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    shown = json.dumps(value, ensure_ascii=False)[:60]
    raise ValueError(
        f"the label {shown} is not one token id. /scoreproxy/labels takes labels of text or of "
        "several tokens"
    )


def _prompt(value: Any) -> Source | Chat:
    if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
        return Chat(text_and_images(value))
    try:
        return source(value)
    except ValueError:
        raise ValueError("expected a string, a list of token ids, or a list of messages") from None


def _label(value: Any) -> Source:
    return source([value] if type(value) in (int, float) else value)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=list)


NotEmpty = AfterValidator(_not_empty)
LabelIds = Annotated[
    list[Annotated[int, PlainValidator(_label_id, json_schema_input_type=int)]], NotEmpty
]
_PROMPT = PlainValidator(_prompt, json_schema_input_type=str | list[int] | list[dict[str, Any]])
_LABEL = PlainValidator(_label, json_schema_input_type=str | int | list[int])
AnyJson = Annotated[str, PlainValidator(_as_text)]
_NOT_HERE = refused("scoreproxy does not support this field")


# Clients add these for their own bookkeeping, and no score depends on them.
_HARMLESS = {"cache_salt", "metadata", "priority", "request_id", "rid", "user"}


class LabelRequest(ScoringRequest):
    model_config = ConfigDict(extra="forbid")  # a field that we ignored could be meant for a score

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        unknown = fields.keys() - cls.model_fields.keys()
        idle = {name for name in unknown if name in _HARMLESS or fields[name] in ([], {}, "")}
        return {name: value for name, value in fields.items() if name not in idle}

    @property
    def needs_scorer(self) -> bool:
        return True


class _UncutRequest(LabelRequest):
    truncate_prompt_tokens: Annotated[
        None, refused("it would cut off the question that the labels answer; shorten the text")
    ] = None


class LabelsRequest(_UncutRequest):
    prompts: Annotated[list[Annotated[Source | Chat, _PROMPT]], NotEmpty]
    labels: Annotated[list[Annotated[Source, _LABEL]], NotEmpty]
    chat_template_kwargs: dict[str, Any] = about({}, "The chat template's variables.")


class ItemsRequest(_UncutRequest):
    query: TextOrIds = ""
    items: Annotated[list[TextOrIds], NotEmpty]
    item_first: bool = about(False, "Puts each item before the query.")

    @field_validator("items", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class GenerativeScoringRequest(ItemsRequest):
    label_token_ids: LabelIds
    apply_softmax: bool = True


class SglangScoreRequest(ItemsRequest):
    label_token_ids: LabelIds
    apply_softmax: bool = False
    temperature: Annotated[float, Field(gt=0)] = 1.0
    return_token_logprobs: bool = False
    query_embed_overrides: Annotated[None, _NOT_HERE] = None
    item_embed_overrides: Annotated[None, _NOT_HERE] = None
    score_extraction_token: Annotated[None, _NOT_HERE] = None
    embed_override_token_id: Annotated[None, _NOT_HERE] = None
    return_pooled_hidden_states: Annotated[None, _NOT_HERE] = None

    @field_validator("temperature")
    @classmethod
    def _has_an_effect(cls, value: float, others: ValidationInfo) -> float:
        if value != 1 and not others.data.get("apply_softmax"):
            raise ValueError("it applies only among the labels, so set apply_softmax too")
        return value


class SglangItemLabelsRequest(SglangScoreRequest):
    """The form with a list of labels for each item."""

    label_token_ids: list[LabelIds]  # type: ignore[assignment]

    @model_validator(mode="after")
    def _one_list_each(self) -> Self:
        if len(self.label_token_ids) != len(self.items):
            raise ValueError(
                "label_token_ids must be one list of ids, or one list for each item. "
                "/scoreproxy/labels takes labels of several tokens"
            )
        return self


class _Question(Fields):
    model_config = ConfigDict(extra="forbid")  # a misspelt key would ask another question

    instructions: AnyJson = ""


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    criteria: Annotated[dict[str, AnyJson], Field(max_length=255), NotEmpty]


class ScoreQuestion(_Question):
    type: Literal["score"]
    criteria: Annotated[list[AnyJson], Field(min_length=2, max_length=10)]


class NoulQuestion(_Question):
    """The API's name for a question whose answer is true or false."""

    type: Literal["noul"]
    criteria: dict[Literal["true", "false"], AnyJson] | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not any(text.strip() for text in (self.instructions, *(self.criteria or {}).values())):
            raise ValueError("a noul question needs instructions or criteria")
        return self


SystemOneQuestion = ChoiceQuestion | ScoreQuestion | NoulQuestion
_MEDIA = "images and audio need a decision model that llama-server runs itself"


def _without_media(state: Any) -> Any:
    messages = state.get("messages") if isinstance(state, dict) else state
    if isinstance(messages, list):
        lists = (m.get("content") for m in messages if isinstance(m, dict))
        parts = (p for parts in lists if isinstance(parts, list) for p in parts)
        if any(
            isinstance(p, dict) and p.get("type") in ("image_url", "input_audio") for p in parts
        ):
            raise ValueError(_MEDIA)
    return state


class SystemOneRequest(_UncutRequest):
    state: Annotated[AnyJson, BeforeValidator(_without_media)]
    questions: Annotated[
        dict[str, Annotated[SystemOneQuestion, Field(discriminator="type")]], NotEmpty
    ]
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    files: Annotated[None, refused(_MEDIA)] = None
    images: Annotated[None, refused(_MEDIA)] = None
