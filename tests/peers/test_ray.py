"""The command and the mapper on a real Ray cluster of two nodes, against one process."""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from support import models, peers
from support.datasets import load, preferences, save, score
from support.servers import is_running, wait_until

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

MODEL = models.path("tiny")
ROWS = preferences(400)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with its usage
    # statistics off. The second variable keeps it from looking for its public address.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    variables |= {"HOME": str(home)}
    with tempfile.TemporaryDirectory() as short:  # the paths of Ray's sockets must be short
        variables["RAY_TMPDIR"] = short
        environment = peers.variables_for("ray", home, **variables)
        command = ["python", Path(__file__).with_name("ray_cluster.py"), f"{short}/ray"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=home, env=environment) as head:
            wait_until(lambda: (home / "address").exists() or head.poll() is not None, 300)
            variables["RAY_ADDRESS"] = (home / "address").read_text()
            yield SimpleNamespace(variables=variables, process=psutil.Process(head.pid))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The input, and what the command makes of it without Ray."""
    folder = tmp_path_factory.mktemp("alone")
    source, output = save(folder / "in.jsonl", ROWS), folder / "out.jsonl"
    score(MODEL, source, "-o", output, "--settings", "threads=1")
    return source, output


def scorers(cluster, seconds=0):
    """The scoring processes that have worked this long. Each has an actor and a node above it."""
    found = []
    for process in cluster.process.children(recursive=True):
        with suppress(psutil.Error):
            is_scorer = "scorer.worker.scoring" in process.cmdline()
            found += [process] * (is_scorer and process.cpu_times().user >= seconds)
    return found


def run(cluster, command, folder, kills):
    """Checks that each node gets one model. With `kills`, ends an actor as it works."""
    wait_until(lambda: not scorers(cluster))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(peers.run, "ray", command, folder, False, **cluster.variables)
        wait_until(lambda: running.done() or len(scorers(cluster)) == 2, 300)
        assert not running.done(), running.result().stdout
        first, second = scorers(cluster)
        assert first.parent().ppid() != second.parent().ppid()
        if kills:
            # With this much time used, it has loaded the model and is scoring.
            busy = wait_until(lambda: scorers(cluster, seconds=1.5), 300)
            busy[0].parent().kill()
            wait_until(lambda: not is_running(busy[0].pid))
            assert not running.done()
        return running.result()


@pytest.mark.parametrize("kills", [False, True])
def test_the_command_writes_the_same_file(cluster, alone, tmp_path, kills):
    source, expected = (os.path.relpath(alone[0], tmp_path), alone[1])
    command = f"scoreproxy-score '{MODEL}' {source} --output out.jsonl --ray $RAY_ADDRESS"
    done = run(cluster, command, tmp_path, kills)
    assert done.returncode == 1 and "360 of 400 rows" in done.stdout, done.stdout
    assert (tmp_path / "out.jsonl").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("kills", [False, True])
def test_the_manuals_mapper_gives_the_same_rows(cluster, alone, tmp_path, kills):
    (code,) = (block for block in peers.documented("data.md", "Ray") if "import ray" in block)
    (tmp_path / "program.py").write_text(code.replace("/shared", str(tmp_path)))
    (tmp_path / "model.gguf").symlink_to(MODEL)
    (tmp_path / "pairs").mkdir()
    for first in range(0, len(ROWS), 25):
        table = pa.Table.from_pylist(ROWS[first : first + 25])
        parquet.write_table(table, tmp_path / "pairs" / f"{first}.parquet")
    done = run(cluster, "python program.py", tmp_path, kills)
    assert done.returncode == 0, done.stdout
    rows = sorted(parquet.read_table(tmp_path / "scored").to_pylist(), key=lambda row: row["id"])
    assert rows == [{"caveat": None, "error": None} | row for row in load(alone[1])]


def test_a_model_that_a_node_cannot_load_ends_the_run_with_its_cause(cluster, alone, tmp_path):
    settings = f"--settings 'lora={models.path('control')}' --actors 1"
    command = f"scoreproxy-score '{MODEL}' {alone[0]} -o out.csv --ray $RAY_ADDRESS {settings}"
    done = peers.run("ray", command, tmp_path, False, **cluster.variables)
    assert done.returncode == 2 and "Traceback" not in done.stdout, done.stdout
    assert "on the node 127.0.0.1" in done.stdout and "control.gguf" in done.stdout


def test_the_cluster_listens_only_on_loopback(cluster):
    family = cluster.process.children(recursive=True)
    sockets = (one for process in family for one in process.net_connections())
    hosts = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


MIXED = """
import json, sys, pyarrow as pa, ray
from scorer.dataset.ray import score_dataset
blocks = [pa.table({"id": [0], "text": ["Owls hunt"]})]
blocks.append(pa.table({"id": [1], "context": ["Owls"], "continuation": [" hunt"]}))
rows = score_dataset(
    ray.data.from_arrow(blocks), sys.argv[1], per="word", batch_size=1
)
json.dump(rows.take_all(), open("rows.json", "w"))
"""


def test_blocks_whose_columns_differ_get_one_shape(cluster, tmp_path):
    (tmp_path / "program.py").write_text(MIXED)
    peers.run("ray", f"python program.py '{MODEL}'", tmp_path, **cluster.variables)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert {(row["id"], row["word"], row["error"]) for row in rows} == {
        (0, None, '"continuation" is empty or missing'),
        (1, "hunt", None),
    }
