"""When the local engine's processes end, and what they hold. Only a long-running server cares."""

import contextlib
from dataclasses import replace
from typing import Any

import psutil

from scorer.worker.local import LocalModel
from scorer.worker.supervisor import Supervisor

_RETIRED_SECONDS, _SPARE_SECONDS = 0.5, 30.0


def retire(model: LocalModel) -> None:
    """Ends its processes as soon as the requests that still use it are done."""
    for supervisor in _supervisors(model):
        supervisor.set_idle_timeout(_RETIRED_SECONDS)


def note_spare(model: LocalModel, is_spare: bool) -> None:
    """A model that a router has not used lately frees its tokenizer when that is idle."""
    model.tokenizer.set_idle_timeout(_SPARE_SECONDS if is_spare else None)


def note_server(model: LocalModel, **changes: Any) -> None:
    """Changes what the next load knows of llama-server: fields of `UpstreamServer`."""
    for scorer in model.scorers.supervisors:
        if server := scorer.options.server:
            scorer.options = replace(scorer.options, server=server._replace(**changes))


def is_running(model: LocalModel) -> bool:
    return any(supervisor.is_running for supervisor in _supervisors(model))


def is_unloaded(model: LocalModel) -> bool:
    """On purpose, so a health check must not load it again."""
    return all(scorer.was_stopped for scorer in model.scorers.supervisors)


def memory(model: LocalModel) -> int:
    """Resident bytes, without GPU memory. Each process counts the mapped weights."""
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).memory_info().rss for pid in model.scorers.pids)
    return 0


def _supervisors(model: LocalModel) -> list[Supervisor]:
    return [*model.scorers.supervisors, model.tokenizer]
