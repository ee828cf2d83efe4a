"""Finds a Transformers model's files, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from scorer import identity
from scorer.errors import LoadError
from scorer.opening import hub

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in the order that Transformers prefers
_OTHERS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


def files(folder: str) -> list[Path]:
    """The weights, followed by config.json."""
    found = [*weights(Path(folder)), Path(folder, "config.json")]
    if len(found) == 1 or not found[-1].is_file():
        raise LoadError(
            f"{folder} is a folder, and not a Transformers model with config.json and its weights; "
            "for a GGUF, name its file, or a quantisation as in org/repo:F16"
        )
    return found


def weights(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def download(repository: str) -> str:
    """Many repositories hold the weights in several formats, and only one is fetched."""
    from huggingface_hub import snapshot_download

    for pattern in _WEIGHTS:
        try:
            wanted = [pattern, *_OTHERS]
            path = snapshot_download(repository, allow_patterns=wanted, ignore_patterns="*/*")
        except Exception as error:  # the Hub's client raises its own errors, and its HTTP library's
            raise hub.failure(repository, error) from None
        if weights(Path(folder := identity.absolute(str(path)))):
            break
    return folder
