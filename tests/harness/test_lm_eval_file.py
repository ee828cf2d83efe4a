"""Our lm-eval backend on a file, its chat templates, and its generation."""

import json
import os
import subprocess
from contextlib import closing

import psutil
import pytest
from lm_eval.api.instance import Instance
from transformers import AutoModelForCausalLM, AutoTokenizer

from proxy.harness import hf_arguments, llama_server
from proxy.harness.backend import ScoreproxyLM
from scorer import InputError, LoadError, ScorerError
from support import models, oracle, servers
from support.harness import TASKS, evaluate, responses
from support.replies import spelled

QUESTION = [{"role": "user", "content": "Which gas?"}]


def on_file(name, **arguments):
    return closing(ScoreproxyLM(pretrained=models.path(name), threads=1, **arguments))


def generate(lm, prompt="The list: a a a a", count=1, **arguments):
    request = Instance("generate_until", {}, (prompt, {"max_gen_toks": 12} | arguments), 0)
    texts = lm.generate_until([request] * count, disable_tqdm=True)
    return texts if count > 1 else texts[0]


def command(tasks, *flags, **variables):
    """Each run imports PyTorch and indexes all of lm-eval's tasks, so its tests are opt-in."""
    words = [f"{servers.SCOREPROXY}-eval", "--model", "scoreproxy", "--include_path", TASKS]
    words += ["--tasks", tasks, "--model_args", f"pretrained={models.path('tiny')}", *flags]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.parametrize(
    ("name", "tasks"), [("smol", ["own_generate"]), ("spm", ["own_choice", "own_rolling"])]
)
def test_a_file_gives_the_values_of_the_proxy(request, name, tasks):
    remote = ScoreproxyLM(request.getfixturevalue(name).url, max_length=24)
    with on_file(name, max_length=24) as local:
        for task in tasks:
            assert responses(local, None, task) == responses(remote, None, task)
        assert local.tokenizer_name.split("-")[1] == remote.tokenizer_name.split("-")[1]


def test_one_copy_of_the_weights_is_loaded_at_a_time(monkeypatch):
    before, seen, running = set(psutil.Process().children()), [], llama_server.running

    def children():
        lines = (" ".join(c.cmdline()) for c in set(psutil.Process().children()) - before)
        return sorted(w for line in lines for w in ("scoring", "--port") if w in line)

    def watched(*arguments):
        seen.append(children())
        return running(*arguments)

    monkeypatch.setattr(llama_server, "running", watched)
    with on_file("tiny") as lm:
        assert children() == []
        first = responses(lm, None, "own_choice")
        assert children() == ["scoring"]
        assert generate(lm, grammar=spelled("yes")) == "yes"
        assert seen == [[]] and children() == []
        assert responses(lm, None, "own_choice") == first
    assert set(psutil.Process().children()) == before


@pytest.mark.peers
def test_the_command_needs_llama_server_only_to_generate(tmp_path):
    done = command("own_choice,own_rolling", "--output_path", tmp_path, LLAMA_SERVER="absent")
    assert done.returncode == 0, done.stderr[-2000:]
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert results["model_name"] == results["config"]["model_path"] == str(models.path("tiny"))
    assert results["config"]["repeatable"] is True

    done = command("own_choice,own_generate", LLAMA_SERVER="absent")
    assert done.returncode == 2 and "generation tasks need llama-server" in done.stderr
    assert "Scoring" not in done.stderr and "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def gemma_proxies():
    file = models.path("gemma_chat")
    with servers.pair(file) as served, servers.scorer_alone(file) as alone:
        yield served, alone


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}])
def test_gemma_4_is_rendered_as_transformers_does_with_or_without_llama_server(
    gemma_proxies, thinking
):
    tokenizer = AutoTokenizer.from_pretrained(models.smol_folder())
    tokenizer.chat_template = models.template("google-gemma-4-31B-it").read_text()
    expected = tokenizer.apply_chat_template(
        QUESTION, tokenize=False, add_generation_prompt=True, **thinking
    )
    assert ("<|think|>" in expected) == bool(thinking)
    with on_file("gemma_chat", **thinking) as local:
        lms = [local, *(ScoreproxyLM(proxy.url, **thinking) for proxy in gemma_proxies)]
        assert [lm.apply_chat_template(QUESTION) for lm in lms] == [expected] * 3
        first, *others = (responses(lm, None, "own_choice", apply_chat_template=True) for lm in lms)
        assert others == [first, first]


