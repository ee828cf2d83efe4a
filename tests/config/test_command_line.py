"""What people type, by habit or by mistake."""

import re
import shlex
import subprocess
from importlib.metadata import version

import pytest

from proxy.cli import configure
from proxy.config.sources import ConfigError
from proxy.harness.opening import as_address, open_target
from support import models, servers
from support.replies import E, assert_error


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").touch()
    (tmp_path / "empty").mkdir()
    return lambda line: configure(shlex.split(line))[0]


@pytest.mark.parametrize(
    ("habit", "meaning"),
    [
        ("model.gguf", "--model model.gguf"),
        ("--fast -m model.gguf", "--model model.gguf --fast"),
        ("--port 9000 model.gguf", "--model model.gguf --listen 127.0.0.1:9000"),
        ("model.gguf --host ::1", "--model model.gguf --listen [::1]:8081"),
        ("--up=:1 --host localhost --port=2", "--upstream :1 --listen localhost:2"),
    ],
)
def test_habits(configured, habit, meaning):
    assert configured(habit) == configured(meaning)


@pytest.mark.parametrize("flag", ["--threads 3", "-t 3", "-t3"])
def test_threads(configured, flag):
    assert configured(f"model.gguf {flag}").scorer.threads == 3


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("", "--upstream"),
        ("--upstrem :8080", "did you mean --upstream?"),
        ("-model model.gguf", "did you mean --model?"),
        ("model.gguf --cache-size=1GB", "set SCOREPROXY_SCORER_CACHE_SIZE"),
        ("model.gguf -ngl 99", "set SCOREPROXY_SCORER_GPU_LAYERS"),
        ("localhost:8080", "--upstream localhost:8080"),
        ("model.gguf -ts 3,1", "unknown flag -ts; see --help. llama-server's own flags go after"),
        ("llama-server -m model.gguf -c 512", "scoreproxy -- llama-server"),
        ("compare a.gguf b.gguf", "scoreproxy-compare"),
        ("model.gguf -m other.gguf", "two models"),
        ("model.gguf --listen :1 --port 2", "either --listen"),
        ("model.gguf --port http", "--host and --port: listen"),
        ("model.gguf --threads -1", "--threads: scorer.threads"),
        ("absent.gguf", "absent.gguf does not exist"),
        (".", "is a folder; name a GGUF in it, such as "),
        ("-m empty", "convert_hf_to_gguf.py"),
        ("--upstream :99999", "--upstream: upstream"),
        ("--upstream :1 -- llama-server", "not both"),
        ("-- llama-server --port 1", "--listen"),
    ],
)
def test_a_mistake_says_what_to_change(configured, line, advice):
    with pytest.raises(ConfigError, match=re.escape(advice)):
        configured(line)


def test_help_names_every_command_and_its_examples_are_taken(configured, capsys):
    with pytest.raises(SystemExit):
        configured("--help")
    examples = re.findall(r"^  (scoreproxy\S*) (.*?)(?:  .*)?$", capsys.readouterr().out, re.M)
    commands = {command for command, _ in examples}
    assert commands == {"scoreproxy", *(f"scoreproxy-{n}" for n in ("eval", "compare", "score"))}
    assert all(configured(line) for command, line in examples if command == "scoreproxy")


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--version"], 0, version("scoreproxy")),
        (["--lisen", ":1"], 2, "--listen"),
        (["--port", "0", "--", "no-such-program"], 2, "cannot run no-such-program"),
    ],
)
def test_the_exit_status(arguments, status, phrase):
    done = subprocess.run([servers.SCOREPROXY, *arguments], capture_output=True, text=True)
    assert done.returncode == status and phrase in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_an_upstream_that_ends_in_v1_is_corrected_unless_that_is_its_prefix(tiny):
    body, advice = E | {"prompt": "a b", "max_tokens": 0}, f"--upstream {tiny.upstream.url}"
    with servers.proxy(f"{tiny.upstream.url}/v1/", wait=None) as proxy:
        assert proxy.post("/v1/completions", body).json()["error"]["message"].endswith(advice)
        servers.wait_until(lambda: advice in proxy.log)
    with servers.llama_server(models.path("tiny"), "--api-key", "k") as locked:
        with servers.proxy(f"{locked.url}/v1", wait=None, upstream_api_key="k") as proxy:
            servers.wait_until(lambda: f"--upstream {locked.url}" in proxy.log)
    prefixed = servers.llama_server(models.path("tiny"), "--api-prefix", "/v1", health="/v1/props")
    with prefixed, servers.proxy(f"{prefixed.url}/v1") as proxy:
        assert proxy.scores("a b") == tiny.scores("a b")


def test_silence_at_the_upstream_mentions_the_new_default_port():
    with servers.proxy(f":{servers.free_port()}", wait=None) as proxy:
        assert_error(proxy.get("/props"), 502, "9931")
        servers.wait_until(lambda: "9931" in proxy.log)


@pytest.mark.parametrize(
    "form", ["{}", ":{}", "localhost:{}/v1", "127.0.0.1:{}/v1/chat/completions"]
)
def test_a_base_url_without_a_scheme(tiny, form):
    target = open_target(as_address(form.format(tiny.port)), None, 0, 1, {})
    assert target.encode("a b") == tiny.tokenize("a b")
    target.close()
