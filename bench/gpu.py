"""Accuracy and repeatability on this machine's GPU, with a random model of real size."""

import argparse
import warnings
from types import SimpleNamespace

import numpy as np
import torch

from bench import models, peers, random_models
from bench.common import print_table
from scorer import Scorer
from scorer.work import Span
from support import servers
from support.replies import in_parallel
from support.texts import prompt_tree

_SCORED = 16  # the last tokens of each prompt
_FORCED = 4  # of those, how many llama-server is asked for
# The KV cache is emptied again and again, so that sequences are saved and restored.
_CRAMPED = {"initial_context": 1, "batch_size": 64, "cache_size": "300 MB"}


def expected_scores(name, prompts):
    """Transformers' in float32, and how far they move if each prompt loses its first half."""
    model = random_models.in_transformers(name)

    def scores(ids):
        tokens = torch.tensor(ids, device=random_models.DEVICE)
        with torch.no_grad():
            logits = model(tokens[None, :-1], logits_to_keep=_SCORED).logits[0]
        return logits.log_softmax(-1).gather(1, tokens[-_SCORED:, None])[:, 0].tolist()

    whole = np.array([scores(ids) for ids in prompts])
    halved = np.array([scores(ids[(len(ids) - _SCORED) // 2 :]) for ids in prompts])
    return whole, halved


def library_scores(model, prompts, one_by_one=False, **settings):
    pairs = [(ids[:-_SCORED], ids[-_SCORED:]) for ids in prompts]
    with warnings.catch_warnings(action="ignore"), Scorer(model, **settings) as scorer:
        calls = [[pair] for pair in reversed(pairs)] if one_by_one else [pairs]
        scores = [score for call in calls for score in scorer.score(call, top=0)]
    rows = [[token.logprob for token in score.tokens] for score in scores]
    return np.array(rows[::-1] if one_by_one else rows)


def uncached_scores(model, prompts):
    """With `cache_prompt: false`, first one at a time and then all at once. Also the status."""
    with servers.scorer_alone(model) as proxy:

        def score(ids):
            return proxy.scores(ids, cache_prompt=False)[-_SCORED:]

        quiet, busy = [score(ids) for ids in prompts], in_parallel(score, prompts)
        return np.array(quiet), np.array(busy), proxy.status()


def forced_scores(model, prompts):
    ends = [ids[: len(ids) - back] for ids in prompts for back in reversed(range(_FORCED))]
    workload = SimpleNamespace(spans=[Span.of(ids, len(ids) - 1) for ids in ends])
    return np.reshape(peers.forced_tokens(model, workload)[1], (-1, _FORCED))


def distance(first, second):
    apart = np.abs(first - second)
    return f"{np.nanmean(apart):.2g}; {np.nanmax(apart):.2g}"


def measure(model, prompts, expected):
    together = library_scores(model, prompts)
    cramped = library_scores(model, prompts, one_by_one=True, **_CRAMPED)
    quiet, busy, status = uncached_scores(model, prompts)
    return {
        "Layers on a device": f"{status['gpu_layers']} {' '.join(status['devices'])}",
        "From Transformers, in one call": distance(together, expected),
        "The same, one by one in a small KV cache": distance(cramped, expected),
        "llama-server's own": distance(forced_scores(model, prompts), expected[:, -_FORCED:]),
        "Status says repeatable": str(status["repeatable"]),
        "One call, from those, whose batches are smaller": distance(together, cramped),
        "One call, from the same in a new process": distance(
            together, library_scores(model, prompts)
        ),
        "cache_prompt false, alone and under load": distance(quiet, busy),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=random_models.SHAPES)
    parser.add_argument("kinds", nargs="+", metavar="KIND", help="F32, F16, Q8_0, Q4_K_M, …")
    options = parser.parse_args()
    files = {kind: models.path(options.shape, kind) for kind in options.kinds}
    prompts = [ids for ids in prompt_tree(0, 24, 400) if 2 * _SCORED < len(ids) < 2000]
    expected, halved = expected_scores(options.shape, prompts)
    torch.cuda.empty_cache()
    lengths = sorted(map(len, prompts))
    print(f"{len(prompts)} prompts of {lengths[0]} to {lengths[-1]} tokens, {expected.size} scored")
    print(f"Without the first half of each context, scores move by {distance(expected, halved)}")
    columns = {kind: measure(file, prompts, expected) for kind, file in files.items()}
    labels = next(iter(columns.values()))
    rows = {label: {kind: cells[label] for kind, cells in columns.items()} for label in labels}
    print_table("Nats a token: mean; worst", rows)


if __name__ == "__main__":
    main()
