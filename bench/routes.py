"""How far rounding moves a yes/no judge's answer from one route to another."""

import math

from bench.common import arguments, print_table
from support import servers
from support.texts import STORY

# Long enough for /scoreproxy/score to take large batches.
_PROMPT = f"{STORY}\n{STORY}\nQuestion: Is this story about a boat? Answer Yes or No.\nAnswer:"
_ANSWERS = (" Yes", " No")


def by_route(proxy):
    """The log-probabilities of the two answers."""
    ids = [token for answer in _ANSWERS for token in proxy.tokenize(answer)]

    def generated(**fields):
        (choice,) = proxy.complete(_PROMPT, max_tokens=1, **fields)["choices"]
        top = {t["id"]: t["logprob"] for t in choice["logprobs"]["content"][0]["top_logprobs"]}
        return [top[token] for token in ids]

    return {
        "/scoreproxy/score": [result["logprob"] for result in proxy.score(_PROMPT, _ANSWERS)],
        "echo": [proxy.scores(_PROMPT + answer)[-1] for answer in _ANSWERS],
        "logprob_token_ids": generated(logprob_token_ids=ids),
        "top_logprobs": generated(logprobs=200),
    }


def main():
    with servers.pair(arguments(__doc__).parse_args().model) as proxy:
        routes, length = by_route(proxy), len(proxy.tokenize(_PROMPT))
    shares = {name: f"{1 / (1 + math.exp(no - yes)):.4f}" for name, (yes, no) in routes.items()}
    print_table("Share of Yes", {f"after {length} tokens": shares})


if __name__ == "__main__":
    main()
