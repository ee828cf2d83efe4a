"""What must hold on any device, for each family of models. The RPC and Vulkan tests share it."""

from support import oracle, servers
from support.replies import in_parallel
from support.texts import prompt_tree

FAMILIES = ["tiny", "sliding", "hybrid", "qwen35", "recurrent"]
CRAMPED = {"scorer_cache_size": "600 kB", "scorer_batch_size": 96, "scorer_initial_context": 1}

# libllama refuses the fifth batch. The log tells who has normalised the rows of each of the others.
_SPY = """
import itertools, sys
from scorer.llama.decoder import LlamaDecoder

def decode(self, batch, real=LlamaDecoder.decode, numbers=itertools.count(1)):
    real(self, [batch[0]._replace(token=10**6)] if next(numbers) == 5 else batch)

def rows(self, real=LlamaDecoder.rows):
    found = real(self)
    if len(found.logits):
        print("normalised on the", "host" if found.best is None else "device", file=sys.stderr)
    return found

LlamaDecoder.decode, LlamaDecoder.rows = decode, rows
"""


def spy(folder):
    return servers.preloaded(folder, _SPY, "scorer.worker.scoring")


def assert_random_trees_are_right(proxy, name):
    """The proxy must have the `CRAMPED` settings and the `spy`."""
    prompts = [ids for ids in prompt_tree(1, 20, 45) if len(ids) > 8]
    items = [{"context": ids[:-8], "continuations": [ids[-8:]]} for ids in prompts]
    results = proxy.ask("/scoreproxy/score", items=items, logprobs=0)["results"]
    for ids, (result,) in zip(prompts, results, strict=True):
        oracle.assert_close(result["logprobs"]["token_logprobs"], oracle.scores(name, ids)[-8:])
    prompts = prompt_tree(2, 20, 45)
    for ids, scores in zip(prompts, in_parallel(proxy.scores, prompts, 8), strict=True):
        oracle.assert_close(scores, oracle.scores(name, ids))
    assert proxy.log.count("on the device") > 5 and "on the host" not in proxy.log
    assert proxy.status()["cache_bytes"] <= 600_000
