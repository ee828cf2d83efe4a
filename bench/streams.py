"""How many of the tokens that a stream hides stay without a score, and how many get a wrong id."""

from bench.common import arguments, print_table
from tests.support import servers
from tests.support.forced import count_hidden, plain_and_streamed


def measure(proxy, texts, is_chat):
    row = dict.fromkeys(("hidden", "nulls", "wrong ids"), 0)
    for seed in range(texts):
        expected, entries = plain_and_streamed(proxy, seed, is_chat)
        row["hidden"] += count_hidden(expected)
        for entry, true in zip(entries, expected, strict=True):
            row["nulls"] += entry["logprob"] is None
            row["wrong ids"] += entry["id"] not in (None, true["id"])
    return row


def main():
    parser = arguments(__doc__)
    parser.add_argument("--texts", type=int, default=20)
    parser.add_argument("--cache-type", default="f16", help="of llama-server's KV cache")
    options = parser.parse_args()
    with servers.pair(
        options.model, "-ctk", options.cache_type, "-ctv", options.cache_type
    ) as proxy:
        routes = {"completions": False, "chat": True}
        rows = {name: measure(proxy, options.texts, is_chat) for name, is_chat in routes.items()}
    print_table("Streamed tokens", rows)


if __name__ == "__main__":
    main()
