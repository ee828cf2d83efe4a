"""Cuts the texts into stretches of bytes, which models of any vocabulary can be compared on.

No tokenizer has a say in the cuts, since that would favour its model.
"""

from collections.abc import Generator, Iterator

from scorer.compare.inputs import building
from scorer.compare.inputs.building import Inputs
from scorer.compare.inputs.questions import ANY_WINDOW, Choice, Task, TaskQuestion
from scorer.reader.remarks import Remarks

NAME = "the text"  # no task of lm-eval has a space in its name
_BYTES_PER_TOKEN = 4


def as_task(inputs: Inputs, notes: list[str]) -> Task:
    size = _BYTES_PER_TOKEN * (inputs.context or building.TEXT_CONTEXT)

    def stretches(remarks: Remarks, left: int | None) -> Generator[str, None, None]:
        for _, text in inputs.documents(remarks, left and (left + 1) * size):
            yield from cut(text, size)

    choices = (
        Choice(context=0, continuation=text, length=len(text.encode()), is_right=True)
        for _, some in building.read_each(inputs, "rows", stretches, notes)
        for text in some
    )
    return Task(
        name=NAME,
        groups=[],
        metrics=[],
        questions=[TaskQuestion(contexts=[""], choices=[choice]) for choice in choices],
        rules={"bits_per_byte": "bytes"},
        window=ANY_WINDOW,
    )


def cut(text: str, size: int) -> Iterator[str]:
    """Cuts between words, or else between characters. White space at a cut is left out, since
    only some tokenizers put a space of their own before a text."""
    data, start = text.encode(), 0
    while start < len(data):
        if (stop := start + size) < len(data):
            gap = max(data.rfind(space, start + size // 2, stop) for space in (b" ", b"\n"))
            stop = gap if gap > 0 else stop
            while data[stop] & 0xC0 == 0x80:
                stop -= 1
        if stretch := data[start:stop].strip():
            yield stretch.decode()
        start = stop
