"""The core's errors. Their messages are shown to users, and they must survive pickling."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ScorerError(Exception):
    """The base class. It is raised itself when a computation fails."""


class InputError(ScorerError, ValueError):
    """The input cannot be scored. `field` names the argument, and `item` the index in a list."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field
        self.item: int | None = None

    def __str__(self) -> str:
        return self.reason if self.item is None else f"item {self.item}: {self.reason}"


class TooLong(InputError):
    """The input does not fit the model's context."""

    truncation_helps = True

    @classmethod
    def of(cls, tokens: int | str, max_length: int, field: str) -> "TooLong":
        # Inspect AI matches on "maximum context length".
        reason = f"This model's maximum context length is {max_length} tokens, but the request "
        return cls(f"{reason}needs {tokens}.", field)


class Unsupported(ScorerError):
    """The model, or the way in which it is served, lacks what was asked for."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.field = field


class Unscorable(Unsupported):
    """This kind of model has no next-token scores."""


class ModelMismatch(ScorerError):
    """Two models that must be the same are not."""


class OtherModel(ModelMismatch):
    """The files differ, and not only the settings."""


class Unavailable(ScorerError):
    """The work may succeed if it is tried again after `retry_after` seconds."""

    def __init__(self, reason: str, retry_after: int = 5) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class LoadError(Unavailable):
    """A model, an adapter or a context could not be found, loaded or allocated."""


class NewerModel(LoadError):
    """This libllama does not know the model, so trying again does not help."""


class NoLayerFits(LoadError):
    """The scorer must start again without its devices. The message is the warning for that."""


class NoRoomForImages(LoadError):
    """The scorer with this `pid` must start again, and keep `needed` more bytes free on devices."""

    pid: int
    needed: int

    @classmethod
    def of(cls, needed: int) -> "NoRoomForImages":
        error = cls("the device has no room for the projector; lower scorer.gpu_layers")
        error.pid, error.needed = os.getpid(), needed
        return error


class ServerChanged(Unavailable):
    """The llama-server that a model scores on no longer runs that model."""


class Crashed(Unavailable):
    """A child process died on this work, and again when it was retried."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. Empty if no known one is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


@contextmanager
def about_item(index: int | None) -> Iterator[None]:
    """Marks an input error with the item that caused it."""
    try:
        yield
    except InputError as error:
        error.item = index
        raise


@contextmanager
def importing_libllama() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a missing package, library or symbol each raises another kind
        cure = "install it, or score on a llama-server (docs/installing.md)"
        raise LoadError(f"llama-cpp-python cannot be imported: {error}; {cure}") from None
