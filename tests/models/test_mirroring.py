"""Scores are those of the model as llama-server runs it, under a fingerprint of their own."""

import hashlib
from contextlib import closing, contextmanager

import pytest

from proxy.harness.backend import ScoreproxyLM
from scorer import Scorer
from support import models, oracle, servers
from support.harness import responses
from support.replies import E, assert_error
from support.texts import random_ids

IDS = random_ids("mirror", 120)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
Q4_CACHE = ("-ctk", "q4_0", "-ctv", "q4_0")
YARN = ("--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 256, "--yarn-beta-fast", 8)


def seeing_no_process(folder):
    """As under systemd, so that the flags are all that there is to read."""
    code = "import psutil\npsutil.net_connections = lambda kind: []"
    return servers.preloaded(folder, code)


def launched(name, *flags, folder):
    return servers.launched(models.path(name), *flags, env=seeing_no_process(folder))


@contextmanager
def routed(name, *flags, folder):
    options = "".join(
        f"{flag.lstrip('-')} = {value}\n" for flag, value in zip(*[iter(flags)] * 2, strict=True)
    )
    preset = folder / "models.ini"
    preset.write_text(f"[real]\nmodel = {models.path(name)}\nalias = nickname\n{options}")
    empty_cache = {"LLAMA_CACHE": str(folder / "cache"), "HF_HOME": str(folder / "cache")}
    with (
        servers.llama_server(None, "--models-preset", preset, env=empty_cache) as router,
        servers.proxy(router, env=seeing_no_process(folder), upstream_flags="-c 2048") as proxy,
    ):
        proxy.url += "/scoreproxy/models/real"
        yield proxy


def beside(name, *flags, folder=None, **settings):
    return servers.pair(models.path(name), *flags, **settings)


def scored(proxy):
    reply = proxy.ask("/v1/completions", **SCORING)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:], reply["system_fingerprint"]


def by_the_library(name="tiny", **settings):
    with Scorer(models.path(name), threads=1, **settings) as scorer:
        return [token.logprob for token in scorer.score_tokens(IDS)[1:]], scorer.fingerprint


def plain_fingerprint(name="tiny"):
    return "sp-" + hashlib.sha256(models.path(name).read_bytes()).hexdigest()[:16]


def assert_differs_from_the_file(scores):
    assert abs(scores - oracle.scores("tiny", IDS)).max() > 5 * oracle.TOLERANCE


WAYS = pytest.mark.parametrize("way", [launched, routed, beside])


@WAYS
def test_rope_an_override_and_a_control_vector_against_transformers(way, tmp_path):
    override, vector = "llama.attention.layer_norm_rms_epsilon=float:0.01", models.path("control")
    flags = ["--rope-freq-base", 13000, "--override-kv", override]
    with way("tiny", *flags, "--control-vector-scaled", f"{vector}:0.5", folder=tmp_path) as proxy:
        (scores, fingerprint), status = scored(proxy), proxy.status()
        assert ("probed" in proxy.log) == (way is not beside)
    rope = {"rope_type": "default", "rope_theta": 13000.0}
    oracle.assert_close(
        scores, oracle.changed_scores(IDS, 0.5, rope_parameters=rope, rms_norm_eps=0.01)
    )
    assert (status["settings"]["rope_freq_base"], status["settings_source"]) == (13000, "read")
    assert fingerprint.startswith(plain_fingerprint() + "-")
    copy = tmp_path / "renamed.gguf"
    copy.write_bytes(vector.read_bytes())
    settings = {"rope_freq_base": 13000, "override_kv": override, "control_vector": f"{copy}:0.5"}
    assert (scores, fingerprint) == by_the_library(**settings)


@WAYS
def test_a_quantised_cache(way, tmp_path):
    with way("tiny", *Q4_CACHE, folder=tmp_path) as proxy:
        scores, fingerprint = scored(proxy)
        config = ScoreproxyLM(proxy.url).get_model_info()
    assert_differs_from_the_file(scores)
    assert (scores, fingerprint) == by_the_library(cache_type_k="q4_0", cache_type_v="q4_0")
    assert config["scorer_settings"] == {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    assert config["settings_source"] == "read" and fingerprint != plain_fingerprint()


def test_yarn_and_a_range_of_layers_against_transformers():
    steering = ("--control-vector", models.path("control"), "--control-vector-layer-range", 2, 2)
    with beside("tiny", *YARN, *steering) as proxy:
        scores = proxy.scores(IDS)
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "beta_fast": 8.0}
    rope["original_max_position_embeddings"] = 256
    oracle.assert_close(scores, oracle.changed_scores(IDS, 1, layers=[2], rope_parameters=rope))


