"""The scoring process. Its first message is its options; it answers with its info, or an error."""

from scorer.channel import Channel
from scorer.engine import Engine
from scorer.errors import ScorerError
from scorer.llama.loading import load_engine
from scorer.messages import Call, Cancel, Progress, ScorerOptions, Work


def serve(channel: Channel, engine: Engine) -> None:
    while True:
        # Take in all that has arrived, so that it shares the next batch.
        for _ in range(channel.inbox.qsize() or int(not engine.busy)):
            match channel.inbox.get():
                case Call(id, Work() as work):
                    engine.submit(id, work)
                case Cancel(id):
                    engine.cancel(id)
        before = engine.tokens_decoded
        replies = engine.step()
        channel.send(Progress(engine.tokens_decoded - before, engine.tree.bytes))
        for reply in replies:
            channel.send(reply)


def main() -> None:
    channel = Channel()
    options = channel.inbox.get()
    assert isinstance(options, ScorerOptions)
    try:
        engine, info = load_engine(options)
    except ScorerError as error:
        channel.send(error)
        return
    channel.send(info)
    serve(channel, engine)


if __name__ == "__main__":
    main()
