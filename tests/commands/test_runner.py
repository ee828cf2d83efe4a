"""What the five commands have in common: flags, exit statuses and the rule for outputs."""

import importlib
import importlib.util
import sys
from importlib.metadata import version

import pytest

from proxy.cli import configure
from proxy.config.sources import ConfigError
from scorer import InputError
from scorer.commands import outputs, runner

pytestmark = pytest.mark.quick

MODULES = {
    "scoreproxy": "proxy.cli",
    "scoreproxy-check": "proxy.check.cli",
    "scoreproxy-eval": "proxy.harness.cli",
    "scoreproxy-score": "scorer.dataset.cli",
    "scoreproxy-compare": "scorer.compare.cli",
}


@pytest.fixture
def main(monkeypatch, capsys, tmp_path):
    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as exited:
            importlib.import_module(MODULES[sys.argv[0]]).main()
        return exited.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "_prepare", lambda: None)  # pytest keeps its signals and streams
    monkeypatch.setattr("logging.root.handlers", [])
    return run


@pytest.mark.parametrize("program", MODULES)
def test_each_command_gives_its_version(main, program):
    assert main(f"{program} --version") == (0, f"{program} {version('scoreproxy')}\n")


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("scoreproxy-compare a.gguf b.gguf", "compare"),
        ("scoreproxy-score a.gguf in.csv -o out.csv", "data"),
        ("scoreproxy-eval --tasks a", "eval"),
    ],
)
def test_a_missing_extra_is_named_with_status_2(main, monkeypatch, line, extra):
    importlib.import_module(MODULES[line.split()[0]])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, said = main(line)
    assert status == 2 and f"its extra [{extra}]" in said


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (InputError("bad\x1b"), 2, "program: bad\\x1b\n"),
        (KeyError("a bug"), 3, "Traceback"),
        (KeyboardInterrupt(), 130, "program: interrupted\n"),
    ],
)
def test_no_failure_has_the_status_of_written_results(main, capsys, error, status, said):
    def work():
        raise error

    with pytest.raises(SystemExit, match=f"^{status}$"):
        runner.run("program", work)
    assert capsys.readouterr().err.startswith(said)


def test_the_proxy_takes_settings_as_the_other_commands_do():
    settings, _ = configure(["--upstream", ":1", "--settings", "threads=3,cache-type=q8_0"])
    assert (settings.scorer.threads, settings.scorer.cache_type_v) == (3, "q8_0")
    with pytest.raises(ConfigError, match="did you mean threads"):
        configure(["--upstream", ":1", "--settings", "thread=3"])


@pytest.mark.parametrize(
    "line",
    [
        "scoreproxy-check a.gguf --json own.jsonl",
        "scoreproxy-score a.gguf in.jsonl -o own.jsonl",
        *(
            f"scoreproxy-compare a.gguf b.gguf --{n} own.jsonl"
            for n in ("json", "markdown", "report")
        ),
    ],
)
def test_a_file_of_the_users_is_replaced_only_with_overwrite(main, tmp_path, line):
    for name in ("own.jsonl", "in.jsonl"):
        (tmp_path / name).write_text('{"text": "a"}')
    status, said = main(line)
    assert status == 2 and "own.jsonl already exists" in said and "--overwrite" in said
    assert (tmp_path / "own.jsonl").read_text() == '{"text": "a"}'
    assert "a.gguf" in main(f"{line} --overwrite")[1]  # it goes on to look for the model


def test_a_report_of_ours_is_replaced_until_somebody_changes_it(tmp_path):
    (path := tmp_path / "README.md").touch()
    for table in ("first", "second"):
        outputs.write_report(path, f"{table} <!-- {outputs.CHECKSUM} -->", False)
    path.write_text(edited := f"# My model\n{path.read_text()}")
    with pytest.raises(InputError, match="already exists"):
        outputs.write_report(path, "third", False)
    assert path.read_text() == edited and "second" in edited
