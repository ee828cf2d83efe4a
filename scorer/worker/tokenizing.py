"""The tokenizing process. Apart from scoring, so that neither waits for or ends the other."""

from concurrent.futures import ThreadPoolExecutor

from scorer.errors import ScorerError
from scorer.llama.tokenizer import LlamaTokenizer
from scorer.options import ScorerOptions
from scorer.text.vocabulary import Tokenizer
from scorer.work import Reply
from scorer.worker.channel import Channel
from scorer.worker.messages import Apply, Call, Cancel

_THREADS = 4  # so that one huge text holds up no other


class _Cancellable:
    """The tokenizer as one call sees it. Once that is cancelled, its next text ends it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = tokenizer.vocabulary
        self.cancelled = False
        self._tokenizer = tokenizer

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        if self.cancelled:
            raise ScorerError("cancelled")
        return self._tokenizer.encode(text, parse_special)


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        tokenizer = LlamaTokenizer(options)
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    channel.send(Reply(0, tokenizer.vocabulary))

    calls: dict[int, _Cancellable] = {}

    def answer(id: int, command: Apply) -> None:
        try:
            reply = Reply(id, command.rule(calls[id], *command.args, **command.kwargs))
        except ScorerError as error:
            reply = Reply(id, error)
        except Exception as error:
            reply = Reply(id, ScorerError(f"tokenizing failed: {type(error).__name__}"))
        del calls[id]
        channel.send(reply)

    pool = ThreadPoolExecutor(_THREADS)
    while True:
        match channel.inbox.get():
            case Call(id, Apply() as command):
                calls[id] = _Cancellable(tokenizer)
                pool.submit(answer, id, command)
            case Cancel(id) if call := calls.get(id):
                call.cancelled = True


if __name__ == "__main__":
    main()
