"""Settings from the file, the environment and the flags."""

from pathlib import Path

import pytest
import yaml

from proxy.cli import configure
from proxy.config.settings import Settings
from proxy.config.sources import ConfigError, load_settings, setting_names
from scorer.addresses import parse_address

pytestmark = pytest.mark.quick

EXAMPLE = Path(__file__).parents[2] / "config.yaml"
CLEAN = "upstream: :8080\nscorer:\n  cache_size: 4000000000\n  fast: true\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **environment):
        file = tmp_path / "config.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(file, environment, {})

    return load


def test_the_example_shows_every_setting_with_its_default():
    def names(section, prefix=""):
        for key, value in section.items():
            yield from (
                names(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
            )

    assert sorted(names(yaml.safe_load(EXAMPLE.read_text()))) == sorted(setting_names())
    assert load_settings(EXAMPLE, {}, {}) == Settings()


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    file = tmp_path / "config.yaml"
    file.write_text("upstream: :1\nlisten: :2\nscorer: {threads: 3, cache_size: 5}")
    monkeypatch.setenv("SCOREPROXY_LISTEN", ":20")
    monkeypatch.setenv("SCOREPROXY_SCORER_THREADS", "30")
    monkeypatch.setenv("SCOREPROXY_SERVICE_HOST", "not a setting")
    settings, _ = configure(["--config", str(file), "--listen", ":200"])
    assert (settings.upstream.url.port, settings.listen.url.port) == (1, 200)
    assert (settings.scorer.threads, settings.scorer.cache_size) == (30, 5)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("4000000000", "4GB"),
        CLEAN.replace("4000000000", "4 gb").replace("true", "yes"),
        "---\n" + CLEAN + "limits:\nmodel: ~\n",
        "upstream: 8080\nscorer.cache_size: 4GB\nscorer.fast: true",
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == load(CLEAN)


def test_empty_files_sizes_and_paths(load, tmp_path):
    assert load("") == load("# nothing yet\n") == Settings()
    assert load("scorer: {cache_size: 4 GiB}").scorer.cache_size == 2**32
    assert load("model: ~/a.gguf").model == Path.home() / "a.gguf"
    assert load("model: a.gguf").model == tmp_path / "a.gguf"
    assert load("api_key: 0123").key_for_clients() == "0123"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("listen: :1\nscorer:\n  thread: 2", "line 3: unknown key scorer.thread .*scorer.threads"),
        ("\nscorer:\n  threads: many", "line 3: scorer.threads: .*integer"),
        ("scorer:\n  cache_size: 4 bananas", "line 2: scorer.cache_size"),
        ("scorer:\n  cache_size: 1,5 GB", "line 2: scorer.cache_size"),
        ("upstream: somewhere", "line 1: upstream: expected :PORT"),
        ("listen: :1\nlisten: :2", "line 2: listen is set twice"),
        ("scorer: 4", "line 1: scorer must hold"),
        ("model: [a]", "line 1: model takes a single value"),
        ("scorer:\n\tthreads: 2", "line 2: not valid YAML"),
        ("api_key_file: absent", "line 1: api_key_file: cannot read"),
        ("upstream: :8081", "the same address"),
        ("upstream: :8080\napi_key: x", "api_key is for running without an upstream"),
        ("model: caf\xe9".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_mistake_names_its_key_and_line(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_a_bad_variable_is_named(load):
    with pytest.raises(ConfigError, match=r"SCOREPROXY_FIM_FALLBACK: fim\.fallback"):
        load("", SCOREPROXY_FIM_FALLBACK="guess")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (":8080", "http://127.0.0.1:8080"),
        ("box:8080", "http://box:8080"),
        ("[::1]:8080", "http://[::1]:8080"),
        ("https://box/llm/", "https://box/llm"),
        ("unix:///run/l.sock", "unix:/run/l.sock"),
        ("/run/l.sock", "unix:/run/l.sock"),
    ],
)
def test_addresses(text, expected):
    assert str(parse_address(text)) == expected


def test_a_misspelt_variable_is_refused_and_those_of_kubernetes_are_not(load):
    with pytest.raises(ConfigError, match="did you mean SCOREPROXY_API_KEY"):
        load("", SCOREPROXY_APIKEY="hush")
    names = ("PORT", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_8081_TCP_ADDR", "GPU_PORT")
    assert load("", **{f"SCOREPROXY_{name}": "x" for name in names}) == load("")
