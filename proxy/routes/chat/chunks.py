"""Reads the chunks of one choice of a chat stream as runs. No I/O.

A token gets a chunk only if llama-server's parser makes a delta of it. So the stream also hides
markup, text that the parser holds back, a stop string and the end token.
"""

from proxy.generation.alignment import Aligner, Run
from proxy.http.bodies import Json

_KINDS = ("content", "reasoning_content", "tool_calls")


def kind_of(delta: Json) -> str | None:
    return next((kind for kind in _KINDS if delta.get(kind)), None)


class ChunkReader:
    def __init__(self, stops: list[str]) -> None:
        self.native: Json | None = None  # the native reply, on builds that honour `verbose`
        self._has_stops = bool(stops)
        self._aligner = Aligner(hides_any_token=True, stops=stops)
        self._level_in: str | None = None  # the kind of delta that has shown all text so far

    def take(self, choice: Json, count: int | None) -> Run | None:
        """Removes the choice's entry. `count` is the number of tokens so far."""
        kind = kind_of(choice["delta"])
        content = next(iter((choice.pop("logprobs", None) or {}).get("content", ())), None)
        if content is None or count is None:
            self._level_in = None
            return None
        released = bytes(content["bytes"])
        shown = choice["delta"][kind].encode() if kind and kind != "tool_calls" else b""
        is_level = bool(released) and shown.endswith(released)
        if is_level and kind == self._level_in:
            released = shown  # with what the parser held back
        self._level_in = kind if is_level else None
        self._aligner.add(content["id"], content, released, count)
        return self._aligner.take()

    def finish(self, reason: str, total: int) -> Run:
        if reason == "length":
            return self._aligner.finish(total)
        stop = self.native["stopping_word"] if self.native else None if self._has_stops else ""
        return self._aligner.finish(total, stop, by_end_token=stop == "")
