"""LiteLLM's rerank client, with the example of docs/labels.md."""

import ast

import pytest

from support import models, peers, servers

pytestmark = pytest.mark.peers


def test_litellm_reranks_through_the_proxy(tmp_path):
    settings = {"rerank_template": peers.ROOT / "deploy" / "qwen3-reranker.jinja"}
    with servers.pair(models.path("tiny"), rerank_labels="yes,no", **settings) as proxy:
        code = peers.documented("labels.md", "Reranking")[-1]
        (tmp_path / "example.py").write_text(code.replace("http://127.0.0.1:8081", proxy.url))
        done = peers.run(
            "litellm", "python example.py", tmp_path, LITELLM_LOCAL_MODEL_COST_MAP="True"
        )
        direct = proxy.ask(
            "/v1/rerank", query="Which animal flies?", documents=["A trout.", "An owl."]
        )
    expected = [(result["index"], result["relevance_score"]) for result in direct["results"]]
    assert ast.literal_eval(done.stdout.splitlines()[-1]) == expected
