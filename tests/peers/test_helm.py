"""The real HELM, configured as the manual says, against its own HuggingFaceClient."""

import functools
import json

import numpy as np
import pytest
import yaml

from support import models, oracle, peers, servers

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

DEPLOYMENTS, TOKENIZERS, COMMAND = peers.documented("clients.md", "HELM")
SCORING = ("separate_original", "separate_calibrated")
METHODS = (*SCORING, "joint")  # the last one generates a letter


def helm(folder, twin, url=None, methods=METHODS, check=True):
    """Runs the manual's command on a server, or else on Transformers."""
    deployments, tokenizers = yaml.safe_load(DEPLOYMENTS), yaml.safe_load(TOKENIZERS)
    source = {"pretrained_model_name_or_path": str(twin)}
    tokenizers["tokenizer_configs"][0]["tokenizer_spec"]["args"] = source
    client = deployments["model_deployments"][0]["client_spec"]
    if url:
        client["args"]["base_url"] = f"{url}/v1"
    else:
        client["class_name"] = "helm.clients.huggingface_client.HuggingFaceClient"
        client["args"] = source | {"torch_dtype": "torch.float32", "apply_chat_template": False}
    (folder / "prod_env").mkdir()
    (folder / "prod_env" / "model_deployments.yaml").write_text(yaml.safe_dump(deployments))
    (folder / "prod_env" / "tokenizer_configs.yaml").write_text(yaml.safe_dump(tokenizers))
    entries = " ".join(f"own_choice:method={method},model=local/mine" for method in methods)
    return peers.run("helm", COMMAND.replace("own_choice:model=local/mine", entries), folder, check)


def results(folder, method):
    """Each request's completion, and each question's statistics by name."""
    (run,) = folder.glob(f"benchmark_output/runs/mine/*{method}*")
    states = json.loads((run / "scenario_state.json").read_text("utf-8"))["request_states"]
    statistics = {}
    for question in json.loads((run / "per_instance_stats.json").read_text("utf-8")):
        for stat in question["stats"]:
            statistics.setdefault(stat["name"]["name"], []).append(stat.get("mean"))
    return [state["result"]["completions"][0] for state in states], statistics


@pytest.fixture(scope="module")
def reference(twin, tmp_path_factory):
    @functools.cache
    def folder_of(name):
        helm(folder := tmp_path_factory.mktemp("theirs"), twin(name))
        return folder

    return folder_of


def assert_same_scores(folder, reference):
    for method in SCORING:
        (ours, our_stats), (theirs, their_stats) = (results(f, method) for f in (folder, reference))
        assert len(our_stats["predicted_index"]) == 6
        for name in ("predicted_index", "exact_match"):
            assert our_stats[name] == their_stats[name]
        oracle.assert_close(our_stats["max_prob"], their_stats["max_prob"], oracle.TOLERANCE / 4)
        scores = [[completion["logprob"] for completion in side] for side in (ours, theirs)]
        print(f"{method}, worst of {len(ours)}: {np.abs(np.subtract(*scores)).max():.2g}")
        oracle.assert_close(*scores)


@pytest.mark.parametrize("name", ["smol", "spm"])
def test_a_proxy_beside_llama_server(request, twin, reference, tmp_path, name):
    helm(tmp_path, twin(name), request.getfixturevalue(name).url)
    assert_same_scores(tmp_path, reference(name))
    ours, theirs = (results(folder, "joint")[0] for folder in (tmp_path, reference(name)))
    assert len(ours) == 6
    assert [c["text"].strip() for c in ours] == [c["text"].strip() for c in theirs]


@pytest.mark.parametrize("where", ["file", "server engine"])
def test_a_proxy_on_a_file_or_on_the_server_engine(spm, twin, reference, tmp_path, where):
    if where == "file":
        proxy = servers.scorer_alone(models.path("spm"))
    else:
        proxy = servers.proxy(spm.upstream, "--engine", "server")
    with proxy:
        helm(tmp_path, twin("spm"), proxy.url, SCORING)
    assert_same_scores(tmp_path, reference("spm"))
