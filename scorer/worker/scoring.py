"""The scoring process. Its first message is its options; it answers with its info, or an error."""

import sys
from typing import TYPE_CHECKING

from scorer.engine.tree import stop_full_collections
from scorer.errors import ScorerError, importing_libllama
from scorer.model import Progress
from scorer.options import ScorerOptions
from scorer.work import Reply, Trial, Work
from scorer.worker.channel import Channel
from scorer.worker.messages import Call, Cancel, Phase

if TYPE_CHECKING:
    from scorer.llama.loading import LoadedScorer


def serve(channel: Channel, scorer: "LoadedScorer") -> None:
    engine, images = scorer.engine, scorer.images

    def send(reply: Reply) -> None:
        try:
            scorer.require_unchanged()
        except ScorerError as error:
            reply = Reply(reply.id, error)
        channel.send(reply)

    while True:
        # Take in all that has arrived, so that it shares the next batch.
        for _ in range(channel.inbox.qsize() or int(not (engine.busy or images.busy))):
            match channel.inbox.get():
                case Call(id, Work() as work):
                    (images if work.images else engine).submit(id, work)
                case Call(id, Trial() as trial):
                    try:
                        send(Reply(id, scorer.try_out(trial)))
                    except ScorerError as error:
                        send(Reply(id, error))
                case Cancel(id):
                    engine.cancel(id)
                    images.cancel(id)
        engine.tokens_decoded, engine.decode_seconds = 0, 0.0
        replies = engine.step()
        channel.send(Progress(engine.tokens_decoded, engine.decode_seconds, engine.tree.bytes))
        for reply in replies:
            send(reply)
        for part in engine.take_parts():
            channel.send(part)
        if images.busy:
            images.tokens_decoded, images.decode_seconds = 0, 0.0
            replies = images.step()
            channel.send(Progress(images.tokens_decoded, images.decode_seconds, engine.tree.bytes))
            for reply in replies:
                send(reply)


def main() -> None:
    sys.setswitchinterval(0.001)  # a decode starts and ends while other threads reduce rows
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        with importing_libllama():
            from scorer.llama.loading import LoadedScorer
        scorer = LoadedScorer(options, lambda step: channel.send(Phase(step)))
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    channel.send(Reply(0, scorer.info))
    stop_full_collections()
    serve(channel, scorer)


if __name__ == "__main__":
    main()
