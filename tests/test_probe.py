"""A llama-server whose process cannot be seen is probed."""

import shlex

import pytest

from tests.support import models, oracle, servers
from tests.support.replies import E, assert_error
from tests.support.texts import random_ids

IDS = random_ids("probe", 30)
SCORING = E | {"prompt": IDS, "max_tokens": 0}
Q4_CACHE = ("-ctk", "q4_0", "-ctv", "q4_0")


def unseen(name, *flags, **settings):
    return servers.unseen_pair(models.path(name), *flags, **settings)


@pytest.mark.parametrize(
    ("name", "kind"), [("tiny", "f16"), ("tiny", "q8_0"), ("tiny", "q4_0"), ("smol-Q4_K_M", "q4_0")]
)
def test_the_type_of_cache_is_found_and_its_limits_are_said_once(name, kind):
    with unseen(name, "-ctk", kind, "-ctv", kind, wait=None) as proxy:
        first, second = (proxy.ask("/v1/completions", **SCORING) for _ in range(2))
        assert first["system_fingerprint"] == second["system_fingerprint"]
        assert first["system_fingerprint"].count("-") == (1 if kind == "f16" else 2)
        status = proxy.status()
        assert status["settings"] == {"cache_type_k": kind, "cache_type_v": kind}
        assert status["settings_source"] == "probed"
        assert proxy.log.count("cannot be ruled out") == 1


@pytest.mark.parametrize(
    ("name", "flags", "phrases"),
    [
        ("tiny", ("--rope-freq-base", 13000), ("frequency base", "rope_freq_base")),
        ("tiny", ("--rope-scaling", "yarn", "--rope-scale", 4), ("YaRN", "scorer.rope_scaling")),
        ("tiny", ("--control-vector", models.FOLDER / "control.gguf"), ("scorer.control_vector",)),
        ("spm", ("--override-kv", "tokenizer.ggml.add_bos_token=bool:false"), ("add_bos: false",)),
    ],
)
def test_a_refusal_names_the_cause_and_the_flags_end_it(name, flags, phrases):
    with unseen(name, *flags, wait=None) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 409, *phrases)
        line = shlex.join(map(str, (*flags, "--api-key", "hush")))
        with servers.tunnel(proxy.upstream) as url, servers.proxy(url, upstream_flags=line) as told:
            assert told.scores(IDS) and told.status()["settings_source"] == "read"
            assert "hush" not in told.log


def test_other_weights_are_refused_under_a_coarse_cache_too():
    with unseen("other", *Q4_CACHE, wait=None, model=models.path("tiny")) as proxy:
        assert_error(proxy.post("/v1/completions", SCORING), 409, "other weights")


def test_a_copy_of_the_served_file_is_accepted(tiny, tmp_path):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(models.path("tiny").read_bytes())
    with servers.proxy(tiny.upstream, "--model", copy) as proxy:
        oracle.assert_close(proxy.scores(IDS), oracle.scores("tiny", IDS))
        assert "weights cannot be seen" in proxy.log and "probed" not in tiny.log
