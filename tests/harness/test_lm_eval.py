"""The real lm-eval through the proxy, against its own `hf` backend."""

import functools
import json
import os
import subprocess

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from proxy.harness.backend import ScoreproxyLM
from scorer.errors import LoadError, ServerChanged
from support import models, oracle, servers
from support.harness import TASKS, evaluate, responses

WINDOW = 16
# Indexing them would take most of a command's time.
WITHOUT_LM_EVALS_TASKS = """
from functools import partialmethod
from lm_eval.tasks import TaskManager
TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)
"""


@functools.cache
def hf(name, task, max_length=2048, **options):
    tokenizer = AutoTokenizer.from_pretrained(models.smol_folder())
    tokenizer.chat_template = models.CHAT_TEMPLATE
    folder = str(models.hf_folder(name))
    lm = HFLM(folder, tokenizer=tokenizer, device="cpu", dtype="float32", max_length=max_length)
    return responses(lm, None, task, **options)


def assert_same_choices(actual, expected):
    oracle.assert_close([score for score, _ in actual], [score for score, _ in expected])
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]


def completions(proxy, extra=""):
    return f"base_url={proxy.url}/v1/completions,{extra}"


def instance(*arguments):
    return Instance("loglikelihood", {}, arguments, 0)


@pytest.mark.parametrize(
    "extra",
    ["batch_size=1", "batch_size=8", "num_concurrent=8", "tokenized_requests=False,batch_size=1"],
)
def test_local_completions(tiny, extra):
    actual = responses("local-completions", completions(tiny, extra), "own_choice")
    assert_same_choices(actual, hf("tiny", "own_choice"))


def test_local_completions_rolling(tiny):
    actual = responses(
        "local-completions", completions(tiny, f"max_length={WINDOW + 2}"), "own_rolling"
    )
    oracle.assert_close(actual, hf("tiny", "own_rolling", WINDOW))


def test_local_completions_generation(smol):
    assert responses("local-completions", completions(smol), "own_generate") == hf(
        "smol", "own_generate"
    )


def test_the_gguf_backend(tiny):
    actual = responses("gguf", f"base_url={tiny.url}", "own_choice")
    assert_same_choices(actual, hf("tiny", "own_choice"))


def test_ids_text_and_our_backend_agree_on_a_sentencepiece_model(spm):
    samples = evaluate("local-completions", completions(spm), "own_choice")["samples"]["own_choice"]
    by_ids = [response for sample in samples for response in sample["filtered_resps"]]
    expected = []
    for context, ending in (pair for sample in samples for pair in sample["arguments"]):
        whole, start = (
            spm.upstream.ask("/tokenize", content=text, add_special=True)["tokens"]
            for text in (context + ending, context)
        )
        expected.append(oracle.scores("spm", whole)[len(start) - 1 :].sum())
    oracle.assert_close([score for score, _ in by_ids], expected)
    as_text = completions(spm, "tokenized_requests=False")
    assert responses("local-completions", as_text, "own_choice") == by_ids
    assert responses("scoreproxy", f"base_url={spm.url}", "own_choice") == by_ids


def test_our_backend(smol, tiny):
    base = f"base_url={smol.url}"
    assert_same_choices(responses("scoreproxy", base, "own_choice"), hf("smol", "own_choice"))
    assert responses("scoreproxy", base, "own_generate") == hf("smol", "own_generate")
    rolling = responses("scoreproxy", f"base_url={tiny.url},max_length={WINDOW}", "own_rolling")
    oracle.assert_close(rolling, hf("tiny", "own_rolling", WINDOW))


def test_our_backend_on_a_bare_llama_server_with_a_key():
    with servers.llama_server(models.path("tiny"), "--api-key", "hush") as server:
        lm = ScoreproxyLM(
            f"{server.url}/v1/completions", api_key="hush", max_length=WINDOW, server_slots=2
        )
        assert_same_choices(responses(lm, None, "own_choice"), hf("tiny", "own_choice", WINDOW))
        oracle.assert_close(responses(lm, None, "own_rolling"), hf("tiny", "own_rolling", WINDOW))
        assert lm.get_model_info()["engine"] == "server"


