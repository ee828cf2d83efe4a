"""Finds a Transformers model's files, in a folder or on the Hugging Face Hub."""

import os
from pathlib import Path

from scorer import identity
from scorer.errors import LoadError
from scorer.library import hub

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in the order that Transformers prefers
_OTHERS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


def find(name: str | os.PathLike[str]) -> Path:
    folder = Path(identity.absolute(name)) if os.path.isdir(name) else _download(str(name))
    if not (weights(folder) and (folder / "config.json").is_file()):
        raise LoadError(
            f"{name} is not a Transformers model, with config.json and its weights; for a GGUF, "
            "name its file, or a quantisation as in org/repo:F16"
        )
    return folder


def weights(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _download(repository: str) -> Path:
    """Many repositories hold the weights in several formats, and only one is fetched."""
    from huggingface_hub import snapshot_download

    for pattern in _WEIGHTS:
        try:
            wanted = [pattern, *_OTHERS]
            path = snapshot_download(repository, allow_patterns=wanted, ignore_patterns="*/*")
        except Exception as error:  # the Hub's client raises its own errors, and its HTTP library's
            raise hub.failure(repository, error) from None
        if weights(folder := Path(identity.absolute(str(path)))):
            break
    return folder
