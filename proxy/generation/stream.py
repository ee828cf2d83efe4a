"""Reads llama-server's two kinds of stream as groups of tokens. No I/O."""

from proxy.generation.alignment import Aligner, Group
from proxy.generation.sample import Sample
from proxy.http.bodies import Json
from scorer.text.offsets import whole_characters
from scorer.text.vocabulary import Vocabulary

_KINDS = ("content", "reasoning_content", "tool_calls")


class CompletionReader:
    """Reads a stream of /completion. Each group comes with a `Sample` that holds its text.

    llama-server holds back text that may begin a stop string. A token waits here until its text is
    released, because only then are its offset and the bytes before it known.
    """

    def __init__(self, vocabulary: Vocabulary, end_tokens: list[int], stops: list[str]) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._aligner = Aligner(hides_markup=False, stops=stops)
        self._next = Sample()  # gathers the text that llama-server has released and we have not

    def take(self, event: Json) -> tuple[Group, Sample] | None:
        if not (group := self._finish(event) if event["stop"] else self._add(event)):
            return None
        part, self._next = self._next, Sample(start=self._next.start + len(self._next.text))
        return group, part

    def _add(self, event: Json) -> Group | None:
        (token,), text = event["tokens"], event["content"]
        content = next(iter(event.get("completion_probabilities", ())), None)
        released = bytes(content["bytes"]) if content else text.encode()
        # Under speculative decoding, some builds count a whole draft at once. They also give its
        # tokens no entries, so a count is trusted only beside an entry.
        self._aligner.add(token, content, released, event["tokens_predicted"] if content else None)
        if token in self._end_tokens:  # llama-server spells it out under --special
            text = text.removesuffix(self._vocabulary.spelling(token))
        self._next.text += text
        # If only part of the token was released, a stop string cut it, and the last event is next.
        piece = self._vocabulary.generated_piece(token)
        is_spelled = released.endswith(piece) or text.endswith(piece.decode(errors="replace"))
        return self._aligner.take() if is_spelled else None

    def _finish(self, event: Json) -> Group:
        if event["stop_type"] != "limit":
            return self._aligner.finish(None, event["stopping_word"])
        # At `max_tokens`, llama-server never releases the text that it held back, so we spell it.
        group = self._aligner.finish(event["tokens_predicted"])
        pieces = (self._vocabulary.generated_piece(token.id) for token in group.tokens)
        held = whole_characters(b"".join(pieces))
        if "\ufffd" not in held and not any(token.hidden for token in group.tokens):
            self._next.text = held
        return group


def kind_of(delta: Json) -> str | None:
    return next((kind for kind in _KINDS if delta.get(kind)), None)


class ChatReader:
    """Reads one choice of a chat stream.

    A token gets a chunk only if llama-server's parser makes a delta of it. So this stream also
    hides markup, text that the parser holds back, a stop string and the end token.
    """

    def __init__(self, stops: list[str]) -> None:
        # The stop string that ended the text: "" for none, and None while that is unknown.
        self.stop = None if stops else ""
        self._aligner = Aligner(hides_markup=True, stops=stops)
        self._caught_up: str | None = None  # the kind of the last delta, if it held nothing back

    def take(self, choice: Json, count: int | None) -> Group | None:
        """Removes the entry from the choice. `count` is the number of tokens so far."""
        kind, previous, self._caught_up = kind_of(choice["delta"]), self._caught_up, None
        content = next(iter((choice.pop("logprobs", None) or {}).get("content", ())), None)
        if content is None or count is None:
            return None
        released = bytes(content["bytes"])
        shown = choice["delta"][kind].encode() if kind and kind != "tool_calls" else b""
        if released and shown.endswith(released):
            self._caught_up = kind
            if kind == previous:  # then the rest of the delta is the text of the hidden tokens
                released = shown
        self._aligner.add(content["id"], content, released, count)
        return self._aligner.take()

    def finish(self, reason: str, total: int) -> Group:
        if reason == "length":
            return self._aligner.finish(total)
        return self._aligner.finish(total, self.stop, by_end_token=self.stop == "")
