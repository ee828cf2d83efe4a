"""How busy all else keeps a fast device: HTTP, planning, KV copies, reduction and replies."""

import tempfile
from contextlib import contextmanager, redirect_stderr
from io import StringIO

from bench import stand_in, workloads
from bench.common import arguments, print_table, timed, with_spread
from scorer.system import usable_cores
from support import servers
from support.texts import random_ids

_SECONDS_A_TOKEN = 200e-6
_ROUTES = {"backend": workloads.backend, "local-completions": workloads.drop_in}
_INSTALL = """
from bench.stand_in import StandIn
from scorer.llama import loading
loading.LlamaDecoder = StandIn
"""


@contextmanager
def on_stand_in(model, seconds, **settings):
    """With --fast, which is what a GPU is expected to get."""
    with tempfile.TemporaryDirectory() as folder:
        env = servers.preloaded(folder, _INSTALL, "scorer.worker.scoring")
        env[stand_in.VARIABLE] = str(seconds)
        with servers.scorer_alone(model, "--fast", env=env, **settings) as proxy:
            yield proxy


def rows_a_second(model, threads, rounds):
    with on_stand_in(model, 0, scorer_threads=threads) as proxy:
        for number in range(rounds):
            prompts = [random_ids(32 * number + n, 500) for n in range(32)]
            items = [{"context": ids[:1], "continuations": [ids[1:]]} for ids in prompts]
            seconds, response = timed(proxy.post, "/scoreproxy/score", {"items": items})
            assert response.ok, response.text
            yield 32 * 499 / seconds


def busy_percent(model, workload, client):
    with on_stand_in(model, _SECONDS_A_TOKEN) as proxy, redirect_stderr(StringIO()):
        seconds, _ = timed(workload.run, client(proxy.url, workload))
        return round(100 * proxy.status()["tokens_decoded"] * _SECONDS_A_TOKEN / seconds)


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rates = {
        f"{threads} threads": with_spread(rows_a_second(options.model, threads, options.rounds), 0)
        for threads in sorted({1, usable_cores()})
    }
    print_table(f"Rows of {stand_in.WIDTH:,} logits", {"a second": rates})
    limits = {name: 10 * limit for name, limit in workloads.LIMITS.items()}
    tasks = list(workloads.load(options.tasks, options.model, limits))
    shares = {
        route: {task.name: busy_percent(options.model, task, client) for task in tasks}
        for route, client in _ROUTES.items()
    }
    print_table("Device busy, %", shares)


if __name__ == "__main__":
    main()
