"""Reranks 100 documents for one query of 500 tokens, beside one llama-server request for each."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.common import arguments, print_table, timed, with_spread
from scorer.system import usable_cores
from support import servers
from support.texts import STORY

TEMPLATE = "Query: {{ query }}\nDocument: {{ document }}\nIs it relevant? Answer:"
QUERY_TOKENS, DOCUMENTS = 500, 100


def cold_input(proxy, seed, words):
    """Shuffled words, so that no cache holds any of them."""
    draw = partial(random.Random(seed).choices, STORY.split())
    ids = proxy.tokenize(" ".join(draw(k=QUERY_TOKENS)))[:QUERY_TOKENS]
    query = proxy.ask("/detokenize", tokens=ids)["prompt"]
    return query, [" ".join(draw(k=words)) for _ in range(DOCUMENTS)]


def with_n_probs(server, clients, query, documents):
    """Returns the tokens decoded. It reads the top 20, which may lack either label."""

    def ask(document):
        prompt = TEMPLATE.replace("{{ query }}", query).replace("{{ document }}", document)
        reply = server.ask("/completion", prompt=prompt, n_predict=1, n_probs=20, temperature=0)
        return reply["timings"]["prompt_n"]

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, documents))


def reranked(proxy, query, documents):
    before = proxy.status()["tokens_decoded"]
    proxy.ask("/v1/rerank", query=query, documents=documents)
    return proxy.status()["tokens_decoded"] - before


def main():
    parser = arguments(__doc__)
    parser.add_argument("--words", type=int, default=30, help="in each document")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        template = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rerank.jinja")
        template.write_text(TEMPLATE)
        settings = {"rerank_template": template, "rerank_labels": '" yes"," no"'}
        flags = "-c", 8192, "--cache-ram", 0
        server = servers.llama_server(options.model, *flags, threads=usable_cores())
        stack.enter_context(server)
        ways = {
            "`n_probs`, one at a time": partial(with_n_probs, server, 1),
            "`n_probs`, four at a time": partial(with_n_probs, server, 4),
        }
        for engine in ("local", "server"):
            proxy = stack.enter_context(servers.proxy(server, scorer_engine=engine, **settings))
            reranked(proxy, "warm", ["up"])
            ways[f"`/v1/rerank`, {engine} engine"] = partial(reranked, proxy)
        runs = {name: [] for name in ways}
        for number in range(options.rounds):
            for name in list(ways)[:: -1 if number % 2 else 1]:
                given = cold_input(proxy, f"{number}{name}", options.words)
                runs[name].append(timed(ways[name], *given))
    ours = [seconds for seconds, _ in runs["`/v1/rerank`, local engine"]]
    rows = {
        name: {
            "Seconds": with_spread([seconds for seconds, _ in run], 1),
            "Over the local engine": with_spread(
                [s / own for (s, _), own in zip(run, ours, strict=True)]
            ),
            "Tokens decoded": f"{run[0][1]:,}",
        }
        for name, run in runs.items()
    }
    print_table(f"{DOCUMENTS} documents", rows)


if __name__ == "__main__":
    main()
