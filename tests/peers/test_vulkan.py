"""ggml's real Vulkan backend, on Mesa's software driver."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from support import devices, models, oracle, servers
from support.replies import in_parallel
from support.texts import prompt_tree, random_ids

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

HOME = models.CACHE / "vulkan"
VULKAN = {
    "LLAMA_CPP_LIB_PATH": str(HOME / "lib"),
    "VK_DRIVER_FILES": str(HOME / "mesa/share/vulkan/icd.d/lvp_icd.x86_64.json"),
    "GGML_VK_VISIBLE_DEVICES": "0",  # ggml passes over a software driver unless it is named
}
IDS = random_ids("vulkan", 70)


def on_vulkan(name, env=(), **settings):
    assert (HOME / "built").exists(), "the Vulkan backend is not built: use scripts/test --peers"
    proxy = servers.scorer_alone(models.path(name), env=VULKAN | dict(env), wait=None, **settings)
    proxy.scores([5, 6])  # this waits for the load, which is slow here
    return proxy


def assert_right(proxy, name, ids=IDS):
    scores, expected = proxy.scores(ids), oracle.scores(name, ids)
    print(f"{name}, worst of {len(scores)}: {np.abs(scores - expected).max():.2g}")
    oracle.assert_close(scores, expected)


@pytest.mark.parametrize("name", devices.FAMILIES)
def test_random_trees_with_a_small_cache_and_a_failed_batch(name, tmp_path):
    with on_vulkan(name, devices.spy(tmp_path), **devices.CRAMPED) as proxy:
        assert proxy.status()["devices"] == ["Vulkan0"]
        devices.assert_random_trees_are_right(proxy, name)


def test_a_real_model_scores_as_in_transformers():
    with on_vulkan("smol", scorer_batch_size=96) as proxy:
        assert_right(proxy, "smol")


def test_a_request_without_the_cache_repeats_under_load():
    prompts = prompt_tree(0, 8, 40)
    with on_vulkan("tiny", scorer_batch_size=96) as proxy:
        assert proxy.status()["repeatable"] is False
        alone = [proxy.scores(ids, cache_prompt=False) for ids in prompts]
        assert in_parallel(lambda ids: proxy.scores(ids, cache_prompt=False), prompts) == alone


def test_some_layers_on_the_device():
    with on_vulkan("tiny", scorer_gpu_layers=2, scorer_fast=True) as proxy:
        assert (proxy.status()["gpu_layers"], proxy.status()["devices"]) == (2, ["Vulkan0"])
        assert_right(proxy, "tiny")


def test_layers_are_fitted_to_the_free_memory():
    code = "from scorer.llama import devices; print(devices.find(())[1][0].free_bytes())"
    free = int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | VULKAN))
    # With this context, each of the four layers takes 134 MB for its KV.
    settings = {"scorer_fast": True, "scorer_initial_context": 2**18, "scorer_batch_size": 8}
    settings |= {"scorer_cache_type_k": "f32", "scorer_cache_type_v": "f32"}
    with on_vulkan("tiny", scorer_device_margin=free - 350_000_000, **settings) as proxy:
        layers = proxy.status()["gpu_layers"]
        assert 0 < layers < 5 and f"{layers} of 5 layers are on Vulkan0" in proxy.log
        assert_right(proxy, "tiny", IDS[:20])
    with on_vulkan("tiny", scorer_device_margin=2 * free, scorer_fast=True) as proxy:
        assert proxy.status()["devices"] == [] and "0 of 5 layers are on Vulkan0" in proxy.log
        assert_right(proxy, "tiny")


def test_the_check_passes(tmp_path):
    command = [sys.executable, "-m", "proxy.check.cli", models.path("tiny"), "--json", "r.json"]
    subprocess.run(command, env=os.environ | VULKAN, cwd=tmp_path, check=True)
    findings = {f["check"]: f for f in json.loads((tmp_path / "r.json").read_text())["findings"]}
    assert "llvmpipe" in findings["devices"]["summary"]
    assert findings["accuracy, long prompts"]["result"] == "pass"
