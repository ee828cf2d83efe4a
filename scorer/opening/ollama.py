"""Finds a model in Ollama's store, where a manifest names the files of each `name:tag`."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from scorer.errors import LoadError, did_you_mean

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")


class Layers(NamedTuple):
    model: str
    adapters: list[str]
    projector: str | None


def find(name: str) -> Layers | None:
    manifest = _manifests().get(_in_full(name))
    if manifest is None:
        return None

    def blobs(kind: str) -> list[str]:
        chosen = (x for x in layers if x["mediaType"] == f"application/vnd.ollama.image.{kind}")
        return [str(manifest.parents[4] / "blobs" / x["digest"].replace(":", "-")) for x in chosen]

    try:
        layers = json.loads(manifest.read_bytes())["layers"] or []
        models, adapters, projectors = blobs("model"), blobs("adapter"), blobs("projector")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LoadError(f"cannot read Ollama's manifest {manifest}: {error}") from None
    if len(models) != 1:
        raise LoadError(f"Ollama holds {name}, but not as one GGUF; it may be a cloud model")
    return Layers(models[0], adapters, next(iter(projectors), None))


def lacks(name: str) -> str:
    """The end of an error message."""
    known = [full.removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/") for full in _manifests()]
    stores = " or ".join(map(str, _stores()))
    return f"no Ollama model has that name{did_you_mean(name, known)} in {stores}"


def _stores() -> list[Path]:
    if own := os.environ.get("OLLAMA_MODELS"):
        return [Path(own).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", *map(Path, filter(os.path.isdir, _SERVICE_STORES))]


def _manifests() -> dict[str, Path]:
    """By full name, in lower case, since Ollama ignores case. The first store wins."""
    paths = (path for store in _stores()[::-1] for path in store.glob("manifests/*/*/*/*"))
    return {"{}/{}/{}:{}".format(*path.parts[-4:]).lower(): path for path in paths}


def _in_full(name: str) -> str:
    *owners, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    return "/".join([*[_HOST, _NAMESPACE][: 2 - len(owners)], *owners, f"{model}:{tag or _TAG}"])
