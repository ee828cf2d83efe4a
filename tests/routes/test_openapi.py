"""The API's description of itself, against the API."""

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis.specs.openapi import checks

from proxy.application import app
from support import models, peers, servers

SPEC = "/scoreproxy/openapi.json"
CHECKS = [checks.response_schema_conformance, checks.content_type_conformance]
CHAT = [{"role": "user", "content": "Hi"}]
SCORES = {"prompt_logprobs": 1, "prompt_logprob_token_ids": [5], "return_token_ids": True}
ITEMS = {"query": "a", "items": [" b"], "label_token_ids": [5, 6]}
QUESTIONS = {
    "a": {"type": "choice", "criteria": {"x": None, "y": "z"}},
    "b": {"type": "score", "criteria": ["x", "y"]},
    "c": {"type": "noul", "instructions": "i"},
}
GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
# Random weights never stop, and write broken UTF-8, for which llama-server gives a 500 of its own.
SHORT_TEXT = {"n_predict": 3, "logit_bias": [[278, 100]]}
# Random requests are seldom consistent, so these fill in every part of each reply.
EXAMPLES = {
    "/scoreproxy/score": {"items": [{"context": "a", "continuations": [" b"]}], "moments": True},
    "/scoreproxy/labels": {"prompts": ["a", [5], CHAT], "labels": [" b", 7, [8, 9]]},
    "/v1/completions": {"prompt": "a b", "echo": True, "logprobs": 1, "max_tokens": 2} | SCORES,
    "/v1/chat/completions": SCORES
    | {"messages": CHAT, "logprobs": True, "field_logprobs": True, "max_tokens": 30}
    | {"json_schema": {"enum": ["a", "b"]}},
    "/v1/responses": {"input": "Hi", "top_logprobs": 1, "max_output_tokens": 2},
    "/generative_scoring": ITEMS,
    "/v1/score": ITEMS | {"return_token_logprobs": True},
    "/v1/rerank": {"query": "a", "documents": ["b"], "return_documents": True, "truncate": True},
    "/rerank": {"query": "a", "texts": ["b"], "return_text": True},
    "/v1/systemone": {"state": {"a": 1}, "questions": QUESTIONS},
    "/tokenize": {"messages": CHAT},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def proxy():
    rerank = {"rerank_template": peers.ROOT / "deploy" / "qwen3-reranker.jinja"}
    with servers.pair(models.path("tiny"), "-n", 30, rerank_labels="yes,no", **rerank) as server:
        yield server


@pytest.fixture(scope="module")
def api(proxy):
    found = schemathesis.openapi.from_url(proxy.url + SPEC)
    found.validate()
    found.config.update(base_url=proxy.url)
    return found


def test_every_route_that_we_answer_is_described(proxy):
    paths = proxy.get(SPEC).json()["paths"]
    described = {(method.upper(), path) for path in paths for method in paths[path]}
    # These only refuse a field, or lead to another route.
    others = {"/completion", "/completions", "/infill", "/v1/messages", "/scoreproxy"}
    assert described == {one for one in app._ROUTES | app._ROUTES_ALONE if one[1] not in others}


def test_whole_requests_and_their_replies_fit_the_description(api, proxy):
    for path, methods in api.raw_schema["paths"].items():
        if "get" in methods:
            case = api[path]["GET"].Case()
        elif path in EXAMPLES:
            case = api[path]["POST"].Case(body=EXAMPLES[path], media_type="application/json")
            body = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            jsonschema.validate(case.body, body | {"components": api.raw_schema["components"]})
        else:
            continue
        assert case.call_and_validate(checks=CHECKS).status_code == 200, path


@pytest.mark.parametrize("path", [path for path in EXAMPLES if path != "/rerank"])
def test_random_requests_meet_no_500_and_no_reply_outside_its_schema(api, path):
    statuses = []

    @settings(max_examples=12, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(api[path]["POST"].as_strategy(), strategies.randoms(use_true_random=False))
    def run(case, random):
        # One random field in a sound request gets further than a request that is all random.
        some = random.sample(sorted(case.body), min(len(case.body), 1))
        for body in (case.body, EXAMPLES[path] | {name: case.body[name] for name in some}):
            case.body = body | (SHORT_TEXT if path in GENERATING else {})
            statuses.append((response := case.call(timeout=100)).status_code)
            assert response.status_code != 500, response.text
            case.validate_response(response, checks=CHECKS)

    run()
    assert 200 in statuses
