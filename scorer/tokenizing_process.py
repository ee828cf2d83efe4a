"""The tokenizing process. Apart from scoring, so that neither waits for or ends the other."""

from concurrent.futures import ThreadPoolExecutor

from scorer.channel import Channel
from scorer.errors import ScorerError
from scorer.llama.tokenizer import Tokenizer
from scorer.messages import Call, Encode, FileVersion, Reply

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

    def answer(id: int, command: Encode) -> None:
        try:
            ids = [tokenizer.encode(text, command.parse_special) for text in command.texts]
            channel.send(Reply(id, ids))
        except Exception as error:
            channel.send(Reply(id, ScorerError(f"tokenizing failed: {type(error).__name__}")))

    pool = ThreadPoolExecutor(_THREADS)
    while True:
        match channel.inbox.get():
            case Call(id, Encode() as command):
                pool.submit(answer, id, command)


if __name__ == "__main__":
    main()
