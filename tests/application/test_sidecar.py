"""Running it: one command for both, alone, under systemd, and from a wheel."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from support import models, oracle, servers, wire
from support.replies import FOREVER, E, assert_error
from support.servers import is_running, wait_until
from support.texts import random_ids

ROOT = Path(__file__).parents[2]


def children(proxy):
    return psutil.Process(proxy.process.pid).children(recursive=True)


def test_sigterm_drains_and_leaves_nothing_behind():
    ids = random_ids("drain", 1500)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        ThreadPoolExecutor() as pool,
    ):
        systemd.bind(f"{folder}/notify")
        systemd.settimeout(30)
        env = {"NOTIFY_SOCKET": f"{folder}/notify"}
        with servers.launched(models.path("tiny"), "--context-shift", env=env) as proxy:
            assert systemd.recv(100) == b"READY=1"
            family, scoring = children(proxy), pool.submit(proxy.scores, ids)
            wait_until(lambda: proxy.status()["queue_depth"])
            with wire.start_post(
                proxy, "/completion", {"prompt": "a", "stream": True} | FOREVER
            ) as endless:
                wire.read_until(endless, b"data: ")
                proxy.process.terminate()
                assert systemd.recv(100) == b"STOPPING=1"
                assert proxy.process.wait(30) == 0
            oracle.assert_close(scoring.result(), oracle.scores("tiny", ids))
            assert len(family) == 3 and not any(is_running(child.pid) for child in family)
            assert "Traceback" not in proxy.log


def test_it_passes_the_log_and_exit_status_of_llama_server_through():
    with servers.launched(models.path("tiny"), "--api_key", "k") as proxy:
        assert "model loaded" in proxy.log and "refuses" not in proxy.log
        (llama,) = (child for child in children(proxy) if "llama" in child.name())
        llama.kill()
        assert proxy.process.wait(30) == 128 + signal.SIGKILL
    command = [
        servers.SCOREPROXY,
        "--listen",
        ":0",
        "--",
        servers.llama_server_program(),
        "-m",
        "absent",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 1


def test_alone_it_scores_and_refuses_generation():
    with servers.scorer_alone(models.path("tiny")) as proxy:
        assert len(proxy.scores("a b", max_tokens=1)) == 2
        assert proxy.ask("/tokenize", prompt="a")["max_model_len"] == 16384
        for path, fields in [
            ("/v1/completions", {}),
            ("/v1/completions", E),
            ("/v1/chat/completions", {}),
        ]:
            assert_error(proxy.post(path, {"prompt": "a"} | fields), 501, "upstream")
        (listed,) = OpenAI(base_url=f"{proxy.url}/v1", api_key="none").models.list()
        assert (listed.id, listed.max_model_len) == ("tiny.gguf", 16384)
        too_long = proxy.post("/v1/completions", E | {"prompt": [5] * 20_000, "max_tokens": 0})
        assert_error(too_long, 400, "maximum context length", "scorer.max_context")
        assert "llama-server" not in too_long.text


def test_an_idle_scorer_is_unloaded_and_comes_back():
    with servers.scorer_alone(models.path("tiny"), scorer_idle_timeout=1) as proxy:
        scores, first = proxy.scores("a b c"), proxy.status()["scorer_pid"]
        wait_until(lambda: not is_running(first))
        assert proxy.get("/health").ok and proxy.tokenize("a")
        assert (proxy.status()["scorer_pid"], proxy.status()["cache_bytes"]) == (None, 0)
        assert proxy.scores("a b c") == scores and proxy.status()["scorer_restarts"] == 0


def test_gpu_layers_warn_exactly_when_the_build_has_no_gpu():
    with servers.scorer_alone(models.path("tiny"), scorer_gpu_layers=10) as proxy:
        assert ("finds no GPU" in proxy.log) != bool(proxy.status()["devices"])


def test_metrics(tiny):
    def read():
        families = text_string_to_metric_families(tiny.get("/scoreproxy/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    tiny.scores("warm up")
    before = read()
    tiny.scores(random_ids("metrics", 10))
    tiny.get("/a-clients-own-text")
    after = read()
    for name, *labels, increase in [
        ("tokens_requested_total", 10),
        ("tokens_decoded_total", 9),
        ("requests_total", "/v1/completions", "200", 1),
        ("request_seconds_count", "/v1/completions", 1),
        ("scorer_restarts_total", 0),
        ("queue_depth", 0),
    ]:
        key = (f"scoreproxy_{name}", *labels)
        assert after[key] - before[key] == increase
    assert after["scoreproxy_cache_bytes",] == tiny.status()["cache_bytes"] > 0
    assert "own-text" not in str(after)


def test_a_terminal_gets_a_command_to_paste(tiny):
    ours, theirs = pty.openpty()
    command = [servers.SCOREPROXY, "--upstream", tiny.upstream.url, "--listen", ":0"]
    with subprocess.Popen(command, stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        lines = []
        while not lines or "--model_args" not in lines[-1]:
            lines.append(terminal.readline())
        process.terminate()
    assert str(models.path("tiny")) in "".join(lines)
    assert re.search(r"base_url=http://127\.0\.0\.1:[1-9]\d+/v1/completions", lines[-1])


def test_systemd_accepts_the_units(tmp_path):
    programs = {
        "/opt/scoreproxy/bin/scoreproxy": servers.SCOREPROXY,
        "/usr/local/bin/llama-server": "/bin/true",
    }
    for unit in (ROOT / "deploy").glob("*.service"):
        text = re.sub(r"(?<=ExecStart=)\S+", lambda match: programs[match[0]], unit.read_text())
        (tmp_path / unit.name).write_text(text)
    units = sorted(tmp_path.iterdir())
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), done.returncode) == (2, 0), done.stderr
    assert all("EnvironmentFile=/etc/scoreproxy/llama-server.env" in u.read_text() for u in units)
    assert not [line for line in done.stderr.splitlines() if any(u.name in line for u in units)]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.peers)])
def test_installed_outside_the_checkout(tiny, tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout.strip()

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    else:
        target = f"git+{ROOT.as_uri()}"
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target)
    # The dependencies are borrowed, which spares compiling llama.cpp. The checkout is not.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import scorer; print(scorer.__file__)").startswith(str(packages))

    port = servers.free_port()
    command = [
        python.with_name("scoreproxy"),
        "--upstream",
        tiny.upstream.url,
        "--listen",
        f":{port}",
    ]
    with servers.Server(command, port, cwd=tmp_path).wait_for() as proxy:
        assert proxy.scores("Owls hunt") == tiny.scores("Owls hunt")
        assert "function showAlternatives" in proxy.get("/scoreproxy/").text

    assert (packages / "scorer" / "py.typed").exists()
    (tmp_path / "model.gguf").symlink_to(models.path("smol-Q8_0"))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    right, wrong = (float(line.split()[0]) for line in run(python, "-c", example).splitlines())
    assert 0 > right > wrong