def test_a_model_without_a_template_is_refused_unless_it_is_given_one(spm, tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        evaluate("scoreproxy", f"base_url={spm.url}", "own_choice", apply_chat_template=True)
    file = tmp_path / "own.jinja"
    file.write_bytes("Q: {{ messages[0].content }}\r\nA:\r\n".encode("utf-8-sig"))
    lm = ScoreproxyLM(spm.url, chat_template=file)
    assert lm.apply_chat_template(QUESTION) == "Q: Which gas?\nA:"


def test_choices_are_scored_with_thinking_off_and_both_caches_keep_that_apart(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))

    def run(arguments, answers="answers"):
        options = {"use_cache": str(tmp_path / answers), "cache_requests": True}
        arguments = f"pretrained={models.path('thinker')},{arguments}"
        results = evaluate(
            "scoreproxy", arguments, "own_choice", apply_chat_template=True, **options
        )
        sample = results["samples"]["own_choice"][0]
        return sample["arguments"][0][0].endswith("<think>\n"), sample["resps"]

    default, on = run(""), run('chat_template_args={"enable_thinking": true}')
    assert default == run("enable_thinking=False") == run("", "again")  # from cached requests
    assert (default[0], on[0]) == (False, True) and default[1] != on[1]
    with on_file("thinker") as lm:  # what a task that generates is given
        assert lm.apply_chat_template(QUESTION).endswith("<think>\n")
    assert len(list(tmp_path.glob("*requests-*"))) == 3


@pytest.mark.parametrize("think_end", ["</think>", "<|done|>", 12])
def test_stop_strings_apply_only_to_the_answer(think_end, caplog):
    # In this vocabulary both are control tokens, which llama-server leaves out of a text.
    end = "<[11]>" if think_end == "</think>" else "<[12]>"
    with on_file("thinker", think_end_token=think_end) as lm:
        grammar = rf'root ::= "a\nb" {end} "blue\nmore"'
        assert generate(lm, until=["\n"], grammar=grammar, max_gen_toks=30) == "blue"
        assert generate(lm, until=["\n"], grammar=spelled("a\nb")) == "a"
        assert "still thinking" not in caplog.text
        assert generate(lm, grammar="root ::= [a-z]{200}", max_gen_toks=2) == ""
        assert "1 of 1 replies were still thinking" in caplog.text


def test_stop_strings_apply_only_to_the_answer_over_http(tiny):
    lm, grammar = (
        ScoreproxyLM(tiny.url, think_end_token="</think>"),
        spelled("<think>a\nb</think>blue\nmore"),
    )
    assert generate(lm, until=["\n"], grammar=grammar, max_gen_toks=40) == "blue"


