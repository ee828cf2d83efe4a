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

from proxy.http.schemas import Count, Fields, ScoringRequest, TextOrIds


def _refused(reason: str) -> Any:
    """The type of a field that must not be set, since ignoring it would change the answer."""

    def refuse(value: object) -> None:
        if value:
            raise ValueError(reason)

    return PlainValidator(refuse)


def _not_empty(value: Any) -> Any:
    if not value:
        raise ValueError("must not be empty")
    return value


def _label_id(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    shown = json.dumps(value, ensure_ascii=False)[:60]
    raise ValueError(
        f"the label {shown} is not one token id. /scoreproxy/score takes labels of text or of "
        "several tokens, as continuations"
    )


def _document(value: Any) -> str:
    if isinstance(value, dict):
        if any(value.get(name) for name in ("image", "video")):
            raise ValueError("images and video cannot be scored")
        value = value.get("text")
        if isinstance(value, list) and set(map(type, value)) <= {str}:
            value = "".join(value)
    if not isinstance(value, str):
        raise ValueError("expected a string, or an object with text")
    return value


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=list)


NotEmpty = AfterValidator(_not_empty)
LabelIds = Annotated[list[Annotated[int, PlainValidator(_label_id)]], NotEmpty]
Document = Annotated[str, PlainValidator(_document)]
AnyJson = Annotated[str, PlainValidator(_as_text)]
_NOT_HERE = _refused("scoreproxy does not support this field")


class LabelRequest(ScoringRequest):
    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _cuts_nothing(cls, value: int | None) -> None:
        raise ValueError("it would cut off the question that the labels answer; shorten the text")

    @property
    def needs_scorer(self) -> bool:
        return True


class ItemsRequest(LabelRequest):
    query: TextOrIds = ""
    items: Annotated[list[TextOrIds], NotEmpty]
    item_first: bool = False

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
                "/scoreproxy/score takes labels of several tokens, as continuations"
            )
        return self


class RerankRequest(LabelRequest):
    query: Document
    documents: Annotated[list[Document], NotEmpty] | None = None
    texts: Annotated[list[Document], NotEmpty] | None = None  # the form of Hugging Face's TEI
    top_n: Count | None = None
    return_documents: bool = False
    return_text: bool = False
    raw_scores: Annotated[None, _NOT_HERE] = None
    instruction: Annotated[None, _refused("put the instruction in rerank.template")] = None

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("give either documents or texts")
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


class SystemOneRequest(LabelRequest):
    state: Annotated[AnyJson, BeforeValidator(_without_media)]
    questions: Annotated[
        dict[str, Annotated[SystemOneQuestion, Field(discriminator="type")]], NotEmpty
    ]
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    files: Annotated[None, _refused(_MEDIA)] = None
    images: Annotated[None, _refused(_MEDIA)] = None