def test_variables_are_read_and_a_restart_is_noticed_without_the_media_marker():
    fixed = {"LLAMA_MEDIA_MARKER": "<media>"}
    with servers.llama_server(models.path("tiny"), "--api-key", "hush", env=fixed) as upstream:
        with servers.proxy(upstream, upstream_api_key="hush") as proxy:
            proxy.headers = {"Authorization": "Bearer hush"}
            assert scored(proxy)[1] == plain_fingerprint()
            upstream.stop()
            changed = fixed | {"LLAMA_ARG_ROPE_FREQ_BASE": "500"}
            with servers.llama_server(models.path("tiny"), port=upstream.port, env=changed):
                assert scored(proxy) == by_the_library(rope_freq_base=500)
                assert "hush" not in proxy.log + proxy.get("/scoreproxy/status").text


def test_a_config_file_counts_exactly_if_the_build_reads_it(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("rope-freq-base = 500\ntemp = 0.25\n")
    environment = {"XDG_CONFIG_HOME": str(tmp_path)}
    with servers.llama_server(models.path("tiny"), env=environment) as upstream:
        defaults = upstream.get("/props").json()["default_generation_settings"]["params"]
        with servers.proxy(upstream) as proxy:
            expected = 500 if defaults["temperature"] == 0.25 else None
            assert proxy.status()["settings"].get("rope_freq_base") == expected


def test_a_unix_socket_is_followed_to_its_process(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "l.sock"
    with servers.llama_server(models.path("tiny"), "--host", path, *Q4_CACHE, health=None):
        with servers.proxy(f"unix:{path}") as proxy:
            assert proxy.status()["settings_source"] == "read" and "probed" not in proxy.log


def test_an_explicit_setting_wins():
    with beside("tiny", "--rope-freq-base", 500, scorer_rope_freq_base=10000) as proxy:
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
        assert proxy.log.count("scorer.rope_freq_base differs") == 1


def test_an_overridden_bos_is_mirrored():
    with beside("spm", "--override-kv", "tokenizer.ggml.add_bos_token=bool:false") as proxy:
        oracle.assert_close(proxy.scores(IDS), oracle.scores("spm", IDS))


def test_what_cannot_be_mirrored_is_refused_and_the_rest_goes_on(tmp_path):
    vector = tmp_path / "gone.gguf"
    vector.write_bytes(models.path("control").read_bytes())
    with servers.llama_server(models.path("tiny"), "--control-vector", vector) as upstream:
        vector.unlink()
        with servers.proxy(upstream) as proxy:
            oracle.assert_close(proxy.scores(IDS), oracle.changed_scores(IDS, steering=1.0))
            assert proxy.status()["engine"] == "server"
        with servers.proxy(upstream, "--engine", "local", wait=None) as proxy:
            assert_error(proxy.post("/v1/completions", SCORING), 501, "control vector", "gone.gguf")
            assert proxy.tokenize("a") and proxy.complete("a", max_tokens=1)


def test_an_alias_on_a_router_is_checked_and_mirrored(tmp_path):
    with routed("tiny", "--rope-freq-base", 500, folder=tmp_path) as proxy:
        proxy.url = proxy.url.replace("/real", "/nickname")
        assert scored(proxy) == by_the_library(rope_freq_base=500)
        assert proxy.status()["settings_source"] == "read"


def test_longrope_takes_llama_servers_side_at_any_length():
    short_factors = oracle.scores("tiny", IDS)
    with beside("longrope", "-np", 1, scorer_initial_context=256) as proxy:
        long_factors, fingerprint = scored(proxy)
        assert_differs_from_the_file(long_factors)
        assert fingerprint == plain_fingerprint("longrope")
        own = proxy.upstream.ask("/completion", prompt=IDS, n_predict=1, n_probs=1)
        ((best,),) = (entry["top_logprobs"] for entry in own["completion_probabilities"])
        oracle.assert_close(proxy.scores([*IDS, best["id"]])[-1:], [best["logprob"]])
    with beside("longrope", "-np", 1, "-c", 512) as proxy:
        longest = proxy.scores(IDS + [700] * (512 - len(IDS)))
        oracle.assert_close(longest[: len(short_factors)], short_factors)
        assert scored(proxy)[1] != fingerprint
        assert proxy.status()["settings"]["longrope"] == "short"


def test_generation_on_a_file_runs_with_the_scorers_settings():
    settings = {"rope_freq_base": 500, "control_vector": models.path("control"), "longrope": "long"}
    flags = ("--rope-freq-base", 500, "--control-vector", models.path("control"))
    letters = {"grammar": "root ::= [a-z ]+"}  # some builds fail on a random model's stray bytes
    with closing(ScoreproxyLM(pretrained=models.path("longrope"), threads=1, **settings)) as lm:
        with beside("longrope", *flags) as proxy:
            expected = responses(ScoreproxyLM(proxy.url), None, "own_generate", gen_kwargs=letters)
        assert responses(lm, None, "own_generate", gen_kwargs=letters) == expected
