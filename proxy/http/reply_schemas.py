"""The replies, as /scoreproxy/openapi.json describes them.

The routes write their JSON directly, which is much faster than through these models. A test holds
real replies against the description. A reply may have more fields, such as llama-server's own.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel

from proxy.http.schemas import about


def _said(description: str) -> Any:
    return Field(description=description)


class Error(BaseModel):
    message: str = _said("The cause and the cure.")
    type: str
    param: str | None = about(None, "The field at fault, such as `items.7`.")
    code: int


class ErrorReply(BaseModel):
    error: Error


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = 0
    total_tokens: int = 0
    prompt_tokens_details: dict[str, int] = about({}, "Holds `cached_tokens`.")


class _Scored(BaseModel):
    model: str
    system_fingerprint: str = _said("Differs between models or settings that score differently.")
    usage: Usage


class Alternative(BaseModel):
    id: int | None = _said("Null if the token cannot be known.")
    token: str
    bytes: list[int]
    logprob: float | None = _said("Null if the score cannot be known.")


class Entry(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(BaseModel):
    """Each array has a value for each token."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = about([], "The token, then the top k.")
    text_offset: list[int] = about([], "Where each token starts, in code points.")
    text_end: list[int] = about([], "Where each token ends. Only on /scoreproxy/score.")
    entropy: list[float] = about([], "Only with `moments`.")
    variance: list[float] = about([], "Only with `moments`.")
    content: list[Entry] = about([], "Of generated tokens, on chat or without `echo`.")


class Ranked(BaseModel):
    logprob: float
    rank: int | None = _said("1 for the likeliest token. The server engine knows the top 20.")
    decoded_token: str


class _AboutPrompt(BaseModel):
    prompt_logprobs: list[dict[str, Ranked] | None] = about([], "By id, the actual token first.")
    prompt_token_id_logprobs: str = about("", "A float32 matrix in NumPy's format, as Base64.")
    prompt_token_ids: list[int] = []


class _Choice(BaseModel):
    index: int
    finish_reason: str | None
    logprobs: Logprobs | None = None
    token_ids: list[int | None] = []


class CompletionChoice(_Choice, _AboutPrompt):
    text: str


class CompletionReply(_Scored):
    choices: list[CompletionChoice]


class Option(BaseModel):
    value: Any
    probability: float | None = _said("Among the options.")


class FieldLogprob(BaseModel):
    path: str = _said("A JSON Pointer into the answer.")
    value: Any
    logprob: float | None = _said("Of the value, with the character that ends it.")
    mass: float | None = about(None, "The probability of all the options together.")
    options: list[Option] = about([], "Only for an enum, a constant or a boolean.")


class ChatChoice(_Choice):
    message: dict[str, Any]
    field_logprobs: list[FieldLogprob] = about([], "In a stream, beside the `finish_reason`.")


class ChatReply(_Scored, _AboutPrompt):
    choices: list[ChatChoice]


class ResponseReply(BaseModel):
    status: str
    output: list[dict[str, Any]] = _said("Each `output_text` part has its `logprobs`.")


class Score(BaseModel):
    logprob: float
    is_greedy: bool
    n_tokens: int
    truncated: bool = about(False, "Only with `truncate_prompt_tokens`.")
    logprobs: Logprobs | None = None


class ScoreReply(_Scored):
    results: list[list[Score]] = _said("For each item, a score for each continuation.")


class LabelScores(BaseModel):
    logprobs: list[float] = _said("In the whole vocabulary.")
    probabilities: list[float] = _said("Among the labels.")
    mass: float = _said("The probability of all the labels together.")


class LabelsReply(_Scored):
    results: list[LabelScores]


class ItemScore(BaseModel):
    index: int
    score: float = _said("The first label's probability.")
    label_mass: float


class GenerativeScoringReply(_Scored):
    data: list[ItemScore]


class SglangScoreReply(_Scored):
    scores: list[list[float]] = _said("For each item, each label's probability.")
    token_logprobs: list[list[float]] | None
    label_mass: list[float]


class _Ranking(BaseModel):
    index: int
    label_mass: float | None = about(None, "Absent if llama-server answers.")
    truncated: bool = about(False, "Only if the request allows a cut.")


class Relevance(_Ranking):
    relevance_score: float
    document: dict[str, str] = {}


class TeiRank(_Ranking):
    score: float
    text: str = ""


class Reranked(BaseModel):
    results: list[Relevance] = _said("Best first.")
    usage: Usage


class RerankReply(RootModel[Reranked | list[TeiRank]]):
    pass


class TypedAnswer(BaseModel):
    type: Literal["choice", "score", "noul"]
    choice: str = ""
    score: float = about(0, "The expected level.")
    noul: float = about(0, "The probability of true.")
    probabilities: dict[str, float] = {}
    legend: dict[str, str] = {}
    confidence: float = about(0, "0 for an even spread, and 1 for certainty.")
    label_mass: float | None = None


class SystemOneReply(BaseModel):
    answers: dict[str, TypedAnswer]


class TokenizerInfo(BaseModel):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None = _said("llama-server's, which is ChatML for a model with none.")
    model_chat_template: str | None = _said("Null for a model with none.")


class TokenizeReply(BaseModel):
    tokens: list[int]
    count: int = 0
    max_model_len: int = 0


class DetokenizeReply(BaseModel):
    content: str = _said("As llama-server gives it.")
    prompt: str = about("", "The inverse of /tokenize.")


class Status(BaseModel):
    """Of the model that was last used, or that the URL names."""

    model: str | None
    model_path: str | None
    max_model_len: int | None
    engine: str | None
    repeatable: bool | None = _said("Whether the same request gives the same bits.")
    settings: dict[str, Any] | None = _said("Those that change this model's scores.")
    settings_source: str | None = _said("How llama-server's settings were learned.")
    upstream: Literal["up", "loading", "down", "frozen"] | None
    fim: dict[str, Any] | None = _said("The FIM `tokens` by role, and their `order`.")
    gpu_layers: int | None
    devices: list[Any] | None
    scorer_pid: int | None
    scorer_restarts: int
    scorer_memory_bytes: int = _said("Resident, with mapped weights and without GPU memory.")
    tokens_requested: int
    tokens_cached: int
    tokens_decoded: int
    cache_bytes: int
    queue_depth: int = _said("The requests that wait for a scorer.")


class Health(BaseModel):
    status: str


class Models(BaseModel):
    data: list[dict[str, Any]] = _said("Without an upstream, the model has `max_model_len`.")
