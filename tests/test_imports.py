"""The direction of imports, which docs/architecture.md describes."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
SOURCES = [file for package in ("proxy", "scorer") for file in (ROOT / package).rglob("*.py")]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(module):
    """The folder or loose file of a package that holds a module."""
    package, name, *_ = [*module.split("."), ""]
    place = ROOT / package / name
    is_file = place.is_dir() or place.with_suffix(".py").exists()
    return f"{package}.{name if name and is_file else '__init__'}"


def imports():
    """For each part, the modules that it imports."""
    found = {}
    for file in SOURCES:
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        found.setdefault(part(module), set()).update(imported_by(file))
    return found


def importers_of(prefix):
    return {
        name
        for name, modules in imports().items()
        if any(f"{module}.".startswith(f"{prefix}.") for module in modules)
    }


def test_no_cycle_between_folders():
    ours = ("proxy", "scorer")
    graph = {
        name: {part(module) for module in modules if module.startswith(ours)} - {name}
        for name, modules in imports().items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("scorer.text") < order.index("proxy.routes") < order.index("proxy.cli")


def test_the_core_knows_nothing_of_the_proxy():
    assert {name.partition(".")[0] for name in importers_of("proxy")} == {"proxy"}
    core = {file for file in files_matching("import aiohttp|from aiohttp") if "scorer/" in file}
    assert core == {"scorer/server/client.py"}


def test_only_the_child_processes_reach_libllama():
    assert importers_of("llama_cpp") == {"scorer.llama"}
    assert importers_of("scorer.llama") == {"scorer.llama", "scorer.worker"}


def files_matching(pattern):
    found = (file for file in SOURCES if re.search(pattern, file.read_text(encoding="utf-8")))
    return {file.relative_to(ROOT).as_posix() for file in found}


def test_only_the_opener_and_the_proxys_catalogue_ask_which_engine_they_have():
    names = "local|server|transformers"
    asking = (
        r"import .*\b(Local|Server|Original)Model\b"
        rf"|(?<!scorer\.)\bengine (==|!=|in|not in) \(?\"({names})\""
        r"|\b(if |not |and |or |bool\()[\w.]*options\.files\b(?!\[)"
    )
    choosing = ("scorer/opening/", "proxy/models/", "proxy/check/run.py")
    assert not {file for file in files_matching(asking) if not file.startswith(choosing)}


def test_one_file_holds_what_differs_between_systems_and_nothing_forks():
    assert files_matching(r"sys\.platform|os\.name|[\"']/(proc|sys)/") == {"scorer/system.py"}
    assert not files_matching(r"os\.fork|preexec_fn|SIGPROF")


def test_compare_measures_then_analyses_then_reports():
    def used_by(layer):
        files = (ROOT / "scorer" / "compare" / layer).glob("*.py")
        modules = {module for file in files for module in imported_by(file)}
        return {module.split(".")[2] for module in modules if module.startswith("scorer.compare")}

    assert "inputs" in used_by("measuring")
    assert used_by("inputs") == {"inputs", "results"}
    assert not used_by("measuring") & {"analysis", "reporting"}
    assert "reporting" not in used_by("analysis")
    assert used_by("reporting") == {"reporting", "results", "statistics"}


def test_the_rules_of_text_and_the_engine_start_no_process():
    assert not {"scorer.text", "scorer.engine"} & importers_of("scorer.worker")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("proxy.cli", {"llama_cpp"}),
        ("scorer.library.scorer", {"llama_cpp", "aiohttp"}),
        ("scorer.worker.scoring", {"scorer.library", "tqdm"}),
    ],
)
def test_what_an_import_really_loads(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded and not absent & set(loaded)


def test_the_proxy_the_check_and_the_library_import_no_extra():
    """The commands that need an extra must get far enough to name it."""
    extras = "pyarrow python_calamine xopen matplotlib rich scipy lm_eval tenacity torch requests"
    modules = [
        *("proxy.cli", "proxy.application.app", "proxy.check.cli", "proxy.check.run"),
        *("scorer.library.scorer", "scorer.worker.scoring", "scorer.worker.tokenizing"),
        *("scorer.llama.loading", "scorer.server.model", "scorer.images.decoding"),
        *("proxy.harness.cli", "scorer.compare.cli", "scorer.dataset.cli"),
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))"
    subprocess.run([sys.executable, "-c", f"{code}; import {', '.join(modules)}"], check=True)
