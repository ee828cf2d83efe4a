"""Runs the programs in tests/peers/*.txt, each in the environment that scripts/test made for it."""

import os
import re
import subprocess
from pathlib import Path

from scripts.smollm2 import CACHE
from support.servers import free_port

ROOT = Path(__file__).parents[1]


def environment_of(peer):
    folder = CACHE / "peers" / peer
    assert (folder / "installed").exists(), f"{peer} is not installed: use scripts/test --peers"
    return folder


def variables_for(peer, folder, **variables):
    programs = environment_of(peer) / "bin"
    # The peer must find scoreproxy in its own environment, as it would for a user.
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    environment["TYPER_STANDARD_TRACEBACK"] = "1"
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path(folder, "hub"))} | variables
    # Some peers download data as they start. A proxy on a closed port keeps them on this machine.
    nowhere = f"http://127.0.0.1:{free_port()}"
    environment |= {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
    return environment


def run(peer, command, folder, check=True, **variables):
    """Runs a shell command in `folder`. The result's `stdout` holds both of its streams."""
    environment = variables_for(peer, folder, **variables)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, **streams)
    assert done.returncode == 0 or not check, done.stdout[-6000:]
    return done


def documented(page, heading):
    """The code blocks of a section of the manual, with their paths into the clone made absolute."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    section = re.sub(r"\b(tests|proxy)/", lambda found: f"{ROOT}/{found[0]}", section)
    return re.findall(r"```\w+\n(.*?)\n```", section, re.DOTALL)
