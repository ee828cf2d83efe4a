"""What each release documented still works: its config file, its variables and its requests.

`replies.json` holds a release's own answers, and each `COMMIT/config.yaml` that release's file. A
reply may gain fields, and lose none. To record a checkout: python -m tests.release.test_release DIR
"""

import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from proxy.cli import configure
from proxy.config.sources import load_settings, variable_of
from support import models, oracle, servers
from support.replies import E, chat_entries, events, join

FOLDER = Path(__file__).parent
REPLIES = FOLDER / "replies.json"
RELEASES = ("9f9e706", "50deb6f")

COMPLETE, CHAT, SCORE = "/v1/completions", "/v1/chat/completions", "/scoreproxy/score"
ECHO = E | {"prompt": "Hi there", "max_tokens": 1}
COUNT = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 2}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 1}
OPEN = {"continue_final_message": True, "add_generation_prompt": False}
SKY = {"context": "The sky is", "continuations": [" blue", " a fish"]}
MIDDLE = {"suffix": ", 5", "input_extra": [{"filename": "a.py", "text": "x = 1"}]}
FORCED = {"logit_bias": [[216, 100]], "return_token_ids": True}

# A request with no body is a GET.
REQUESTS = {
    "echo": (COMPLETE, ECHO),
    "echo alone": (COMPLETE, COUNT | {"echo": True}),
    "echo of ids and lists": (COMPLETE, ECHO | {"prompt": ["Hi", [504, 6376], ["The", 6376]]}),
    "echo of special tokens and bytes": (
        COMPLETE,
        ECHO | {"prompt": "<|im_start|>a🦩", "logprobs": 0, "max_tokens": 0},
    ),
    "echo and generation": (COMPLETE, E | COUNT | {"n": 2}),
    "echo, streamed": (COMPLETE, E | COUNT | {"stream": True}),
    "echo's other fields": (
        COMPLETE,
        ECHO
        | {"prompt": "Owls hunt at night", "truncate_prompt_tokens": 3, "lora": []}
        | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        | {"add_special_tokens": False, "cache_prompt": False},
    ),
    "prompt_logprobs": (
        COMPLETE,
        {"prompt": "Owls hunt at night", "prompt_logprobs": 2, "max_tokens": 0},
    ),
    "generated tokens": (COMPLETE, COUNT | {"logprobs": 1}),
    "generated tokens, streamed": (COMPLETE, COUNT | {"logprobs": 1, "stream": True}),
    "a split character": (COMPLETE, COUNT | {"prompt": "🦩" * 6, "logprobs": 0, "max_tokens": 3}),
    "a stop string": (COMPLETE, COUNT | {"logprobs": 0, "stop": "4", "max_tokens": 9}),
    "best_of": (COMPLETE, COUNT | {"best_of": 2}),
    "post_sampling_probs": (COMPLETE, COUNT | {"logprobs": 1, "post_sampling_probs": True}),
    "suffix": (COMPLETE, COUNT | MIDDLE | FORCED),
    "suffix on an engine": ("/v1/engines/any/completions", COUNT | FORCED | {"suffix": ""}),
    "chat": (CHAT, HELLO | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}),
    "chat, streamed": (CHAT, HELLO | {"logprobs": True, "top_logprobs": 1, "stream": True}),
    "chat's prompt": (CHAT, HELLO | {"prompt_logprobs": 0}),
    "chat's open message": (
        CHAT,
        {"messages": [*HELLO["messages"], {"role": "assistant", "content": "Hi"}], **OPEN}
        | {"prompt_logprobs": 0, "max_tokens": 0, "truncate_prompt_tokens": 3},
    ),
    "score": (SCORE, {"items": [SKY]}),
    "score's boundaries": (
        SCORE,
        {
            "items": [
                {"context": "bl", "continuations": ["ue", ""]},
                {"context": "The sky is ", "continuations": ["blue"]},
                {"context": "", "continuations": ["Hi"]},
                {"context": [504], "continuations": [[6376, 314]]},
            ]
        },
    ),
    "score's other fields": (
        SCORE,
        {"items": [SKY], "logprobs": 1, "truncate_prompt_tokens": 3, "model": "any", "lora": []}
        | {"cache_prompt": False, "add_special_tokens": False, "return_tokens_as_token_ids": True},
    ),
    "score of a middle": (SCORE, {"items": [SKY | MIDDLE]}),
    "a named model": (f"/scoreproxy/models/any{SCORE}", {"items": [SKY]}),
    "tokenize": ("/tokenize", {"prompt": "Hi there", "add_special_tokens": True}),
    "tokenize, llama-server's": ("/tokenize", {"content": "Hi there"}),
    "detokenize": ("/detokenize", {"tokens": [504, 6376]}),
    "tokenizer_info": ("/tokenizer_info", None),
    "health": ("/health", None),
    "status": ("/scoreproxy/status", None),
    "metrics": ("/scoreproxy/metrics", None),
    "score of messages": (
        SCORE,
        {"items": [{"messages": HELLO["messages"], "continuations": ["Hi"]}]},
    ),
    "tokenize messages": ("/tokenize", {"messages": HELLO["messages"]}),
    "named tokens": (COMPLETE, COUNT | {"logprob_token_ids": [504, 6376]}),
    "named tokens on chat": (CHAT, HELLO | {"logprob_token_ids": [504, 6376]}),
    "other spellings": (COMPLETE, ECHO | {"echo": 1, "logprobs": True, "max_tokens": 1.0}),
    "scores from the native route": ("/completion", ECHO),
    "an unknown field": (SCORE, {"items": [], "colour": 1}),
    "too long": (COMPLETE, ECHO | {"prompt": [504] * 3000}),
    "past a limit": (COMPLETE, ECHO | {"logprobs": 257}),
    "streamed prompt_logprobs": (COMPLETE, COUNT | {"prompt_logprobs": 1, "stream": True}),
}
# Only their type is compared: they differ between runs, machines or builds of llama-server.
VARYING = {
    *("created", "timings", "model", "model_path", "system_fingerprint", "chat_template"),
    *("cached_tokens", "tokens_requested", "tokens_cached", "tokens_decoded", "cache_bytes"),
    "scorer_pid",
}


