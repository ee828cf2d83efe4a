"""When `scorer.engine: auto` leaves the local engine for llama-server's own."""

import logging
import os
from pathlib import PureWindowsPath

from proxy.config.settings import Settings
from proxy.models.verification import is_served_file
from scorer.errors import (
    Crashed,
    LoadError,
    ModelMismatch,
    OtherModel,
    ScorerError,
    Unscorable,
    Unsupported,
)
from scorer.server.props import Props

log = logging.getLogger(__name__)


def is_open(settings: Settings) -> bool:
    """llama-server cannot apply a setting of the user's that changes scores."""
    scorer = settings.scorer
    return bool(settings.upstream) and scorer.engine == "auto" and not scorer.overrides()


async def takes_the_faster(settings: Settings, props: Props) -> bool:
    """A user who has placed the scorer's layers wants the local engine."""
    if not is_open(settings) or settings.scorer.gpu_layers is not None or settings.scorer.device:
        return False
    return settings.model is None or await names_served_file(str(settings.model), props)


async def server_may_stand_in(
    settings: Settings, name: str | None, props: Props, error: ScorerError
) -> bool:
    """`error` is the local engine's, and `name` is a router's for the model."""
    # Neither engine scores an embedding model, or an activated LoRA.
    is_hopeless = isinstance(error, Unscorable) or getattr(error, "field", None) == "lora"
    is_local_trouble = isinstance(error, LoadError | Crashed | Unsupported | ModelMismatch)
    if is_hopeless or not (is_local_trouble and is_open(settings)):
        return False
    if name is not None or settings.model is None:
        return True
    return not isinstance(error, OtherModel) and await names_served_file(str(settings.model), props)


def announce(reason: object) -> None:
    log.warning("scoring on llama-server itself (engine: server), since %s", reason)


async def names_served_file(path: str, props: Props) -> bool:
    """A user who names a file must not get the scores of another one."""
    is_served = await is_served_file(path, props)
    if is_served is None:
        return os.path.basename(path) == PureWindowsPath(props.model_path).name
    return is_served
