"""scoreproxy-check: it passes on a sound machine, and fails when it should."""

import json
import os
import shutil
import socket
import subprocess
import sys

import gguf
import numpy as np
import pytest

from support import models, servers

KEY = "a-key-that-stays-private"
ON_THE_DEVICE = """
from scorer.engine.decoder import Rows
from scorer.llama.decoder import LlamaDecoder
def decode(self, batch, real=LlamaDecoder.decode):
    real(self, batch)
    self.batch = batch
def rows(self, real=LlamaDecoder.rows):
    logits, batch = real(self).logits, self.batch
    if self._model.layout.layers:
        {}
    return Rows(logits)
LlamaDecoder.decode, LlamaDecoder.rows = decode, rows
"""


def check(folder, *words, **variables):
    """The exit status, what was printed, and the report's findings by name."""
    report = folder / "report.json"
    command = [sys.executable, "-m", "proxy.check.cli", *map(str, words), "--json", report]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    text = report.read_text()
    private = ("/tmp", str(models.CACHE), ".gguf", "127.0.0.1", socket.gethostname(), KEY)
    assert not [word for word in private if word in text]
    assert (json.loads(text)["version"], json.loads(text)["passed"]) == (1, not done.returncode)
    findings = {finding["check"]: finding for finding in json.loads(text)["findings"]}
    assert all(f["cure"] for f in findings.values() if f["result"] in ("warn", "fail"))
    return done.returncode, done.stdout + done.stderr, findings


def failed(findings):
    return {name for name, finding in findings.items() if finding["result"] == "fail"}


@pytest.fixture(scope="module")
def server():
    with servers.llama_server(models.path("tiny"), "--api-key", KEY, "-ctk", "q4_0") as running:
        yield running


def test_a_device_and_a_server_that_are_sound(server, tmp_path):
    with servers.rpc_server() as device:
        variables = {"SCOREPROXY_SCORER_RPC": device.endpoint, "SCOREPROXY_UPSTREAM_API_KEY": KEY}
        status, _, found = check(tmp_path, models.path("tiny"), "--server", server.url, **variables)
    assert status == 0, found
    figures = found["devices"]["figures"]
    assert (figures["devices"], figures["gpu_layers"]) == (["RPC0 (remote)"], 5)
    assert figures["cache_types"] == ["q4_0", "f16"]  # llama-server's
    for name in ("accuracy, short prompts", "accuracy, long prompts", "agreement"):
        assert found[name]["result"] == "pass"
    assert found["speed, local engine"]["figures"]["text"] > 0


def test_both_sides_get_the_servers_adapters(tmp_path):
    with servers.llama_server(models.path("tiny"), "--lora", models.path("lora1")) as adapted:
        status, _, found = check(tmp_path, models.path("tiny"), "--server", adapted.url)
    assert status == 0 and found["agreement"]["result"] == "pass"


def test_a_server_alone(server, tmp_path):
    status, _, found = check(tmp_path, server.url, SCOREPROXY_UPSTREAM_API_KEY=KEY)
    assert status == 0 and found["agreement"]["result"] == "skip"
    assert found["speed, server engine"]["figures"]["multiple_choice"] > 0
    status, printed, _ = check(tmp_path, server.url)
    assert status == 2 and "key" in printed


def test_damaged_weights_beside_the_servers(tiny, tmp_path):
    damaged = shutil.copyfile(models.path("tiny"), tmp_path / "tiny.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(damaged, "r+").tensors}
    tensors["blk.2.ffn_down.weight"][:8] = 0  # one page of 4 kB in each of two places
    np.memmap.flush(tensors["blk.2.ffn_down.weight"])
    status, _, found = check(tmp_path, damaged, "--server", tiny.upstream.url)
    assert (status, failed(found)) == (1, {"agreement"})


def test_a_gpu_that_the_build_cannot_use(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 4090\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    status, printed, found = check(tmp_path, models.path("tiny"), PATH=path)
    assert (status, failed(found)) == (1, {"devices"}) and "RTX 4090" in printed
    assert found["repeatability, long prompts"]["result"] == "pass"
    with servers.scorer_alone(models.path("tiny"), env={"PATH": path}) as proxy:
        assert proxy.log.count("lies unused") == 1 and "no backend for it" in proxy.log
    with servers.scorer_alone(
        models.path("tiny"), env={"PATH": path}, scorer_gpu_layers=0
    ) as proxy:
        assert "lies unused" not in proxy.log


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("logits *= 1.1", {"accuracy, short prompts", "accuracy, long prompts"}),
        (
            "logits[:, ::2] += 1e-4 * len(batch) * any(t.position > 258 for t in batch)",
            {"repeatability, long prompts"},
        ),
    ],
    ids=["wrong logits", "a promise of repeatability that does not hold"],
)
def test_a_faulty_device(tmp_path, fault, expected):
    variables = servers.preloaded(tmp_path, ON_THE_DEVICE.format(fault), "scorer.worker.scoring")
    with servers.rpc_server() as device:
        variables["SCOREPROXY_SCORER_RPC"] = device.endpoint
        variables["SCOREPROXY_SCORER_GPU_LAYERS"] = "4"  # with all five, nothing is promised
        status, _, found = check(tmp_path, models.path("tiny"), **variables)
    assert (status, failed(found)) == (1, expected)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "model.gguf"),
        (b"<html>Not found</html>", "expected 'GGUF'"),
        (slice(2**22), "model.gguf"),
    ],
    ids=["missing", "a web page", "cut short"],
)
def test_a_bad_file(tmp_path, content, phrase):
    if isinstance(content, slice):
        content = models.path("tiny").read_bytes()[content]
    if content:
        (tmp_path / "model.gguf").write_bytes(content)
    status, printed, _ = check(tmp_path, tmp_path / "model.gguf")
    assert status == 2 and phrase in printed
