"""GET /scoreproxy/openapi.json, made from the models that validate the requests."""

import functools
from importlib.metadata import version
from typing import NamedTuple

import orjson
from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from proxy.http import label_schemas as labels
from proxy.http import reply_schemas as replies
from proxy.http import schemas
from proxy.http.bodies import Json
from proxy.http.rerank_schemas import RerankRequest
from proxy.routes.exchange import Exchange
from proxy.routes.monitoring import admit_observer
from proxy.routes.responses.request import ResponsesRequest
from proxy.routes.structured import Constraints
from scorer.tasks import in_thread

Model = type[BaseModel]


class Operation(NamedTuple):
    """The first path is its usual name. A body must fit all of `request`."""

    paths: tuple[str, ...]
    summary: str
    request: tuple[Model, ...]  # empty for a GET
    reply: Model | str  # or a media type
    streams: bool = False


class _SglangRequest(labels.SglangScoreRequest):
    """`label_token_ids` is one list, or a list for each item."""

    label_token_ids: labels.LabelIds | list[labels.LabelIds]  # type: ignore[assignment]


OPERATIONS = [
    Operation(
        ("/scoreproxy/score",),
        "The log-likelihood of each continuation or text",
        (schemas.ScoreRequest,),
        replies.ScoreReply,
    ),
    Operation(
        ("/scoreproxy/labels",),
        "The probabilities of a few labels after each prompt",
        (labels.LabelsRequest,),
        replies.LabelsReply,
    ),
    Operation(
        ("/v1/completions",),
        "A completion, with the scores of its prompt and its tokens",
        (schemas.CompletionRequest, Constraints),
        replies.CompletionReply,
        streams=True,
    ),
    Operation(
        ("/v1/chat/completions", "/chat/completions"),
        "A chat, with the scores of its prompt, its tokens and its JSON answer's values",
        (schemas.ChatRequest, Constraints),
        replies.ChatReply,
        streams=True,
    ),
    Operation(
        ("/v1/responses", "/responses"),
        "A Response, with the scores of its text",
        (ResponsesRequest, Constraints),
        replies.ResponseReply,
        streams=True,
    ),
    Operation(
        ("/generative_scoring",),
        "vLLM's scores of token ids after a query and each item",
        (labels.GenerativeScoringRequest,),
        replies.GenerativeScoringReply,
    ),
    Operation(
        ("/v1/score",),
        "SGLang's scores of token ids after a query and each item",
        (_SglangRequest,),
        replies.SglangScoreReply,
    ),
    Operation(
        ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"),
        "Documents in the order of their relevance to a query",
        (RerankRequest,),
        replies.RerankReply,
    ),
    Operation(
        ("/v1/systemone",),
        "Answers to typed questions about a state",
        (labels.SystemOneRequest,),
        replies.SystemOneReply,
    ),
    Operation(("/tokenize",), "A text's ids", (schemas.TokenizeRequest,), replies.TokenizeReply),
    Operation(("/detokenize",), "Ids' text", (schemas.DetokenizeRequest,), replies.DetokenizeReply),
    Operation(("/tokenizer_info",), "Special tokens and templates", (), replies.TokenizerInfo),
    Operation(("/v1/models", "/models"), "The served models", (), replies.Models),
    Operation(("/health", "/v1/health"), "Whether requests can be served", (), replies.Health),
    Operation(("/scoreproxy/status",), "The scorer's state and counters", (), replies.Status),
    Operation(("/scoreproxy/metrics",), "Counters for Prometheus", (), "text/plain"),
    Operation(("/scoreproxy/openapi.json",), "This description", (), "application/json"),
    Operation(("/scoreproxy/",), "A page to score, rank and generate on", (), "text/html"),
]
_ERRORS = {
    "400": "Bad input, or past a limit. An overlong prompt says `maximum context length`.",
    "401": "The API key is missing or wrong.",
    "409": "The scorer's model is not llama-server's.",
    "413": "The body is past a limit.",
    "429": "The queue is full. See `Retry-After`.",
    "500": "The model computed NaN, or llama-server failed.",
    "501": "The model cannot be scored, a setting cannot be mirrored, or there is no upstream.",
    "502": "llama-server does not answer.",
    "503": "The GGUF cannot be loaded or was written to, or a process died. See `Retry-After`.",
    "504": "llama-server took longer than a limit allows. See `Retry-After`.",
    "default": "An error of llama-server's own, unchanged.",
}


async def openapi(exchange: Exchange) -> web.Response:
    await admit_observer(exchange)
    return web.Response(body=await in_thread(document), content_type="application/json")


@functools.cache
def document() -> bytes:
    kinds = (kind for one in OPERATIONS for kind in (*one.request, one.reply))
    models: list[Model] = [kind for kind in kinds if not isinstance(kind, str)]
    models.append(replies.ErrorReply)
    links, found = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template="#/components/schemas/{model}",
    )

    def content(*kinds: Model | str) -> Json:
        if isinstance(kinds[0], str):
            return {kinds[0]: {}}
        parts = [links[kind, "validation"] for kind in kinds if not isinstance(kind, str)]
        return {"application/json": {"schema": {"allOf": parts} if parts[1:] else parts[0]}}

    def described(one: Operation) -> Json:
        answer: Json = content(one.reply) | ({"text/event-stream": {}} if one.streams else {})
        errors = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS}
        responses = {"200": {"description": one.summary, "content": answer}, **errors}
        operation = {"summary": one.summary, "responses": responses}
        if not one.request:
            return {"get": operation}
        body = {"required": True, "content": content(*one.request)}
        return {"post": operation | {"requestBody": body}}

    failure = content(replies.ErrorReply)
    about = "llama-server's other routes, and its other fields of generation, pass through."
    return orjson.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "scoreproxy", "version": version("scoreproxy"), "description": about},
            "servers": [{"url": ".."}],  # which holds under a prefix too
            "security": [{}, {"key": []}],
            "paths": {path: described(one) for one in OPERATIONS for path in one.paths},
            "components": {
                "schemas": found["$defs"],
                "responses": {
                    status: {"description": text, "content": failure}
                    for status, text in _ERRORS.items()
                },
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
        }
    )
