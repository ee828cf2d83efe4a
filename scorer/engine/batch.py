"""The batch in flight: its branches, their sequences, and where its rows of logits are."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from scorer.engine.decoder import Feed
from scorer.engine.jobs import Job, Request
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE, Shape
from scorer.engine.tree import Node


@dataclass(eq=False)
class Batch:
    jobs: list[Job]  # all that could have had a place in it
    sequences: dict[Branch, int] = field(default_factory=dict)
    rows: dict[Node, int] = field(default_factory=dict)  # the place of each among the logits

    @property
    def shape(self) -> Shape:
        return self.jobs[0].shape

    def nodes(self) -> list[Node]:
        return [node for branch in self.sequences for node in branch.nodes]

    def requests(self) -> set[Request]:
        return {job.request for branch in self.sequences for job in branch.owners}

    def feeds(self, wanted: Container[Node], spare: Sequence[int], start: int) -> list[Feed]:
        """Padded in the spare sequences, from this position on. It also sets `rows`."""
        sharers: dict[Node, list[int]] = {}
        for branch, sequence in self.sequences.items():
            for node in branch.inherited + branch.nodes:
                sharers.setdefault(node, []).append(sequence)
        nodes, shape = self.nodes(), self.shape
        feeds = [Feed(node.token, node.depth - 1, sharers[node], node in wanted) for node in nodes]
        # Matrix kernels are chosen by the number of tokens, and for the last layers by the number
        # of rows. Padding both keeps every token on the same kernels.
        size, owners = len(feeds), spare[:1]
        if shape.tiled:
            # Padding in two sequences keeps libllama from cutting the batch up by sequence. Its
            # low position keeps a sliding window from moving the start of the list.
            size, owners = max(size + 1, PAGE), spare
        padding = range(start, start + size + -size % shape.multiple - len(feeds))
        feeds += [Feed(feeds[0].token, position, owners, False) for position in padding]
        rowless = [index for index, feed in enumerate(feeds) if not feed.wants_row]
        for index in rowless[: len(rowless) % shape.multiple]:
            feeds[index] = feeds[index]._replace(wants_row=True)
        with_rows = (node for node, feed in zip(nodes, feeds, strict=False) if feed.wants_row)
        self.rows = {node: row for row, node in enumerate(with_rows)}
        return feeds