@contextmanager
def proxy_on_smol(upstream, config, **options):
    fim = {"fim_tokens_pre": 10, "fim_tokens_suf": 11, "fim_tokens_mid": 12}
    with servers.proxy(upstream, "--config", config, **fim, **options) as proxy:
        proxy.complete(**REQUESTS["suffix"][1])  # the status knows the order only after this
        proxy.complete(**ECHO)
        yield proxy


def answer(proxy, name):
    path, body = REQUESTS[name]
    response = proxy.post(path, body) if body else proxy.get(path)
    if name == "metrics":
        reply = dict(re.findall(r"^# TYPE (scoreproxy_\w+) (\w+)", response.text, re.M))
    elif response.ok and body and body.get("stream"):
        reply = (chat_entries if path == CHAT else join)(events(response))
    else:
        reply = response.json()
        reply.pop("id", None)
        reply.get("error", {}).pop("message", None)
    return {"status": response.status_code, "reply": _without_varying(reply)}


def _without_varying(value):
    if isinstance(value, dict):
        return {
            key: type(member).__name__ if key in VARYING else _without_varying(member)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return [_without_varying(member) for member in value]
    return round(value, 3) if isinstance(value, float) else value


def fingerprint_suffix(**options):
    rope = {"scaling": "yarn", "freq_base": 5000, "freq_scale": 0.5}
    settings = {f"scorer_rope_{name}": value for name, value in rope.items()}
    settings |= {"scorer_yarn_orig_ctx": 512, "add_bos": True}
    with servers.scorer_alone(models.path("tiny"), "--fast", **settings, **options) as proxy:
        return proxy.ask(SCORE, items=[SKY])["system_fingerprint"].split("-")[2]


def assert_still_holds(now, then, place="the answer"):
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key, member in then.items():
            assert_still_holds(now[key], member, f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, member in enumerate(then):
            assert_still_holds(now[index], member, f"{place}.{index}")
    elif isinstance(then, float):
        assert now == pytest.approx(then, abs=oracle.TOLERANCE), place
    elif place.endswith(".rank"):  # far down, rounding reorders the tokens
        assert now == pytest.approx(then, rel=0.05), place
    else:
        assert now == then, place


def config_of(release):
    return FOLDER / release / "config.yaml"


def test_each_documented_request_keeps_its_answer(smol):
    replies = json.loads(REPLIES.read_bytes())
    del replies["fingerprint suffix"]
    assert len(replies) >= 36
    with proxy_on_smol(smol.upstream, config_of(RELEASES[0])) as proxy:
        for name, then in replies.items():
            assert_still_holds(answer(proxy, name), then, name)


def test_settings_keep_their_part_of_the_fingerprint():
    assert json.loads(REPLIES.read_bytes())["fingerprint suffix"] == fingerprint_suffix()


@pytest.mark.quick
@pytest.mark.parametrize("config", [*map(config_of, RELEASES)], ids=RELEASES)
def test_every_setting_keeps_its_variable(config):
    def variables(section, prefix=""):
        for key, value in section.items():
            if isinstance(value, dict):
                yield from variables(value, f"{prefix}{key}.")
            else:
                yield prefix + key, "" if value is None else str(value)

    listed = dict(variables(yaml.safe_load(config.read_bytes())))
    environment = {variable_of(name): text for name, text in listed.items()}
    assert environment["SCOREPROXY_SCORER_CACHE_SIZE"] == "2 GiB"
    assert load_settings(None, environment, {}) == load_settings(config, {}, {})


@pytest.mark.parametrize("config", [*map(config_of, RELEASES)], ids=RELEASES)
def test_the_flags_beside_the_config_file(config):
    flags = ["--upstream", ":1", "--listen", ":2", "--fast", "--config", str(config)]
    settings, _ = configure([*flags, "--model", str(models.path("tiny"))])
    assert (settings.upstream.url.port, settings.listen.url.port) == (1, 2)
    assert settings.scorer.fast and settings.model == models.path("tiny")


def record(checkout):
    options = {"env": {"PYTHONPATH": checkout}, "cwd": checkout}
    with servers.llama_server(models.path("smol")) as upstream:
        with proxy_on_smol(upstream, config_of(RELEASES[0]), **options) as proxy:
            replies = {name: answer(proxy, name) for name in REQUESTS}
    replies["fingerprint suffix"] = fingerprint_suffix(**options)
    lines = (f"{json.dumps(name)}: {json.dumps(reply)}" for name, reply in replies.items())
    REPLIES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(str(Path(sys.argv[1]).absolute()))
