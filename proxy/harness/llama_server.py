"""A llama-server that lives for one round of generation, with the scorer's file and settings."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator

import requests

from proxy.harness.client import Client
from proxy.upstream.launcher import Launcher, end_with_parent
from scorer import LoadError, Scorer, Unsupported

_POLL_SECONDS = 0.1


def find() -> str:
    named = os.environ.get("LLAMA_SERVER")
    if program := shutil.which(named or "llama-server"):
        return program
    cause = f"LLAMA_SERVER is {named}, which is no program" if named else "there is none on PATH"
    raise Unsupported(
        f"generation tasks need llama-server, and {cause}. Put it on PATH or name it in "
        "LLAMA_SERVER; log-likelihood and perplexity tasks need none"
    )


@contextlib.contextmanager
def running(program: str, scorer: Scorer, slots: int, slot_length: int) -> Iterator[Client]:
    if not all(file.is_current() for file in scorer.options.files):
        raise LoadError(f"{scorer.path} has changed since this run began")
    sizes = ["-np", str(slots), "-c", str(slots * slot_length)]
    launcher = Launcher([program, "-m", scorer.path, *sizes, *_flags(scorer)])
    # The user's variables would give this server settings that the results do not record.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_A", "AIP_"))}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            launcher.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            preexec_fn=end_with_parent,
        ) as process,
        contextlib.closing(Client(launcher.url, None, 0, slots, direct=True)) as client,
    ):
        try:
            while process.poll() is None and not client.is_healthy():
                time.sleep(_POLL_SECONDS)
            if process.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    yield client
                    return
            log.seek(0)
            raise RuntimeError(f"llama-server has stopped. Its log ends:\n{log.read()[-2000:]}")
        finally:
            process.kill()  # it holds nothing that needs saving


def _flags(scorer: Scorer) -> list[str]:
    settings = scorer.options.settings
    values = settings.overrides() | {"threads": scorer.options.threads}
    if settings.gpu_layers is not None:
        values["gpu_layers"] = 999 if settings.gpu_layers < 0 else settings.gpu_layers
    if scorer.adapters:
        values["lora_scaled"] = ",".join(f"{a.file.path}:{a.scale}" for a in scorer.adapters)
    flags = [] if settings.repack else ["--no-repack"]
    for name, value in values.items():
        flags += ["--" + name.replace("_", "-"), str(value)]
    return flags