def test_the_servers_samplers_never_leak_and_transformers_names_are_translated():
    prompt = "The list: a a a a"
    model = AutoModelForCausalLM.from_pretrained(models.smol_folder(), dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(models.smol_folder())
    ids = tokenizer(prompt, return_tensors="pt")

    def expected(**arguments):
        drawn = model.generate(**ids, max_new_tokens=12, do_sample=False, **arguments)[0]
        return tokenizer.decode(drawn[len(oracle.encode(prompt)) :], skip_special_tokens=True)

    assert expected() != expected(repetition_penalty=1.8)
    flags = ["--repeat-penalty", 2, "--presence-penalty", 2, "--dry-multiplier", 2, "--top-k", 1]
    flags += ["--logit-bias", "278+100", "--mirostat", 2, "--seed", 1, "-r", " a", "-n", 100]
    with servers.pair(models.path("smol"), *flags, scorer_fast=True) as proxy:
        lm = ScoreproxyLM(proxy.url)
        assert generate(lm, prompt) == expected()
        assert generate(lm, prompt, repetition_penalty=1.8) == expected(repetition_penalty=1.8)
        assert len(set(generate(lm, "Once", 3, do_sample=True, temperature=1.0))) == 3
        with pytest.raises(ValueError, match="num_beams=4"):
            generate(lm, num_beams=4)


@pytest.mark.parametrize("where", ["file", "proxy", "llama-server"])
def test_generation_stops_at_a_token_and_not_at_its_spelling(thinker, where):
    url = {"proxy": thinker.url, "llama-server": thinker.upstream.url}.get(where)
    (apple,), (a,), (pie,) = map(oracle.encode, (" apple", " a", " pie"))
    tokens = [apple, 12, pie, a, pie]  # 12 is a control token, with no text
    # The emoji is spelled out, since build 9222 aborts on a grammar that names a part of one.
    grammar = 'root ::= "🦩" ' + " ".join(f"<[{token}]>" for token in tokens)
    with closing(ScoreproxyLM(url)) if url else on_file("thinker") as lm:
        asked = [{}, {"stop_token_ids": [a]}, {"eos_token_id": 12}, {"stop": " pie"}]
        asked += [{"stop_token_ids": f"[{a}, {apple}]"}, {"stop_token_ids": a, "until": "pp"}]
        requests = [
            Instance(
                "generate_until", {}, ("A", {"max_gen_toks": 20, "grammar": grammar} | some), 0
            )
            for some in asked
        ]
        texts = [" apple pie a pie", " apple pie", " apple", " apple", "", " a"]
        assert lm.generate_until(requests) == [f"🦩{text}" for text in texts]
        for wrong, message in (([49152], "outside the vocabulary"), (["a"], "must be a token id")):
            with pytest.raises(ScorerError, match=message):
                generate(lm, stop_token_ids=wrong)


@pytest.mark.peers
def test_the_command_takes_stop_token_ids(tmp_path):
    every = f"stop_token_ids=[{','.join(map(str, range(20000)))}]"
    flags = ["--gen_kwargs", every, "--log_samples", "--output_path", tmp_path]
    done = command("own_generate", *flags)
    assert done.returncode == 0, done.stderr[-2000:]
    lines = next(tmp_path.rglob("samples*.jsonl")).read_text().splitlines()
    cut = [json.loads(line)["filtered_resps"][0] for line in lines]
    with on_file("tiny") as lm:
        whole = responses(lm, None, "own_generate")
    assert cut != whole and all(map(str.startswith, whole, cut))


@pytest.mark.peers
def test_a_folder_and_gguf_file_name_a_model_as_for_hf(tmp_path):
    arguments = f"pretrained={models.FOLDER},gguf_file={models.path('other').name}"
    flags = ["--model_args", arguments, "--output_path", tmp_path]
    done = command("own_choice", *flags)
    assert done.returncode == 0, done.stderr[-2000:]
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert results["model_name"] == results["config"]["model_path"] == str(models.path("other"))


def test_gguf_file_is_found_in_a_subfolder_and_in_a_repository(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit = "a" * 40
    snapshot = tmp_path / "models--own--tiny" / "snapshots" / commit
    (snapshot / "f32").mkdir(parents=True)
    (snapshot / "f32" / "m.gguf").symlink_to(models.path("tiny"))
    with on_file("tiny") as lm:
        expected = lm.tokenizer_name  # it holds the fingerprint
    for place in ({"pretrained": snapshot}, {"pretrained": "own/tiny", "revision": commit}):
        with closing(ScoreproxyLM(gguf_file="m.gguf", subfolder="f32", **place)) as lm:
            assert lm.tokenizer_name == expected
        with pytest.raises(LoadError, match=r"absent\.gguf"):
            ScoreproxyLM(gguf_file="absent.gguf", **place)
    with pytest.raises(InputError, match="need pretrained=FOLDER"):
        ScoreproxyLM(gguf_file="m.gguf")


def test_a_device_is_used_or_refused(tiny):
    for device, name in {"cuda": "CUDA0", "mps": "MTL0", "npu": "npu"}.items():
        assert hf_arguments.device_settings(device) == {"device": name}
    with on_file("tiny", device="cuda:1") as lm, pytest.raises(LoadError, match="names CUDA1"):
        responses(lm, None, "own_choice")
    with pytest.raises(InputError, match="--device cuda:1 applies only with pretrained"):
        ScoreproxyLM(tiny.url, device="cuda:1")
    with servers.rpc_server() as first, servers.rpc_server() as second:
        idle = [psutil.Process(server.process.pid).memory_info().rss for server in (first, second)]
        with on_file("tiny", device="RPC1", rpc=[first.endpoint, second.endpoint]) as lm:
            responses(lm, None, "own_choice")
            now = [
                psutil.Process(server.process.pid).memory_info().rss for server in (first, second)
            ]
    assert now[0] - idle[0] < 10e6 < now[1] - idle[1]


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("own_choice", ["--device", "cuda:0"], "names CUDA0"),
        ("own_choice", ["--model_args", "device=Vulkan1"], "names Vulkan1"),
        ("own_generate", ["--gen_kwargs", "num_beams=4"], "num_beams=4"),
    ],
)
@pytest.mark.peers
def test_the_command_refuses_without_a_traceback(task, flags, message):
    done = command(task, *flags)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr[-2000:]
    assert message in done.stderr.splitlines()[-1]
