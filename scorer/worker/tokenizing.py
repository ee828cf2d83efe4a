"""The tokenizing process. It is separate from the scorer, so it never waits for a decode."""

import gc

from scorer.errors import ScorerError
from scorer.options import ScorerOptions
from scorer.work import Reply
from scorer.worker import applying
from scorer.worker.channel import Channel
from scorer.worker.messages import Apply, Call, Cancel, OverBudget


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
                channel.send(Reply(id, applying.run(options, waiting.pop(id))))
            except (ScorerError, OverBudget) as error:
                channel.send(Reply(id, error))


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        channel.send(Reply(0, applying.load(options)[1].vocabulary))
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    gc.freeze()  # a collection that walks the vocabulary would take longer than most commands
    serve(channel, options)


if __name__ == "__main__":
    main()
