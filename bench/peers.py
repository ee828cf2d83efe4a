"""The other ways to score a GGUF."""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from subprocess import PIPE, STDOUT

import requests

from bench.common import timed
from bench.workloads import WINDOW
from scorer.system import usable_cores
from support import servers


def forced_tokens(model, workload):
    """One request for each continuation token, forced by a bias, on one slot's prompt cache.

    The ids are ready beforehand and a question's choices are adjacent, which both favour it.
    """
    flags = ("-np", 1, "--cache-ram", 0)
    with servers.llama_server(model, *flags, threads=usable_cores()) as server:
        session = requests.Session()

        def force(ids, index):
            body = {"prompt": ids[:index], "logit_bias": [[ids[index], 100]], "logprobs": 1}
            body |= {"max_tokens": 1, "temperature": 0}
            reply = session.post(server.url + "/v1/completions", json=body).json()
            entries = reply["choices"][0]["logprobs"]  # null for a part of a character
            return entries["content"][0]["logprob"] if entries else float("nan")

        def score():
            spans = [(span.tokens.tolist(), span.first) for span in workload.spans]
            return [sum(force(ids, i) for i in range(first, len(ids))) for ids, first in spans]

        return timed(score)


def llama_perplexity(model, workload):
    """Its HellaSwag mode on the same questions, at its best packing, without loading."""
    program = Path(servers.llama_server_program()).with_name("llama-perplexity")
    lines = []
    for _, choices in groupby(workload.requests, lambda request: request.doc_id):
        pairs = [request.args for request in choices]
        lines += [pairs[0][0], "0", *(ending.strip() for _, ending in pairs)]

    def run(file, *packing):
        command = [program, "-m", model, "-f", file, "--hellaswag", "-t", usable_cores(), *packing]
        command += ["--hellaswag-tasks", len(lines) // 6]
        with subprocess.Popen(map(str, command), stdout=PIPE, stderr=STDOUT, text=True) as process:
            stamps = [(line, time.perf_counter()) for line in process.stdout]
        assert process.returncode == 0, stamps[-5:]
        started = next(stamp for line, stamp in stamps if "calculating hellaswag" in line)
        return max(stamp for line, stamp in stamps if "%" in line) - started

    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")
        file.flush()
        packings = [(), ("-np", 32, "-c", 64)]
        packings += [("-np", 64, "-c", 32, "-ub", 2048)] if shutil.which("nvidia-smi") else []
        return min(run(file.name, *packing) for packing in packings), None


def transformers(name):
    """lm-eval's `hf`: in bfloat16 on a GPU, and in float32 on a CPU, where that is faster."""
    import torch
    from lm_eval.models.huggingface import HFLM

    from bench import random_models

    device = random_models.DEVICE
    dtype, batch_size = (torch.bfloat16, 32) if device == "cuda" else (torch.float32, 4)
    sizes = {"batch_size": batch_size, "max_length": WINDOW}
    if name not in random_models.SHAPES:
        return HFLM(name, device=device, dtype=dtype, **sizes)
    model = random_models.in_transformers(name, dtype)
    return HFLM(model, tokenizer=random_models.tokenizer(name), **sizes)


@contextmanager
def llama_cpp_server(model):
    port, cores = servers.free_port(), usable_cores()
    command = [sys.executable, "-m", "llama_cpp.server", "--model", model, "--port", port]
    command += ["--host", "127.0.0.1", "--n_threads", cores, "--n_threads_batch", cores]
    with servers.Server(command, port).wait_for("/v1/models") as server:

        def echo(request):
            body = {"prompt": "".join(request.args), "echo": True, "logprobs": 1, "max_tokens": 1}
            assert server.ask("/v1/completions", **body)["choices"]

        yield echo
