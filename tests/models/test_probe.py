"""Which engine scores, and the probe of a llama-server whose process cannot be seen."""

import shlex
import shutil
from types import SimpleNamespace

import psutil
import pytest
from gguf import GGUFReader

from proxy.config.settings import Settings
from proxy.models.mirror import mirror_behind
from scorer import Scorer
from scorer.addresses import parse_address
from scorer.identity import FileVersion
from scorer.server.props import Props
from support import models, oracle, servers
from support.replies import E, assert_error
from support.texts import random_ids

IDS = random_ids("probe", 30)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
Q4_CACHE = ("-ctk", "q4_0", "-ctv", "q4_0")


def unseen(name, *flags, **settings):
    return servers.unseen_pair(models.path(name), *flags, **settings)


def assert_moved_to_the_server(proxy, *phrases):
    """Even the very first reply, and the log says why once."""
    replies = [proxy.ask("/v1/completions", **SCORING) for _ in range(2)]
    assert all(reply["system_fingerprint"].startswith("sp-server-") for reply in replies)
    status = proxy.status()
    assert (status["engine"], status["repeatable"], status["scorer_pid"]) == ("server", False, None)
    assert proxy.get("/health").ok
    (line,) = (line for line in proxy.log.splitlines() if "scoring on llama-server itself" in line)
    assert all(phrase in line for phrase in phrases), line


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_the_settings_of_a_hidden_process_are_not_guessed_at(kind):
    with unseen("tiny", "-ctk", kind, "-ctv", kind, "-np", 1, wait=None) as proxy:
        assert_moved_to_the_server(proxy, "upstream_flags")
        fields = {"n_predict": 1, "n_probs": 1, "cache_prompt": False, "logit_bias": [[500, 100]]}
        (own,) = proxy.upstream.ask("/completion", prompt=[7], **fields)["completion_probabilities"]
        assert proxy.scores([7, 500]) == pytest.approx([own["logprob"]], abs=1e-5)


def test_the_local_engine_asks_for_the_flags_and_a_named_file_changes_nothing():
    flags = ("--rope-freq-base", 500)
    with Scorer(models.path("tiny"), rope_freq_base=500) as scorer:
        expected = [token.logprob for token in scorer.score_tokens(IDS)[1:]]
    with servers.llama_server(models.path("tiny"), *flags) as server, servers.tunnel(server) as url:
        with servers.proxy(url, "--model", models.path("tiny"), wait=None) as proxy:
            assert_moved_to_the_server(proxy, "upstream_flags")
            oracle.assert_close(proxy.scores(IDS), expected)
        with servers.proxy(url, "--engine", "local", wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 501, "upstream_flags")
        with servers.proxy(url, "--engine", "local", upstream_flags="-c 2048", wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 409, "differ", "upstream_flags")
        line = shlex.join(map(str, (*flags, "--api-key", "hush")))
        with servers.proxy(url, upstream_flags=line) as told:
            assert told.scores(IDS) == expected and told.status()["settings_source"] == "read"
            assert "hush" not in told.log and "were probed" in told.log


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_the_process_is_read_as_other_systems_show_it(system, tmp_path, monkeypatch):
    """They identify no mapped file, and macOS lists only the sockets of one's own processes."""

    def denied(kind):
        raise psutil.AccessDenied

    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("temp = 0.5")
    variables = {
        "LLAMA_ARG_ROPE_FREQ_BASE": "500",
        "APPDATA": tmp_path,
        "XDG_CONFIG_HOME": tmp_path,
    }
    with servers.llama_server(models.path("tiny"), *Q4_CACHE, env=variables) as server:
        props, file = (
            Props.parse(server.get("/props").json()),
            FileVersion.of(str(models.path("tiny"))),
        )
        monkeypatch.setattr("scorer.system.sys", SimpleNamespace(platform=system))
        if system == "darwin":
            monkeypatch.setattr(psutil, "net_connections", denied)
        mirror = mirror_behind(parse_address(server.url), Settings(), props, file)
        assert not mirror.refusal and not mirror.process.holds(file) and mirror.process.is_running()
    expected = {"rope_freq_base": 500, "cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    assert mirror.settings.overrides() == expected and not mirror.process.is_running()


def test_a_file_that_was_replaced_by_a_light_fine_tune_is_not_taken_for_the_served_one(tmp_path):
    file = shutil.copy(models.path("tiny"), tmp_path / "model.gguf")
    with servers.llama_server(file) as server:
        tuned = shutil.copy(file, tmp_path / "tuned.gguf")
        GGUFReader(tuned, "r+").tensors[-1].data.flat[0] += 1e-3
        with servers.proxy(server, "--model", tuned, wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 409, "other weights")
        tuned.replace(file)
        with servers.proxy(server, wait=None) as proxy:
            assert_moved_to_the_server(proxy, "has changed since")


def test_a_server_on_a_gpu_scores_if_our_layers_would_run_on_the_cpu(tiny):
    with servers.tunnel(tiny.upstream) as url:
        with servers.proxy(url, upstream_flags="-ngl 99", wait=None) as proxy:
            assert_moved_to_the_server(proxy, "runs on a GPU", "0 of our 5 layers")
            assert "has loaded" not in proxy.log
        with servers.rpc_server() as gpu:
            for settings in (
                {"upstream_flags": "-ngl 1"},
                {"upstream_flags": "-ngl 99", "scorer_gpu_layers": 0},
                {"upstream_flags": "-ngl 99", "scorer_rpc": gpu.endpoint},
            ):
                with servers.proxy(url, **settings) as proxy:
                    assert proxy.status()["engine"] == "local"


def test_a_wrong_model_flag_is_a_409_on_every_engine():
    with servers.remote_server(models.path("other"), *Q4_CACHE) as server:
        for engine in ("auto", "server"):
            flags = "--model", models.path("tiny"), "--engine", engine
            with servers.proxy(server.remote_url, *flags, wait=None) as proxy:
                assert_error(proxy.post("/v1/completions", SCORING), 409, "--model", "other.gguf")


def test_a_copy_of_the_served_file_is_accepted(tiny, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(models.path("tiny").read_bytes())
    with servers.proxy(tiny.upstream, "--model", copy) as proxy:
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
        assert "were probed" in proxy.log and "probed" not in tiny.log


def test_a_file_that_is_out_of_reach():
    with servers.remote_pair(models.path("tiny"), wait=None) as proxy:
        assert_moved_to_the_server(proxy, "tiny.gguf", "cannot find")
        servers.wait_until(lambda: "tiny.gguf, engine: server" in proxy.log)


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        ("import sys; sys.modules['llama_cpp'] = None", "cannot be imported"),
        (
            "import sys\nif 'scorer.worker.scoring' in sys.orig_argv:\n"
            "    import llama_cpp; llama_cpp.llama_model_load_from_file = lambda *_: None",
            "tiny.gguf",
        ),
    ],
    ids=["import", "load"],
)
def test_a_binding_that_fails(tiny, tmp_path, code, phrase):
    with servers.proxy(tiny.upstream, env=servers.preloaded(tmp_path, code), wait=None) as proxy:
        assert_moved_to_the_server(proxy, phrase)
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))


def test_a_setting_of_the_users_own_is_never_dropped_for_the_server_engine():
    with servers.remote_pair(models.path("tiny"), wait=None, scorer_rope_freq_base=500) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 503, "cannot find")
