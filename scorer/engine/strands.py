"""Plans a recurrent model's batch on a device, so that it takes one pass over the weights.

In one pass, libllama gives the same number of tokens to each sequence. So a batch is a rectangle,
and each of its lines holds the start of a strand: a chain of nodes that one sequence will decode.

    The sky is very blue at      a strand that is cut, and goes on in a later batch
    not red at  all .    .       a strand that ends, padded; its state is then of no use
    A   dog                      this one forks after "dog", so it waits for a narrower batch

A pass costs a device as much as a hundred tokens or more. So where a fork would save only a few
tokens, each side decodes them for itself. For the same reason a strand that was cut just short of
its fork needs no further pass.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from scorer.engine.jobs import Job
from scorer.engine.tree import Node

# These costs are in tokens.
_PASS = 300
_WORTH_A_FORK = 16
WORTH_A_STATE = 32
_MOST_PADDED = 3  # padding may make a strand this many times as long
_WIDTHS = (4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 256, 512)


class Strand(NamedTuple):
    rank: int  # of the most urgent job that needs it
    job: Job  # it lies on this job's path
    anchor: Node  # the node whose state it starts from
    length: int
    first_row: int  # the depth from which its nodes are likely to want rows
    forks: bool  # other strands will start from its end
    worth_saving: int  # the largest of its jobs'

    @property
    def may_be_padded(self) -> bool:
        """A lone span that is not bulk work is often extended by the next request."""
        work = self.job.request.work
        return not self.forks and (work.bulk or len(work.spans) > 1)


class _Need(NamedTuple):
    """The depths of the first and last rows that a job lacks."""

    rank: int
    job: Job
    first: int
    last: int


def find_strands(
    jobs: Sequence[Job], in_flight: Container[Node], resumable: Callable[[Node], bool]
) -> list[Strand]:
    """Returns every strand that could start now, the most urgent first."""
    needs: dict[Node, list[_Need]] = {}
    for rank, job in enumerate(jobs):
        if first := next((node for node in job.missing if node not in in_flight), None):
            anchor = job.path[min(_decoded(job.path, first.depth), first.depth - 1)].parent
            while not resumable(anchor):
                anchor = anchor.parent
            need = _Need(rank, job, first.depth, job.last_missing.depth)
            needs.setdefault(anchor, []).append(need)
    strands = (s for anchor, own in needs.items() for s in _strands(anchor, own, anchor.depth))
    return sorted(strands, key=lambda strand: strand.rank)


def _strands(anchor: Node, needs: list[_Need], shared: int) -> Iterator[Strand]:
    """The paths of these jobs are the same at least down to the depth `shared`."""
    longest = max(needs, key=lambda need: need.last)
    path, stop = longest.job.path, longest.last
    for need in needs:
        own, end = need.job.path, min(need.last, stop)
        if own[end - 1] is not path[end - 1]:
            stop = bisect_left(own, True, shared, end, key=lambda node: not node.lies_on(path))
    sides: dict[Node, list[_Need]] = {}
    for need in needs:
        if need.last > stop:
            sides.setdefault(need.job.path[stop], []).append(need)
    if sides and (stop - anchor.depth) * (len(sides) - 1) < _WORTH_A_FORK:
        for side in sides.values():
            yield from _strands(anchor, side, stop + 1)
        return
    # If the tree forked after a prefix was decoded, more forks may come at the same node. Each may
    # need that node's row again, so a state is kept one token before it.
    forks, known = bool(sides), _decoded(path, stop)
    if known > anchor.depth + WORTH_A_STATE and len(path[known - 1].children) > 1:
        forks, stop = True, known - 1
    first, worth = min(need.first for need in needs), max(need.job.worth_saving for need in needs)
    yield Strand(needs[0].rank, longest.job, anchor, stop - anchor.depth, first, forks, worth)


def _decoded(path: list[Node], most: int) -> int:
    return bisect_left(path, True, hi=most, key=lambda node: not node.decoded)


class Room(NamedTuple):
    tokens: int
    rows: int
    cells: int
    sequences: int  # that hold no state which a strand starts from
    spare_sequences: int  # of those, how many are left to strands that do not fork
    continuable: Container[Node]  # the last strand from such an anchor may take over its sequence


def choose(strands: list[Strand], room: Room) -> tuple[int, list[Strand]]:
    """Returns the width and the strands of the batch that wastes least. The first is among them."""
    first, users = strands[0], Counter(strand.anchor for strand in strands)
    widest = min(first.first_row - 1 - first.anchor.depth + room.rows, room.tokens, room.cells)
    widths = {min(first.length, widest)}
    widest = widest if first.may_be_padded else min(first.length, widest)
    widths.update(width for width in _WIDTHS if width < widest)

    def use(batch: tuple[int, list[Strand]]) -> float:
        width, chosen = batch
        return sum(min(strand.length, width) for strand in chosen) / (_PASS + width * len(chosen))

    return max(((w, _fill(strands, w, room, users.copy())) for w in sorted(widths)), key=use)


def _fill(strands: list[Strand], width: int, room: Room, users: Counter[Node]) -> list[Strand]:
    chosen: list[Strand] = []
    rows, cells, sequences = room.rows, room.cells, room.sequences
    for strand in strands:
        anchor, length = strand.anchor, strand.length
        if (
            chosen
            and length < width
            and (_MOST_PADDED * length < width or not strand.may_be_padded)
        ):
            continue
        opens = users[anchor] > 1 or anchor not in room.continuable
        own_rows = max(anchor.depth + min(length, width) + 1 - strand.first_row, 0)
        # Its cells are counted in full, so that the cache does not fill with halves of prompts.
        fits = own_rows <= rows and max(length, width) <= cells
        if chosen and (not fits or (opens and sequences <= room.spare_sequences * strand.forks)):
            continue
        chosen.append(strand)
        users[anchor] -= 1
        rows, cells, sequences = rows - own_rows, cells - max(length, width), sequences - opens
        if (len(chosen) + 1) * width > room.tokens or sequences < 0:
            break
    return chosen
