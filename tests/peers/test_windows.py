"""CPython for Windows under wine, with and without a libllama that MinGW has built."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import models, oracle, servers
from support.peers import ROOT
from support.replies import E, assert_error
from support.texts import random_ids

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

HOME = models.CACHE / "windows"
PYTHON = ["wine", HOME / "python" / "python.exe"]
IDS = random_ids("windows", 70)
LIBRARY = f"""
import sys
from scorer import Scorer
assert sys.platform == "win32"
with Scorer(sys.argv[1]) as scorer:
    print([token.logprob for token in scorer.score_tokens({IDS})[1:]])
"""


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """Gives wine's variables. Windows' own come from the registry, so only these few are needed."""
    assert (HOME / "built").exists(), "wine is not set up: use scripts/test --peers"
    wine = {"WINEPREFIX": str(HOME / "prefix"), "WINEDEBUG": "-all"}
    wine["WINEDLLOVERRIDES"] = "mscoree,mshtml="  # or wine offers to download those parts
    wine["WINEPATH"] = on_windows(HOME / "python" / "Library" / "bin")
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | wine, check=True)
    site = tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-deps", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def of(with_binding):
        folders = [site, *[HOME / "binding"] * with_binding]
        return wine | {"PYTHONPATH": ";".join(map(on_windows, folders))}

    yield of
    subprocess.run(["wineserver", "--kill"], env=os.environ | wine)  # only this prefix's programs


def python(variables, *words):
    options = {"stdin": subprocess.PIPE, "capture_output": True, "text": True}
    return subprocess.run([*PYTHON, *words], env=os.environ | variables, **options)


def proxy(variables, *flags):
    port = servers.free_port()
    command = [*PYTHON, "-c", "from proxy.cli import main; main()", "--listen", f":{port}", *flags]
    # Python cannot start under wine unless its streams are pipes.
    script = 'true | "$@" 2>&1 | cat'
    return servers.Server(["sh", "-c", script, "sh", *command], port, variables).wait_for()


@pytest.mark.parametrize("engine", ["server", "local"])
def test_the_library(tiny, variables, tmp_path, engine):
    file = shutil.copyfile(models.path("tiny"), tmp_path / "modèle de test.gguf")
    model = on_windows(file) if engine == "local" else tiny.upstream.url
    done = python(variables(engine == "local"), "-c", LIBRARY, model)
    assert done.returncode == 0 and not done.stderr, done.stderr
    oracle.assert_close(json.loads(done.stdout), oracle.scores("tiny", IDS))


def test_a_file_without_the_binding_is_refused_with_the_cure(variables):
    done = python(variables(False), "-c", LIBRARY, on_windows(models.path("tiny")))
    assert "llama-cpp-python cannot be imported" in done.stderr and "installing.md" in done.stderr


@pytest.mark.parametrize("engine", ["server", "local"])
def test_the_proxy(tiny, variables, engine):
    flags = ("--upstream", tiny.upstream.url, "--model", on_windows(models.path("tiny")))
    # llama-server is a Linux process, which a program under wine cannot see.
    told = {"SCOREPROXY_UPSTREAM_FLAGS": "-c 2048"}
    with proxy(variables(engine == "local") | told, *flags) as running:
        assert running.status()["engine"] == engine
        oracle.assert_close(running.scores(IDS), oracle.scores("tiny", IDS))
        assert (
            len(running.echo("Owls hunt", max_tokens=3)["tokens"])
            == len(tiny.tokenize("Owls hunt")) + 3
        )
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "stream": True}
        assert running.post("/v1/chat/completions", chat).text.endswith("data: [DONE]\n\n")
        # A body of this size is read in the pool of worker processes.
        long = E | {"prompt": "word " * 400_000, "max_tokens": 0}
        assert_error(running.post("/v1/completions", long), 400, "2048")
        assert "Traceback" not in running.log


def test_the_check(tiny, variables):
    words = on_windows(models.path("tiny")), "--server", tiny.upstream.url
    done = python(variables(True), "-m", "proxy.check.cli", *words)
    assert done.returncode == 0 and "PASS  agreement" in done.stdout, done.stdout + done.stderr
