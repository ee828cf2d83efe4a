"""The tokenizing process. Apart from scoring, so that neither waits for or ends the other."""

from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

from scorer.channel import Channel
from scorer.errors import ScorerError
from scorer.llama.tokenizer import Tokenizer
from scorer.messages import Call, Cancel, Encode, FileVersion, Reply

_THREADS = 4  # so that one huge text holds up no other


def main() -> None:
    channel = Channel()
    file = channel.inbox.get()
    assert isinstance(file, FileVersion)
    try:
        tokenizer = Tokenizer(file)
    except ScorerError as error:
        channel.send(Reply(0, error))
        return
    channel.send(Reply(0, tokenizer.vocabulary()))

    wanted: set[int] = set()

    def answer(id: int, command: Encode) -> None:
        texts = takewhile(lambda _: id in wanted, command.texts)
        result: object
        try:
            result = [tokenizer.encode(text, command.parse_special) for text in texts]
        except Exception as error:
            result = ScorerError(f"tokenizing failed: {type(error).__name__}")
        wanted.discard(id)
        channel.send(Reply(id, result))

    pool = ThreadPoolExecutor(_THREADS)
    while True:
        match channel.inbox.get():
            case Call(id, Encode() as command):
                wanted.add(id)
                pool.submit(answer, id, command)
            case Cancel(id):
                wanted.discard(id)


if __name__ == "__main__":
    main()
