"""Gets `org/repo:QUANT` from the Hugging Face Hub, by the rules of llama-server's `-hf`.

Both use the Hub's own cache, so a model that either has downloaded is there for the other.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from scorer import identity
from scorer.errors import LoadError

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_BITS = re.compile(r"[-.][a-z_]*(\d+)\w*?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_NOT_A_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")


def gguf(repository: str, tag: str | None) -> tuple[str, Callable[[], str | None]]:
    """The path of the file or of its first shard, and a function that gets its projector."""
    import huggingface_hub  # slow to import

    cache = Path(os.environ.get("LLAMA_CACHE") or huggingface_hub.constants.HF_HUB_CACHE)
    api = huggingface_hub.HfApi(os.environ.get("MODEL_ENDPOINT", "").rstrip("/") or None)
    try:
        listed: Any = api.model_info(repository, timeout=30)
    except Exception as error:  # the Hub's client raises its own errors, and its HTTP library's
        snapshot = _cached_snapshot(cache.expanduser(), repository)
        if snapshot is None:
            raise failure(repository, error) from None
        cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        place = f"the cache's copy of {repository} (the Hub cannot be reached)"
        path = identity.absolute(snapshot / choose(cached, tag, place))
        return path, lambda: cached_projector(path)
    files = [file.rfilename for file in listed.siblings or ()]
    first = choose(files, tag, repository)

    def projector() -> str | None:
        file = choose_projector(files, first)
        return file and download(repository, file, "main", api=api, cache=cache)

    return download(repository, first, "main", api=api, cache=cache), projector


def download(
    repository: str, file: str, revision: str | None, api: Any = None, cache: Path | None = None
) -> str:
    """The path of a repository's GGUF. If that is a first shard, the others are fetched too."""
    from huggingface_hub import HfApi

    try:
        paths = [
            (api or HfApi()).hf_hub_download(repository, name, cache_dir=cache, revision=revision)
            for name in identity.shards(file)
        ]
    except Exception as error:
        raise failure(f"{repository}/{file}", error) from None
    return identity.absolute(str(paths[0]))


def choose(files: Sequence[str], tag: str | None, place: str) -> str:
    """A tag matches a whole word of a path, so `F16` does not match `BF16`."""
    models = [
        file
        for file in sorted(files)
        if file.endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(file).name)
        and identity.first_shard(file) == file
    ]
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}[.-]", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    if models and not tag:
        return models[0]
    if models:
        raise LoadError(f"{place} has no {tag}; it has {', '.join(models)}")
    raise LoadError(f"{place} holds no GGUF of a model")


def choose_projector(files: Sequence[str], model: str) -> str | None:
    """The one in the nearest folder above the model, and then with the nearest number of bits."""
    folders = list(PurePosixPath(model).parents)

    def distance(file: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(file).parent), abs(_bits(file) - _bits(model))

    found = (file for file in sorted(files) if "mmproj" in file and file.endswith(".gguf"))
    return min((f for f in found if PurePosixPath(f).parent in folders), key=distance, default=None)


def _bits(file: str) -> int:
    found = _BITS.search(file)
    return int(found[1]) if found else 0


def cached_projector(model: str) -> str | None:
    """For a model that lies in the Hub's cache."""
    for snapshot in Path(model).parents:
        if snapshot.parent.name == "snapshots":
            cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
            file = choose_projector(cached, Path(model).relative_to(snapshot).as_posix())
            return file and str(snapshot / file)
    return None


def failure(repository: str, error: Exception) -> LoadError:
    cause = next(filter(None, str(error).splitlines()), type(error).__name__)
    return LoadError(
        f"cannot read {repository}: No such file, and the Hugging Face Hub did not give it "
        f"({cause}); a private or gated repository needs HF_TOKEN"
    )


def _cached_snapshot(cache: Path, repository: str) -> Path | None:
    folder = cache / f"models--{repository.replace('/', '--')}"
    for branch in sorted(folder.glob("refs/*"), key=lambda path: path.name != "main"):
        if branch.is_file():
            return folder / "snapshots" / branch.read_text(encoding="utf-8").strip()
    return None
