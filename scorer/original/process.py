"""The Transformers process. It answers with the vocabulary, and then one command at a time."""

import functools
import os
import shutil
import time
from collections.abc import Callable

from scorer.errors import LoadError, ScorerError
from scorer.model import Progress
from scorer.original.messages import Load, OriginalOptions
from scorer.work import Reply, Sampling, Trial, Work
from scorer.worker.channel import Channel
from scorer.worker.messages import Apply, Call

_SECONDS_TO_REMOVE = 10


def serve(channel: Channel, options: OriginalOptions) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # These take seconds to import, and an error in that must reach the parent.
    from scorer.original.network import Network
    from scorer.original.tokenizer import OriginalTokenizer

    tokenizer, last_sent = OriginalTokenizer(options), 0.0

    def report(tokens: int) -> None:
        nonlocal last_sent
        if tokens or time.monotonic() - last_sent > 1:
            last_sent = time.monotonic()
            channel.send(Progress(tokens, 0.0, 0))

    @functools.cache
    def network() -> Network:
        os.makedirs(options.scratch, 0o700, exist_ok=True)
        return Network(options, len(tokenizer.vocabulary), report)

    def run(command: object) -> object:
        match command:
            case Apply(rule, args, kwargs):
                return rule(tokenizer, *args, **kwargs)
            case Load():
                return network().info
            case Sampling():
                return network().sample(command)
            case Trial(work):
                with network().rounding_to_16_bits():
                    return run(work)
        assert isinstance(command, Work)
        return [network().score(span) for span in command.spans]

    channel.send(Reply(0, tokenizer.vocabulary))
    while True:
        if isinstance(call := channel.inbox.get(), Call):
            channel.send(Reply(call.id, _or_error(functools.partial(run, call.command), options)))


def _or_error(function: Callable[[], object], options: OriginalOptions) -> object:
    try:
        return function()
    except ScorerError as error:
        return error
    except Exception as error:  # each model has code of its own, which can fail in any way
        cause = " ".join(str(error).split())[:600]
        return LoadError(
            f"Transformers failed on {options.folder}: {type(error).__name__}: {cause}"
        )


def _remove(folder: str) -> None:
    """Transformers may still be writing weights there, until it finds the folder gone."""
    deadline = time.monotonic() + _SECONDS_TO_REMOVE
    while os.path.exists(folder) and time.monotonic() < deadline:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, OriginalOptions)
    channel.clean_up = functools.partial(_remove, options.scratch)
    channel.send(Reply(0, _or_error(lambda: serve(channel, options), options)))


if __name__ == "__main__":
    main()
