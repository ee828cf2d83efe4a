"""Cohere's SDK, in both of its versions."""

import json

import pytest

from support import models, peers, servers

pytestmark = pytest.mark.peers

DOCUMENTS = ["A trout.", "An owl." + " It flies." * 1000]
PROGRAM = """
import json, sys
import cohere

url, documents = sys.argv[1], json.load(open("documents.json"))
asked = {"model": "any", "query": "Which animal flies?"}
first = cohere.Client("none", base_url=url).rerank(
    **asked, documents=[{"text": documents[0]}, "An owl."], return_documents=True
)
client = cohere.ClientV2("none", base_url=url)
second = client.rerank(**asked, documents=documents, max_tokens_per_doc=3, top_n=2)
try:
    client.rerank(**asked, documents=documents)
except cohere.BadRequestError as error:
    refusal = error.body["error"]["message"]
scores = [[[r.index, r.relevance_score] for r in reply.results] for reply in (first, second)]
print(json.dumps([*scores, sorted(r.document.text for r in first.results), refusal]))
"""


def test_both_versions_rerank_through_the_proxy(tmp_path):
    (tmp_path / "rerank.py").write_text(PROGRAM)
    (tmp_path / "documents.json").write_text(json.dumps(DOCUMENTS))
    settings = {"rerank_template": peers.ROOT / "deploy" / "qwen3-reranker.jinja"}
    with servers.pair(models.path("tiny"), rerank_labels="yes,no", **settings) as proxy:
        done = peers.run("cohere", f"python rerank.py {proxy.url}", tmp_path)
        short = ["A trout.", "An owl."]
        direct = proxy.ask("/v1/rerank", query="Which animal flies?", documents=short)["results"]
    first, second, texts, refusal = json.loads(done.stdout.splitlines()[-1])
    assert first == second == [[result["index"], result["relevance_score"]] for result in direct]
    assert texts == short and "max_tokens_per_doc" in refusal
