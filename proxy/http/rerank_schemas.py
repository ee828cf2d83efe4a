"""A rerank request, in the spellings of Jina, Cohere, vLLM, SGLang and Hugging Face's TEI."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from proxy.http.label_schemas import LabelRequest, NotEmpty, refused
from proxy.http.schemas import Budget, Count, Fields, about
from scorer.text.reranking import Cuts


class _DocumentObject(Fields):
    text: str | list[str]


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


def _lowered(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Document = Annotated[str, PlainValidator(_document, json_schema_input_type=str | _DocumentObject)]
Side = Annotated[Literal["left", "right"], BeforeValidator(_lowered)]


class RerankRequest(LabelRequest):
    """Nothing is cut unless a field asks for it. A cut never touches the template's own text."""

    query: Document
    documents: Annotated[list[Document], NotEmpty] | None = None
    texts: Annotated[list[Document], NotEmpty] | None = about(
        None, "TEI's name for `documents`. The reply is then TEI's list."
    )
    top_n: Count | None = None
    return_documents: bool = False
    return_text: bool = about(False, "TEI's name for `return_documents`.")
    instruction: str | None = about(None, "The template's variable `instruction`.")
    instruct: str | None = about(None, "SGLang's name for `instruction`.")
    chat_template_kwargs: dict[str, Any] = about({}, "Variables that the template reads.")
    max_tokens_per_doc: Count = about(0, "Cuts each document to this many tokens, or to what fits.")
    max_tokens_per_query: Count = about(0, "Cuts the query to this many tokens.")
    truncate_prompt_tokens: Budget | None = about(
        None, "Cuts each document until its prompt has this many tokens; -1 is what fits."
    )
    truncate: bool = about(False, "TEI's name for a `truncate_prompt_tokens` of -1.")
    truncation_side: Side | None = about(None, "The side that is cut off; `right` by default.")
    truncation_direction: Side | None = about(None, "TEI's name for `truncation_side`.")
    rank_fields: list[Literal["text"]] = about([], "Cohere's field. Only `text` is ranked.")
    raw_scores: Annotated[None, refused("a score is a probability among the labels")] = None
    max_chunks_per_doc: Annotated[None, refused("set max_tokens_per_doc instead")] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("give either documents or texts")
        if not all(isinstance(given, str) for given in self._instructions):
            raise ValueError("an instruction must be text")
        if len(set(self._instructions)) > 1:
            raise ValueError("the request holds two different instructions")
        if self.chat_template_kwargs.keys() & {"query", "document"}:
            raise ValueError("chat_template_kwargs cannot replace the query or the document")
        return self

    @property
    def _instructions(self) -> list[Any]:
        named = map(self.chat_template_kwargs.get, ("instruction", "instruct"))
        return [given for given in (self.instruction, self.instruct, *named) if given]

    @property
    def variables(self) -> dict[str, Any]:
        given = self.chat_template_kwargs
        others = {name: given[name] for name in given.keys() - {"instruction", "instruct"}}
        return others | ({"instruction": self._instructions[0]} if self._instructions else {})

    @property
    def cuts(self) -> Cuts:
        fits = -1 if self.truncate or self.max_tokens_per_doc else 0
        side = self.truncation_side or self.truncation_direction
        prompt = self.truncate_prompt_tokens or fits
        return Cuts(self.max_tokens_per_query, self.max_tokens_per_doc, prompt, side == "left")
