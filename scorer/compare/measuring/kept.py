"""The folder of `--results`, which holds a journal of scores for each model and its settings.

A score is kept under a hash of what was scored. So it serves any later run that asks the same,
whichever other tasks, questions and models that run has.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import orjson

from scorer.commands import journal
from scorer.commands.journal import Journal, Run
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.options import Overrides

_FORMAT = 1
# The fingerprint covers the overrides, and these others change no score.
_LEFT_OUT = {*Overrides.model_fields, "threads", "cache_size", "device_margin"}
_LEFT_OUT |= {"idle_timeout", "load_timeout", "stall_timeout"}


def number(*about: object) -> int:
    return int.from_bytes(hashlib.sha256(orjson.dumps(about)).digest()[:8], signed=True)


def run_of(scorer: Scorer) -> Run | None:
    """None for a llama-server, whose file and settings can change with no sign of it."""
    if not (package := scorer.model.describe().package):
        return None
    own = scorer.options.settings.model_dump(mode="json", exclude=_LEFT_OUT, exclude_defaults=True)
    settings = {package: version(package), "max_length": scorer.max_length, **own}
    return Run(scorer.fingerprint, settings, "")


def place(folder: Path, run: Run, suffix: str) -> Path:
    digest = hashlib.sha256(orjson.dumps(run, list, orjson.OPT_SORT_KEYS)).hexdigest()
    return folder / f"{run.model}-{digest[:12]}{suffix}"


@contextmanager
def opened(folder: Path | None, scorer: Scorer) -> Iterator[Journal | None]:
    if not (folder and (run := run_of(scorer))):
        yield None
        return
    with journal.opened(path := place(folder, run, ".sqlite")) as kept:
        if not kept.fact("run"):
            kept.restart(run=run, format=_FORMAT)
        if kept.fact("format") != _FORMAT or run.changes_from(Run(*kept.fact("run"))):
            raise InputError(
                f"{path} is another model's, or has a later format than {_FORMAT}; upgrade "
                "scoreproxy, or delete that file to score the model again"
            )
        yield kept
