"""The manual's shortest install, in a new environment."""

import subprocess
import sys
import time

import pytest

from support import oracle, peers, servers
from support.texts import random_ids

pytestmark = pytest.mark.peers


def test_the_server_engine_alone_needs_no_compiler(tiny, tmp_path):
    commands, started = peers.documented("installing.md", "Without a compiler")[0], time.monotonic()
    install = [line for line in commands.splitlines() if line.startswith("pip")]
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    # No compiler is on this PATH, and nothing of the checkout on Python's.
    script = f"unset PYTHONPATH; export PATH={tmp_path}/bin PIP_NO_CACHE_DIR=1; " + " && ".join(
        install
    )
    subprocess.run(script, shell=True, check=True, cwd=peers.ROOT)
    port, ids = servers.free_port(), random_ids("install", 30)
    command = [tmp_path / "bin" / "scoreproxy", "--upstream", tiny.upstream.url, "--port", port]
    with servers.Server(command, port, {"PYTHONPATH": ""}, tmp_path).wait_for() as proxy:
        scores = proxy.scores(ids)
        print(f"from nothing to a first score: {time.monotonic() - started:.0f} s")
        assert proxy.status()["engine"] == "server" and "cannot be imported" in proxy.log
    oracle.assert_close(scores, oracle.scores("tiny", ids))
