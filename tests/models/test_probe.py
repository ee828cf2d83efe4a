"""Which engine scores, and the probe of a llama-server whose process cannot be seen."""

import shlex

import pytest

from scorer import Scorer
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
    (line,) = (line for line in proxy.log.splitlines() if "the local engine cannot" in line)
    assert all(phrase in line for phrase in phrases), line


def test_a_server_that_agrees_keeps_the_local_engine_and_the_probes_limits_are_said_once():
    with unseen("tiny", wait=None) as proxy:
        first, second = (proxy.ask("/v1/completions", **SCORING) for _ in range(2))
        assert first["system_fingerprint"] == second["system_fingerprint"]
        assert first["system_fingerprint"].count("-") == 1
        assert (proxy.status()["engine"], proxy.status()["settings_source"]) == ("local", "probed")
        assert proxy.log.count("cannot be ruled out") == 1 and "on the CPU" not in proxy.log


@pytest.mark.parametrize(("name", "kind"), [("tiny", "q8_0"), ("smol-Q4_K_M", "q4_0")])
def test_another_type_of_cache_is_not_guessed_at(name, kind):
    with unseen(name, "-ctk", kind, "-ctv", kind, wait=None) as proxy:
        assert_moved_to_the_server(proxy, "log-probabilities differ")


def test_unknown_rope_values_give_llama_servers_own_scores_also_with_its_file_named():
    with unseen("tiny", "--rope-freq-base", 500, model=models.path("tiny"), wait=None) as proxy:
        assert_moved_to_the_server(proxy, "log-probabilities differ")
        with Scorer(models.path("tiny"), rope_freq_base=500) as scorer:
            expected = [token.logprob for token in scorer.score_tokens(IDS)[1:]]
        oracle.assert_close(proxy.scores(IDS), expected)


@pytest.mark.parametrize(
    ("name", "flags", "phrase"),
    [
        ("tiny", ("--rope-freq-base", 13000), "RoPE"),
        ("tiny", ("--rope-scaling", "yarn", "--rope-scale", 4), "--engine server"),
        ("tiny", ("--control-vector", models.FOLDER / "control.gguf"), "control vector"),
        ("spm", ("--override-kv", "tokenizer.ggml.add_bos_token=bool:false"), "add_bos: false"),
    ],
)
def test_the_local_engine_alone_refuses_and_the_flags_end_that(name, flags, phrase):
    with unseen(name, *flags, wait=None, scorer_engine="local") as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 409, phrase)
        line = shlex.join(map(str, (*flags, "-ngl", 99, "--api-key", "hush")))
        with servers.tunnel(proxy.upstream) as url, servers.proxy(url, upstream_flags=line) as told:
            assert told.scores(IDS) and told.status()["settings_source"] == "read"
            assert "hush" not in told.log and told.log.count("while llama-server uses a GPU") == 1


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
        assert "weights cannot be seen" in proxy.log and "probed" not in tiny.log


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
