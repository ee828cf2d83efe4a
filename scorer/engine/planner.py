"""Chooses the tokens of the next batch, so that a token which jobs share is decoded once.

A batch is a list of branches. A branch is a chain of nodes in the prefix tree that will get one
sequence. It continues a prefix whose KV exists, or forks from an earlier branch of the batch.

In two cases a fork must wait for the next batch. In a tiled batch it needs a copy of its last page,
which is not decoded yet. With a recurrent model it needs a checkpoint, so the branch ends there.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from scorer.engine.jobs import Job
from scorer.engine.shapes import PAGE, Shape
from scorer.engine.tree import Node

# Each branch of a paged batch adds a page to the cells that every token's attention scans.
_MAX_PAGED_BRANCHES = PAGE // 2


@dataclass(eq=False)
class Branch:
    anchor: Node  # the last node of its prefix whose KV exists before this batch
    trunk: "Branch | None" = None  # the branch of this batch that it forks from
    inherited: list[Node] = field(default_factory=list)  # the nodes between `anchor` and `nodes`
    nodes: list[Node] = field(default_factory=list)
    owners: list[Job] = field(default_factory=list)  # for each node, the first job that needed it
    ends_at_checkpoint: bool = False


@dataclass
class Planner:
    shape: Shape
    max_sequences: int
    most_rows: int
    is_recurrent: bool
    resumable: Callable[[Node], bool]

    def plan(self, jobs: Sequence[Job], in_flight: Container[Node]) -> list[Branch]:
        if self.shape.tiled:
            most = _MAX_PAGED_BRANCHES if self.shape.paged else 1
            self.max_sequences = min(self.max_sequences, most)
        self._capacity = self.shape.capacity
        self._rows = 0
        self._branches: list[Branch] = []
        self._branch_of: dict[Node, Branch] = {}
        self._sampled_after = {job.path[-1] for job in jobs if job.span.draws}
        for job in jobs:
            if len(self._branch_of) >= self._capacity or self._rows == self.most_rows:
                break
            self._add(job, in_flight)
        return self._branches

    def _add(self, job: Job, in_flight: Container[Node]) -> None:
        """Adds each node whose row the job lacks, after those of its ancestors that have no KV."""
        for target in job.missing:
            if target in self._branch_of or target in in_flight:
                continue
            if self._rows == self.most_rows:
                return
            start = target.depth
            if not self._has_kv(target.parent):  # a long new prompt is searched, and not walked
                start = 1 + bisect_left(job.path, True, hi=start - 1, key=self._is_new)
            while not self._has_kv(job.path[start - 1].parent):
                start -= 1
            for depth in range(start, target.depth + 1):
                node, is_full = job.path[depth - 1], len(self._branch_of) >= self._capacity
                if is_full or not (branch := self._branch_after(node.parent)):
                    return
                branch.nodes.append(node)
                branch.owners.append(job)
                self._branch_of[node] = branch
                if self.is_recurrent:
                    following = job.path[depth] if depth < len(job.path) else None
                    branch.ends_at_checkpoint = self._needs_checkpoint(node, following)
            self._rows += 1

    def _is_new(self, node: Node) -> bool:
        return not (node.decoded or node in self._branch_of)

    def _has_kv(self, node: Node) -> bool:
        return node in self._branch_of or self.resumable(node)

    def _branch_after(self, parent: Node) -> Branch | None:
        """Finds or starts the branch for a child of this node. None means that it has to wait."""
        trunk = self._branch_of.get(parent)
        if trunk and trunk.nodes[-1] is parent and not trunk.ends_at_checkpoint:
            return trunk
        if len(self._branches) == self.max_sequences:
            return None
        if trunk and not (self.is_recurrent or self.shape.tiled):
            shared = trunk.nodes[: parent.depth - trunk.nodes[0].depth + 1]
            branch = Branch(trunk.anchor, trunk, trunk.inherited + shared)
        elif self.resumable(parent):
            branch = Branch(parent)
        else:
            return None
        self._branches.append(branch)
        return branch

    def _needs_checkpoint(self, node: Node, following: Node | None) -> bool:
        if not node.decoded:
            # A span's last token is only decoded to sample after it, so other leaves do not count.
            inputs = (c for c in node.children.values() if c.children or c in self._sampled_after)
            if sum(1 for _ in inputs) > 1:
                return True
        # If the tree forked after the prefix was decoded, more forks may come at the same node.
        # Each may need that node's row again, so the checkpoint is taken one token before it.
        return following is not None and following.decoded and len(following.children) > 1
