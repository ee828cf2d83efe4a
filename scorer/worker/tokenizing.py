"""The tokenizing process. It is separate from the scorer, so it never waits for a decode."""

import functools
import gc

from scorer.errors import ScorerError
from scorer.options import ScorerOptions
from scorer.text.resuming import ResumingTokenizer
from scorer.text.vocabulary import Tokenizer
from scorer.work import Reply
from scorer.worker.channel import Channel
from scorer.worker.messages import Apply, Call, Cancel, OverBudget


class _Metered:
    """A small request can need much tokenizing, since each continuation repeats the context."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = tokenizer.vocabulary
        self.budget = 0.0
        self._tokenizer = tokenizer

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        self.budget -= len(text)
        if self.budget < 0:
            raise OverBudget
        return self._tokenizer.encode(text, parse_special)


@functools.lru_cache(maxsize=1)
def _load(options: ScorerOptions) -> tuple[_Metered, Tokenizer]:
    from scorer.llama.tokenizer import LlamaTokenizer  # the parent imports this module too

    meter = _Metered(LlamaTokenizer(options))
    return meter, ResumingTokenizer(meter)


def run(options: ScorerOptions, command: Apply) -> object:
    """The pool's workers call this too."""
    meter, tokenizer = _load(options)
    meter.budget = command.budget
    try:
        return command.rule(tokenizer, *command.args, **command.kwargs)
    except (ScorerError, OverBudget):
        raise
    except Exception as error:  # its message could quote the prompt
        raise ScorerError(f"tokenizing failed: {type(error).__name__}") from None


def serve(channel: Channel, options: ScorerOptions) -> None:
    """Answers the smallest waiting command first."""
    waiting: dict[int, Apply] = {}
    while True:
        for _ in range(channel.inbox.qsize() or int(not waiting)):
            match channel.inbox.get():
                case Call(id, Apply() as command):
                    waiting[id] = command
                case Cancel(id):
                    waiting.pop(id, None)
        if waiting:
            id = min(waiting, key=lambda id: waiting[id].size)
            try:
                channel.send(Reply(id, run(options, waiting.pop(id))))
            except (ScorerError, OverBudget) as error:
                channel.send(Reply(id, error))


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        channel.send(Reply(0, _load(options)[1].vocabulary))
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    gc.freeze()  # a collection that walks the vocabulary would take longer than most commands
    serve(channel, options)


if __name__ == "__main__":
    main()
