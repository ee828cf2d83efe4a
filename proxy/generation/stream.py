"""Reads llama-server's native stream as runs, each with its place in the text. No I/O.

llama-server holds back text that may begin a stop string. A step waits here until its text is
released, because only then are its offset and the bytes before it known.
"""

from typing import NamedTuple

from proxy.generation.alignment import Aligner, Run
from proxy.generation.sample import offsets_in
from proxy.http.bodies import Json
from proxy.upstream.contents import Content
from scorer.text.offsets import whole_characters
from scorer.text.vocabulary import Vocabulary


class Placed(NamedTuple):
    text: str
    start: int

    def offsets(self, vocabulary: Vocabulary, contents: list[Content]) -> list[int]:
        return [self.start + offset for offset in offsets_in(vocabulary, self.text, contents)]


class StreamReader:
    def __init__(self, vocabulary: Vocabulary, end_tokens: list[int], stops: list[str]) -> None:
        self.finished = False
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._aligner = Aligner(hides_any_token=False, stops=stops)
        self._text = ""  # released by llama-server, and not yet by us
        self._length = 0

    def take(self, event: Json) -> tuple[Run, Placed] | None:
        if event["stop"]:
            return self._finish(event)
        (token,), text = event["tokens"], event["content"]
        content = next(iter(event.get("completion_probabilities", ())), None)
        released = bytes(content["bytes"]) if content else text.encode()
        # Some builds count a whole draft at once, and those give its tokens no probabilities.
        self._aligner.add(token, content, released, event["tokens_predicted"] if content else None)
        if token in self._end_tokens:  # spelled out only under --special
            text = text.removesuffix(self._vocabulary.spelling(token))
        self._text += text
        # Less than the token spells means a stop string, and the last event is next.
        piece = self._vocabulary.generated_piece(token)
        is_spelled = released.endswith(piece) or text.endswith(piece.decode(errors="replace"))
        run = self._aligner.take() if is_spelled else None
        return (run, self._place()) if run else None

    def _finish(self, event: Json) -> tuple[Run, Placed]:
        self.finished = True
        if event["stop_type"] != "limit":
            return self._aligner.finish(None, event["stopping_word"]), self._place()
        # llama-server never releases what it held back at the limit.
        run = self._aligner.finish(event["tokens_predicted"])
        pieces = (self._vocabulary.generated_piece(step.token) for step in run.steps)
        held = whole_characters(b"".join(pieces))
        if "\ufffd" not in held and not any(step.hidden for step in run.steps):
            self._text = held
        return run, self._place()

    def _place(self) -> Placed:
        placed, self._text = Placed(self._text, self._length), ""
        self._length += len(placed.text)
        return placed
