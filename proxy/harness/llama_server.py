"""Runs a temporary llama-server for generation tasks, with the scorer's file and settings."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator

from proxy.harness.connection import Connection
from proxy.upstream.launcher import Launcher
from scorer import Scorer, ScorerError, Unsupported
from scorer.addresses import parse_address
from scorer.errors import Unavailable
from scorer.library.loop import BackgroundLoop
from scorer.options import Placement

_POLL_SECONDS = 0.1
_PLACEMENT = {*Placement.model_fields, "rpc"}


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
def running(program: str, scorer: Scorer, slots: int, slot_length: int) -> Iterator[Connection]:
    for file in scorer.options.files:
        file.require_current()
    sizes = ["-np", str(slots), "-c", str(slots * slot_length)]
    launcher = Launcher([program, "-m", scorer.path, *sizes, *_flags(scorer)])
    # The user's variables would give this server settings that the results do not record.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_A", "AIP_"))}
    environment |= scorer.options.settings.variables
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        contextlib.closing(BackgroundLoop(launcher.stop)) as loop,
        contextlib.closing(Connection(parse_address(launcher.url), None, 0)) as server,
    ):
        loop.run(launcher.start(stdout=log, stderr=log, env=environment))
        with contextlib.suppress(Unavailable):
            while launcher.is_running and not _is_healthy(server):
                time.sleep(_POLL_SECONDS)
            if launcher.is_running:
                yield server
                return
        log.seek(0)
        raise ScorerError(f"llama-server has stopped. Its log ends:\n{log.read()[-2000:]}")


def _is_healthy(server: Connection) -> bool:
    with contextlib.suppress(Unavailable):
        return bool(server("/health"))
    return False


def _flags(scorer: Scorer) -> Iterator[str]:
    options, settings = scorer.options, scorer.options.settings
    values = settings.overrides() | settings.model_dump(include=_PLACEMENT, exclude_none=True)
    values["threads"] = options.threads
    # A config.ini of the user's would otherwise choose these.
    values["cache_type_k"], values["cache_type_v"] = settings.cache_types
    if values.pop("cpu_moe", False):
        yield "--cpu-moe"
    if not settings.repack:
        yield "--no-repack"
    if values.pop("control_vector_layer_range", None):
        yield from (
            "--control-vector-layer-range",
            *map(str, settings.control_vector_layer_range or ()),
        )
    if settings.gpu_layers is not None:
        values["gpu_layers"] = 999 if settings.gpu_layers < 0 else settings.gpu_layers
    if longrope := scorer.vocabulary.longrope:
        key, size = longrope.forced(options.longrope(longrope.switch))
        values["override_kv"] = (f"{key}=int:{size}", *(settings.override_kv or ()))
    for name in ("longrope", "cache_rotation", "control_vector"):  # these have no flag of that name
        values.pop(name, None)
    for name, files in (("lora", scorer.adapters), ("control_vector", options.control_vectors)):
        if files:
            values[f"{name}_scaled"] = tuple(f"{file.path}:{scale}" for file, scale in files)
    for name, value in values.items():
        items = value if isinstance(value, tuple) else (value,)
        quoted = (f'"{item}"' if "," in str(item) else str(item) for item in items)
        yield from ("--" + name.replace("_", "-"), ",".join(quoted))
