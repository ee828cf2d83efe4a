"""Failures that cross the process boundary. Each message is written for the user."""


class ScorerError(Exception):
    """The computation failed."""


class LoadError(ScorerError):
    """A model, an adapter or a context could not be loaded or allocated."""


class Unsupported(ScorerError):
    """This kind of model has no next-token scores."""
