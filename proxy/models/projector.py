"""Reads which vision projector llama-server runs, and how it sizes images."""

import logging
import os

from proxy.models import files
from proxy.upstream.flags import Flags
from proxy.upstream.process import ServerProcess
from scorer import identity
from scorer.opening import hub
from scorer.options import ScorerSettings, UpstreamServer

log = logging.getLogger(__name__)


def mirrored(
    own: ScorerSettings, flags: Flags, process: ServerProcess | None, model: str
) -> dict[str, object]:
    """llama-server's values for the settings that are unset. Text needs none of them."""
    path = None
    if given := flags.last("mmproj"):
        path = files.find(os.path.join(process.folder, given) if process else given, model)
    elif flags.last("hf-repo"):
        path = hub.cached_projector(model)
    if (
        own.mmproj
        and path
        and os.path.realpath(identity.absolute(own.mmproj)) != os.path.realpath(path)
    ):
        log.warning("scorer.mmproj is not llama-server's projector, and wins")
    theirs = {
        "mmproj": path,
        "image_min_tokens": _count(flags, "image-min-tokens"),
        "image_max_tokens": _count(flags, "image-max-tokens"),
    }
    return {name: value for name, value in theirs.items() if getattr(own, name) is None}


def batch(flags: Flags) -> int:
    size = _count(flags, "ubatch-size") or UpstreamServer._field_defaults["batch"]
    return min(size, _count(flags, "batch-size") or 2048)


def _count(flags: Flags, name: str) -> int | None:
    value = flags.last(name) or ""
    return (int(value) if value.isdecimal() else 0) or None
