"""Streamed logprobs: what they cost on English text, and how many hidden tokens stay unscored."""

import numpy as np

from bench.common import arguments, print_table
from bench.overhead import interleaved
from scorer.system import usable_cores
from support import servers
from support.forced import count_hidden, plain_and_streamed
from support.replies import spelled
from support.texts import STORY

_PATH = "/v1/chat/completions"
_CHAT = {
    "messages": [{"role": "user", "content": STORY[:120]}],
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 5,
    "stream": True,
}


def times(proxy, rounds):
    cut = {"max_tokens": 64, "ignore_eos": True}
    reply = proxy.upstream.ask(_PATH, **_CHAT | cut | {"stream": False})
    # The model's own words, since forcing others would slow both sides and hide our share.
    ended = {"grammar": spelled(reply["choices"][0]["message"]["content"])}
    rows = {}
    for label, fields in {"64 tokens": cut, "64 tokens, then the end token": ended}.items():
        request = "POST", _PATH, _CHAT | fields
        direct, proxied = interleaved((proxy.upstream, proxy), *request, rounds + 1)[:, 1:]
        low, median, high = np.percentile(proxied / direct, [25, 50, 75])
        rows[label] = {
            "direct, ms": round(1000 * np.median(direct)),
            "ratio": f"{median:.3f}",
            "quartiles": f"{low:.3f} to {high:.3f}",
            "tokens decoded": proxy.status()["tokens_decoded"],
        }
    print_table("Streamed chat", rows)


def nulls(proxy, texts):
    rows = {}
    for route in ("completions", "chat"):
        row = rows[route] = dict.fromkeys(("hidden", "nulls", "wrong ids"), 0)
        for seed in range(texts):
            expected, entries = plain_and_streamed(proxy, seed, is_chat=route == "chat")
            row["hidden"] += count_hidden(expected)
            for entry, true in zip(entries, expected, strict=True):
                row["nulls"] += entry["logprob"] is None
                row["wrong ids"] += entry["id"] not in (None, true["id"])
    print_table("Streamed tokens", rows)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="of each timed chat; 0 skips them")
    parser.add_argument("--texts", type=int, default=20, help="for each route; 0 skips them")
    parser.add_argument("--cache-type", default="f16", help="of llama-server's KV cache")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    flags = ("-ctk", options.cache_type, "-ctv", options.cache_type)
    with servers.llama_server(options.model, *flags, threads=options.threads) as upstream:
        with servers.proxy(upstream, scorer_threads=options.threads) as proxy:
            if options.rounds:
                times(proxy, options.rounds)
            if options.texts:
                nulls(proxy, options.texts)


if __name__ == "__main__":
    main()
