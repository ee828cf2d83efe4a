"""Runs lm-eval's tasks on both engines, through our backend and through `local-completions`."""

from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

from bench import workloads
from bench.common import arguments, print_table
from proxy.harness.backend import ScoreproxyLM
from scorer.system import usable_cores
from support import servers


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--only", nargs="+", default=list(workloads.LIMITS), metavar="TASK")
    options, rows = parser.parse_args(), {}
    manager = TaskManager(include_path=str(Path(options.tasks).resolve()), include_defaults=False)
    clients = {
        "backend": lambda url: ScoreproxyLM(url, max_length=workloads.WINDOW),
        "local-completions": lambda url: workloads.drop_in(url, None),
    }
    with servers.llama_server(options.model, "-c", 4096, threads=usable_cores()) as upstream:
        for engine in ("local", "server"):
            for label, client in clients.items():
                cells = rows[f"{label}, {engine} engine"] = {}
                with servers.proxy(upstream, "--engine", engine) as proxy:
                    for name in options.only:
                        task, limit = f"local_{name}", workloads.LIMITS[name]
                        results = lm_eval.simple_evaluate(
                            client(proxy.url), tasks=[task], limit=limit, task_manager=manager
                        )["results"][task]
                        for metric in ("acc", "acc_norm", "bits_per_byte"):
                            if f"{metric},none" in results:
                                cells[f"{name} {metric}"] = f"{results[f'{metric},none']:.4f}"
                print(label, engine, cells, flush=True)
    print_table("Results", rows)


if __name__ == "__main__":
    main()
