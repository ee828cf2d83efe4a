"""Turns planned branches into the tokens of one decode call. `workspace.py` draws an example."""

from collections.abc import Container, Sequence
from itertools import islice
from typing import Protocol

from scorer.engine.decoder import BatchToken, Decoder
from scorer.engine.jobs import Job, jobs_lacking
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node


class Workspace(Protocol):
    """A decoder, together with a record of the tokens that its KV cache holds."""

    decoder: Decoder

    def prepare(self, jobs: list[Job], in_flight: Container[Node]) -> "Batch | None":
        """Builds the next batch, and readies the KV cache for it. The first job has priority.

        The rows of the nodes `in_flight` are decoded, and will reach their jobs soon. If those are
        all that the jobs lack, there is no batch.
        """

    def commit(self, batch: "Batch") -> None:
        """Records a decoded batch, and checks that the KV cache agrees with the record."""


class Batch:
    def __init__(
        self,
        workspace: Workspace,
        jobs: list[Job],
        sequences: dict[Branch, int],
        spare_sequences: Sequence[int] = (),
        padding_start: int = 0,
    ) -> None:
        self.workspace = workspace
        self.sequences = sequences
        self.shape = jobs[0].shape
        self.requests = {job.request for branch in sequences for job in branch.owners}
        self.nodes: dict[Node, list[int]] = {}  # in batch order, with the sequences of each
        for branch, sequence in sequences.items():
            for node in branch.inherited + branch.nodes:
                self.nodes.setdefault(node, []).append(sequence)
        lacked = filter(jobs_lacking(jobs, self.nodes).__contains__, self.nodes)
        wanted = islice(lacked, workspace.decoder.most_rows)
        self.rows = {node: index for index, node in enumerate(wanted)}  # indices into the logits
        self.tokens = self._lay_out(spare_sequences, padding_start)

    def _lay_out(self, spare_sequences: Sequence[int], padding_start: int) -> list[BatchToken]:
        shape, wanted = self.shape, self.rows
        tokens = [BatchToken(n.token, n.depth - 1, s, n in wanted) for n, s in self.nodes.items()]

        # A tiled batch always has a padding token that is in two sequences, because that stops
        # libllama from giving each sequence a list of cells of its own. The padding's positions
        # are low, so a sliding window cannot drop the first cells of the list and shift the tiles.
        self.padding_sequences = spare = spare_sequences[: 2 if shape.tiled else 1]
        size = max(len(tokens) + 1, PAGE) if shape.tiled else len(tokens)
        for offset in range(size + -size % shape.multiple - len(tokens)):
            tokens.append(BatchToken(tokens[0].token, padding_start + offset, spare, False))
        # The last layers run only on the tokens that want a row, so that count is padded too.
        rowless = [index for index, token in enumerate(tokens) if not token.wants_row]
        for index in rowless[: len(rowless) % shape.multiple]:
            tokens[index] = tokens[index]._replace(wants_row=True)
        with_rows = (n for n, token in zip(self.nodes, tokens, strict=False) if token.wants_row)
        self.rows = {node: index for index, node in enumerate(with_rows)}
        return tokens
