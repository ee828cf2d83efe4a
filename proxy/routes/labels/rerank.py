"""/v1/rerank with a causal model, which llama-server can only do with a classifier head."""

from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.errors import ApiError, json_response
from proxy.http.pacing import paced
from proxy.http.rerank_schemas import RerankRequest
from proxy.http.schemas import ModelRequest
from proxy.routes.exchange import Exchange
from proxy.routes.labels import answering
from scorer.errors import Unscorable
from scorer.text import reranking

_NOT_SET_UP = (
    "to rerank with a causal model, set scoreproxy's rerank.template and rerank.labels. "
    "llama-server's --reranking is only for a model with a classifier head"
)


async def rerank(exchange: Exchange) -> web.StreamResponse:
    settings = exchange.state.settings.rerank
    if exchange.path == "/v2/rerank":  # Cohere's name, which llama-server lacks
        exchange.redirect("/v1/rerank")
    if not settings.source:
        if theirs := await exchange.relay_if_supported():
            return theirs
        await exchange.admit()
        raise ApiError(501, _NOT_SET_UP)
    if exchange.state.upstream and not await _predicts_tokens(exchange):
        return await exchange.relay()

    request = await exchange.parse(RerankRequest)
    field, documents = (
        ("texts", request.texts) if request.texts else ("documents", request.documents)
    )
    assert documents
    answering.check_size(exchange, field, len(documents), len(settings.labels))
    binding = await exchange.bind(request)
    with answering.naming(exchange, field, cure=" max_tokens_per_doc would cut a document to fit."):
        asked = reranking.RerankQuery(request.query, documents, request.variables, request.cuts)
        given = binding.framing, settings.source, settings.labels, asked
        plans, truncated = await binding.model.apply(reranking.plan, *given)
    answers = await answering.answer(binding, plans)
    scores = [float(answer.among_labels()[0]) async for answer in paced(answers)]

    results: list[Json] = []
    async for index in paced(sorted(range(len(scores)), key=lambda n: -scores[n])[: request.top_n]):
        result: Json = {
            "index": index,
            "score" if request.texts else "relevance_score": scores[index],
        }
        results.append(result := result | {"label_mass": answers[index].mass})
        if request.cuts.prompt:
            result["truncated"] = truncated[index]
        if request.texts and request.return_text:
            result["text"] = documents[index]
        if request.documents and request.return_documents:
            result["document"] = {"text": documents[index]}
    if request.texts:
        return json_response(results)
    reply = {"object": "list", "usage": answering.usage(plans), "results": results}
    return json_response(await binding.identity() | reply)


async def _predicts_tokens(exchange: Exchange) -> bool:
    """llama-server cannot be asked. With --reranking it gives numbers even without a head."""
    try:
        binding = await exchange.bind(await exchange.parse(ModelRequest))
        await binding.served.choose_engine(binding.caller, binding.asleep)
        await binding.served.model.load()
    except Unscorable:
        return False
    return True
