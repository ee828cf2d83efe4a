"""The scorer holds whatever model llama-server serves, or refuses."""

import hashlib
import shutil

import pytest

from proxy.harness.backend import ScoreproxyLM
from support import models, oracle, servers
from support.harness import responses
from support.replies import E, assert_error, in_parallel
from support.servers import is_running, wait_until
from support.texts import random_ids

IDS = random_ids("follow", 12)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
Q8 = "smol-Q8_0"


def assert_serves(proxy, name, path="/v1/completions", **fields):
    reply = proxy.ask(path, **SCORING, **fields)
    oracle.assert_close(
        reply["choices"][0]["logprobs"]["token_logprobs"][1:], oracle.scores(name, IDS)
    )
    digest = hashlib.sha256(models.path(name).read_bytes()).hexdigest()
    assert reply["system_fingerprint"] == f"sp-{digest[:16]}"


def test_a_restart_with_another_file_or_a_replaced_one(tmp_path):
    file = tmp_path / "model.gguf"
    shutil.copy(models.path("other"), file)
    with servers.pair(models.path("tiny"), scorer_engine="local") as proxy:
        port, first = proxy.upstream.port, proxy.status()["scorer_pid"]
        assert_serves(proxy, "tiny")
        proxy.upstream.stop()
        with servers.llama_server(file, port=port):
            assert_serves(proxy, "other")
            assert not is_running(first)
            shutil.copy(models.path("tiny"), tmp_path / "new")
            (tmp_path / "new").replace(file)
            assert_error(proxy.post("/v1/completions", SCORING), 409, "file was replaced")
        with servers.llama_server(file, port=port):
            assert_serves(proxy, "tiny")


def test_a_file_replaced_under_a_running_server_leaves_its_own_scores(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with servers.pair(file) as proxy:
        shutil.copy(models.path("other"), tmp_path / "new").replace(file)
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
        assert proxy.status()["engine"] == "server"


def test_a_split_gguf(tmp_path):
    with servers.pair(models.write_split(tmp_path)) as proxy:
        assert len(list(tmp_path.glob("*.gguf"))) > 1
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))


def test_a_relative_path_is_found_and_a_lost_one_names_the_flag(tmp_path):
    shutil.copy(models.path("tiny"), tmp_path / "relative.gguf")
    with servers.llama_server("relative.gguf", cwd=tmp_path) as upstream:
        with servers.proxy(upstream) as proxy:
            assert proxy.status()["model_path"] == str((tmp_path / "relative.gguf").resolve())
        (tmp_path / "relative.gguf").unlink()
        with servers.proxy(upstream, "--engine", "local", wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 503, "relative.gguf", "--model")
            assert_error(proxy.get("/health"), 503, "--model")
        with servers.proxy(upstream, "--model", models.path("tiny")) as proxy:
            assert_serves(proxy, "tiny")


def test_a_router(tmp_path):
    for name in ("tiny", "other"):
        (tmp_path / f"{name}.gguf").symlink_to(models.path(name))
    empty_cache = {"LLAMA_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "cache")}
    with (
        servers.llama_server(None, "--models-dir", tmp_path, env=empty_cache) as router,
        servers.proxy(router) as proxy,
    ):
        assert_error(
            proxy.post("/v1/completions", SCORING), 400, "names no model", "/scoreproxy/models/"
        )
        assert_error(proxy.get("/tokenizer_info"), 400, "names no model")
        assert_error(proxy.post("/v1/completions", SCORING | {"model": "absent"}), 400, "absent")
        assert_error(proxy.post("/v1/completions", SCORING | {"model": "tiny", "n": 0}), 400)
        for path in ("/health", "/scoreproxy/status", "/scoreproxy/metrics", "/scoreproxy/"):
            assert proxy.get("/scoreproxy/models/tiny" + path).ok
        assert {m["status"]["value"] for m in router.get("/v1/models").json()["data"]} == {
            "unloaded"
        }

        assert_serves(proxy, "tiny", model="tiny")
        assert proxy.status()["settings_source"] == "read" and "probed" not in proxy.log
        first = proxy.status()["scorer_pid"]
        assert_serves(proxy, "other", "/scoreproxy/models/other/v1/completions")
        assert not is_running(first)
        in_parallel(lambda name: assert_serves(proxy, name, model=name), ["tiny", "other"] * 2)

        def client(name):
            for _ in range(20):
                proxy.ask("/v1/completions", **SCORING, model=name)

        loads = proxy.log.count("has loaded")
        in_parallel(client, ["tiny", "other"])
        assert proxy.log.count("has loaded") - loads <= 4

        base = "/scoreproxy/models/other"
        assert proxy.get(f"{base}/props").json()["model_path"].endswith("other.gguf")
        assert proxy.ask(f"{base}/v1/completions", prompt="a", max_tokens=1)["model"] == "other"
        by_url = responses(
            "local-completions", f"base_url={proxy.url}{base}/v1/completions", "own_choice"
        )
        assert responses(ScoreproxyLM(proxy.url, model="other"), None, "own_choice") == by_url


def test_a_sleeping_server_is_left_asleep():
    with servers.pair(models.path("tiny"), "--sleep-idle-seconds", 1) as proxy:

        def asleep():
            return proxy.upstream.get("/props").json()["is_sleeping"]

        def wakings():
            return proxy.upstream.log.count("server is exiting sleeping state")

        assert_serves(proxy, "tiny")  # the first score needs llama-server, for the model check
        wait_until(asleep)
        before = wakings()
        assert_serves(proxy, "tiny")
        assert proxy.tokenize("a") and proxy.get("/health").ok
        with servers.proxy(proxy.upstream):
            assert wakings() == before
        proxy.complete("a", max_tokens=1)
        wait_until(lambda: wakings() == before + 1, 5)


@pytest.mark.parametrize(
    ("served", "given", "phrase"),
    [
        ("tiny", "spm", "n_vocab"),
        ("tiny", "sliding", "n_params"),
        ("tuned", Q8, "other weights"),
    ],
)
def test_a_wrong_model_flag_is_a_409(served, given, phrase):
    with (
        servers.llama_server(models.path(served)) as upstream,
        servers.proxy(upstream, "--model", models.path(given), wait=None) as proxy,
    ):
        assert_error(proxy.post("/v1/completions", SCORING), 409, phrase, "--model", "verify_model")
        assert proxy.complete("a", max_tokens=1)["choices"]


def test_the_check_can_be_turned_off(tiny):
    with servers.proxy(
        tiny.upstream, "--model", models.path("other"), verify_model="false"
    ) as proxy:
        assert_serves(proxy, "other")
