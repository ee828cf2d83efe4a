"""scoreproxy-compare on a real llama-server, on a device, and without its terminal."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from types import SimpleNamespace

import pytest

from scorer.library import bulk
from scorer.library.loop import BackgroundLoop
from support import models, servers, small_models
from support.compare import compare
from support.engines import assert_right, drain, engine_on, span
from support.hash_decoder import HashDecoder
from tests.compare.test_saved import RESULTS, SAVED, SETTINGS


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("models"))


def test_a_server_gives_its_files_results_and_a_bound_of_its_kl(small, tmp_path, monkeypatch):
    def without_the_binding(name, find=metadata.distribution):
        return find("a package that is absent" if name == "llama-cpp-python" else name)

    monkeypatch.setattr(metadata, "distribution", without_the_binding)
    outputs = [tmp_path / name for name in ("out.json", "out.md", "out.html")]
    with servers.llama_server(small / "far.gguf", "--api-key", "a-secret") as server:
        words = [SAVED, f"{server.url}:api_key=a-secret", small / "near.gguf", *SETTINGS]
        done = compare(
            *words, "--json", outputs[0], "--markdown", outputs[1], "--report", outputs[2]
        )
    results, file = (
        json.loads(outputs[0].read_text()),
        json.loads(RESULTS.read_text())["candidates"][1],
    )
    served = results["candidates"][0]
    assert done.status == 0 and served["name"] == f"far.gguf at 127.0.0.1:{server.port}"
    assert served["perplexity"]["value"] == pytest.approx(file["perplexity"]["value"], rel=2e-3)
    assert served["top_agreement"]["value"] == pytest.approx(
        file["top_agreement"]["value"], abs=0.02
    )
    assert [t["accuracy"] for t in served["tasks"]] == [t["accuracy"] for t in file["tasks"]]
    assert served["kl_is_lower_bound"] and not served["tokenizer"]["differences"]
    # Random weights give flat rows, of which a list of the likeliest tokens shows the least.
    assert 0.5 * file["kl"]["mean"] < served["kl"]["mean"] < file["kl"]["mean"]
    assert results["pairs"][0]["distinguishable"]  # even its bound is above the other's KL
    for shown in (done.table, outputs[1].read_text(), outputs[2].read_text()):
        assert f"≥{served['kl']['mean']:.3g}" in shown and "each KL is a lower bound" in shown
    assert "far.gguf at server 1" in (card := outputs[1].read_text()) and "127.0.0.1" not in card
    assert "a-secret" not in "".join([done.table, done.progress, *(p.read_text() for p in outputs)])


def test_a_gguf_writes_its_own_text_and_a_device_gives_the_cpus_scores(small, tmp_path):
    with servers.rpc_server() as device:
        on_device = f"{small / 'base.gguf'}:rpc={device.endpoint},fast=true"
        words = [small / "base.gguf", on_device, "--chunks", 12, "--context", 24, *SETTINGS]
        assert compare(*words, "--json", tmp_path / "out.json").status == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["windows"] == 12 and results["repeated_windows"] == 0
    assert results["candidates"][0]["kl"]["max"] < 1e-5


@pytest.mark.quick
def test_windows_share_a_devices_batches_whenever_the_next_ones_arrive():
    scorer = SimpleNamespace(adapters=())
    works = [
        bulk._once(scorer, [span([n, *range(1, 7)]) for n in range(k, k + 9)]) for k in (0, 20)
    ]

    def batches(delay):
        engine = engine_on(decoder := HashDecoder(batch_size=32, sequences=12, is_device=True))
        engine.submit(0, works[0])
        replies = {id: value for _ in range(delay) for id, value in engine.step()}
        engine.submit(1, works[1])
        for id, results in (replies | drain(engine)).items():
            assert_right(works[id], results)
        return [[entry.token for entry in batch] for batch in decoder.batches]

    assert list(map(len, batches(0))) == [32, 22, 32, 22]
    assert batches(0) == batches(1) == batches(5)


def test_a_kill_leaves_nothing_in_the_temporary_folder(tmp_path):
    def left():  # PyTorch makes an empty folder of its own
        return [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]

    words = [f"{models.hf_folder('moe')}:max_memory=1", models.path("moe"), "--text", __file__]
    line = [sys.executable, "-m", "scorer.compare", *words, "--settings", "threads=1"]
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not any(path.is_file() for path in tmp_path.glob("*/*")):  # weights on disk
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left()


HANGS_UP_ON_FAR = """
import os, signal
from scorer.compare import cli
from scorer.compare.measuring import passes

def measure(model, *given, measure=passes.measure):
    if model.name == "far.gguf":
        os.kill(os.getpid(), signal.SIGHUP)
    return measure(model, *given)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
passes.measure = measure
cli.main()
"""


def test_a_terminal_that_goes_away_loses_no_finished_candidate(small, tmp_path):
    words = [SAVED, small / "near.gguf", small / "far.gguf", "--json", tmp_path / "out.json"]
    ours, theirs = os.openpty()
    os.close(ours)  # each write to the terminal now fails
    line = [sys.executable, "-c", HANGS_UP_ON_FAR, *words, *SETTINGS]
    status = subprocess.call(line, stdout=theirs, stderr=theirs)
    os.close(theirs)
    assert status == 130 and [path.name for path in tmp_path.iterdir()] == ["out.json"]
    errors = [c["error"] for c in json.loads((tmp_path / "out.json").read_text())["candidates"]]
    assert errors == [None, "the run was interrupted"]


@pytest.mark.quick
def test_work_that_ctrl_c_cut_off_from_its_caller_ends_before_the_model_closes(monkeypatch):
    def interrupted(*given, schedule=asyncio.run_coroutine_threadsafe):
        schedule(*given)
        raise KeyboardInterrupt

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            events.append("work ended")

    async def close_model():
        await asyncio.sleep(0)
        events.append("model closed")

    events, loop = [], BackgroundLoop(close_model)
    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loop.run(work())
    loop.close()
    assert events == ["work ended", "model closed"]
