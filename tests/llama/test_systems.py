"""What the code does on machines that the tests do not run on, with their answers stood in for."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from scorer import system
from scorer.llama import BINDING, devices
from scorer.worker.process import NO_DEVICES
from support import models

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_the_server_engines_list_is_every_dependency_but_the_binding():
    _, *listed = (ROOT / "deploy" / "server-engine.txt").read_text().splitlines()
    assert sorted([*listed, f"llama-cpp-python=={BINDING}"]) == sorted(DEPENDENCIES)


def test_another_version_of_the_binding_is_refused_by_name(tmp_path):
    (tmp_path / "llama_cpp_python-0.3.16.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: llama_cpp_python\nVersion: 0.3.16\n"
    (tmp_path / "llama_cpp_python-0.3.16.dist-info" / "METADATA").write_text(metadata)
    code = "import sys; sys.path.insert(0, sys.argv[1]); import scorer.llama"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert f"0.3.16 is installed, and only llama-cpp-python=={BINDING} works" in done.stderr


def test_a_mac_computes_on_its_performance_cores(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system.psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(system, "_output", lambda *command: "8")
    assert system.usable_cores() == 8
    monkeypatch.setattr(system, "_output", lambda *command: "")  # an Intel Mac of an older system
    assert system.usable_cores() == 12


@pytest.mark.parametrize(
    ("name", "kind", "room"), [("CUDA0", 1, 48), ("Vulkan0", 2, 10), ("MTL0", 1, 10 + 20)]
)
def test_memory_that_a_device_shares_with_the_host_is_counted_once(monkeypatch, name, kind, room):
    """The device reports 48 free. The host has 10, beside the 20 that llama-server has mapped."""
    monkeypatch.setattr(devices.ggml, "device_type", lambda handle: kind)
    monkeypatch.setattr(
        devices.ggml, "device_memory", lambda _, free, __: setattr(free, "value", 48)
    )
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=10))
    assert devices.Device(name, 0).free_bytes(mapped=20) == room


@pytest.mark.parametrize(
    ("source", "variable"),
    [
        ("ggml-metal/ggml-metal.cpp", "GGML_METAL_DEVICES"),
        ("ggml-backend-reg.cpp", "GGML_DISABLE_VULKAN"),
    ],
)
def test_devices_are_hidden_by_variables_that_ggml_reads(source, variable):
    code = (models.LLAMA_SOURCE / "ggml" / "src" / source).read_text(encoding="utf-8")
    assert variable in NO_DEVICES and f'getenv("{variable}")' in code