def test_our_backend_generates_on_a_bare_llama_server(smol):
    generated = responses("scoreproxy", f"base_url={smol.upstream.url}", "own_generate")
    assert generated == hf("smol", "own_generate")


def test_local_completions_on_the_server_engine(tiny):
    with servers.proxy(tiny.upstream, "--engine", "server") as proxy:
        actual = responses("local-completions", completions(proxy, "batch_size=8"), "own_choice")
    assert_same_choices(actual, hf("tiny", "own_choice"))


def test_our_backend_truncates_as_hf_does(tiny):
    actual = responses("scoreproxy", f"base_url={tiny.url},max_length=12", "own_choice")
    assert_same_choices(actual, hf("tiny", "own_choice", 12))


def test_our_backend_truncates_at_the_servers_context_if_asked_to(spm):
    context = "word " * 3000
    ((score, _),) = ScoreproxyLM(spm.url, max_length=4096).loglikelihood([instance(context, "end")])
    kept = spm.tokenize(context + "end")[-2047:]
    assert score == spm.score(kept[:-1], [kept[-1:]])[0]["logprob"]


def test_our_backend_applies_the_chat_template(tiny):
    actual = responses("scoreproxy", f"base_url={tiny.url}", "own_choice", apply_chat_template=True)
    assert_same_choices(actual, hf("tiny", "own_choice", apply_chat_template=True))
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is"}]
    assert ScoreproxyLM(tiny.url).apply_chat_template(history, False).endswith("assistant\nIt is")


def test_the_request_cache_is_kept_apart_by_model(tiny, spm, tmp_path):
    def run(proxy):
        before = proxy.status()["tokens_requested"]
        cache = str(tmp_path / "cache")
        answers = responses("scoreproxy", f"base_url={proxy.url}", "own_choice", use_cache=cache)
        return answers, proxy.status()["tokens_requested"] > before

    first, _ = run(tiny)
    other, asked = run(spm)
    assert asked and other != first
    assert run(tiny) == (first, False)


def test_our_backend_retries_and_stops_when_the_model_changes():
    with servers.pair(models.path("tiny")) as proxy:
        lm, requests = ScoreproxyLM(proxy.url), [instance("a", " b")]
        before = lm.loglikelihood(requests)
        proxy.upstream.stop()
        with servers.llama_server(models.path("tiny"), port=proxy.upstream.port, health=None):
            assert lm.loglikelihood(requests) == before
        with (
            servers.llama_server(models.path("other"), port=proxy.upstream.port),
            pytest.raises(ServerChanged),
        ):
            lm.loglikelihood(requests)


def test_the_command_records_what_it_really_scored_and_no_key(tiny, tmp_path):
    command = [f"{servers.SCOREPROXY}-eval", "--model", "scoreproxy", "--tasks", "own_choice"]
    command += [
        "--trust_remote_code",
        "--model_args",
        f"base_url={tiny.url},api_key=hush-hush,enable_thinking=False",
        "--include_path",
        TASKS,
        "--output_path",
        tmp_path,
    ]
    env = os.environ | servers.preloaded(tmp_path, WITHOUT_LM_EVALS_TASKS)
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Scoring: 100%" in done.stderr
    (file,) = tmp_path.rglob("results*.json")
    fingerprint = tiny.complete("a", echo=True, max_tokens=0)["system_fingerprint"]
    results = json.loads(file.read_text())
    assert results["config"]["system_fingerprint"] == fingerprint
    assert results["config"]["chat_template_args"] == {"enable_thinking": False}
    assert results["model_name"] == file.parent.name == "tiny.gguf"
    assert "hush-hush" not in file.read_text() + done.stdout + done.stderr


def test_a_wrong_port_is_named_at_once(caplog, monkeypatch):
    def give_up(seconds):
        raise KeyboardInterrupt

    url = f"http://127.0.0.1:{servers.free_port()}"
    with pytest.raises(LoadError, match=f"nothing answers at {url}"):
        ScoreproxyLM(url, max_retries=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("time.sleep", give_up)
        ScoreproxyLM(url)
    assert f"nothing answers at {url}" in caplog.text
