"""The scoring process. Its first message is its options; it answers with its info, or an error."""

from scorer.channel import Channel
from scorer.errors import ScorerError
from scorer.llama.scorer import Scorer
from scorer.messages import Call, Cancel, Progress, Reply, ScorerOptions, Trial, Work


def serve(channel: Channel, scorer: Scorer) -> None:
    engine = scorer.engine
    while True:
        # Take in all that has arrived, so that it shares the next batch.
        for _ in range(channel.inbox.qsize() or int(not engine.busy)):
            match channel.inbox.get():
                case Call(id, Work() as work):
                    engine.submit(id, work)
                case Call(id, Trial() as trial):
                    try:
                        channel.send(Reply(id, scorer.try_out(trial)))
                    except ScorerError as error:
                        channel.send(Reply(id, error))
                case Cancel(id):
                    engine.cancel(id)
        engine.tokens_decoded, engine.decode_seconds = 0, 0.0
        replies = engine.step()
        channel.send(Progress(engine.tokens_decoded, engine.decode_seconds, engine.tree.bytes))
        for reply in replies:
            channel.send(reply)


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        scorer = Scorer(options)
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    channel.send(Reply(0, scorer.info))
    serve(channel, scorer)


if __name__ == "__main__":
    main()
