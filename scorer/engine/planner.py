"""Packs the tokens that jobs need into one batch, each token once.

A batch is a list of branches. A branch is a chain of nodes that goes on from a resumable node, or forks
off an earlier branch of the batch.

In tiled batches no branch forks off another, since a fork needs a copy of its page. Nor can it with a
recurrent state, which is copied only as a whole and never rewound. There a branch ends where the tree
forks, and leaves a checkpoint for the next batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from scorer.engine.jobs import Job
from scorer.engine.tree import Node


@dataclass(eq=False)
class Branch:
    anchor: Node  # the resumable node that this branch, or the first of its trunks, goes on from
    trunk: "Branch | None" = None
    inherited: list[Node] = field(default_factory=list)  # the trunks' nodes that it builds on
    nodes: list[Node] = field(default_factory=list)
    owners: list[Job] = field(default_factory=list)  # for each node, the job that asked first
    ends_at_fork: bool = False


@dataclass
class Planner:
    size: int
    max_branches: int
    shares_tokens: bool  # a branch may fork off another
    rewinds: bool
    resumable: Callable[[Node], bool]
    in_flight: Container[Node]  # their rows are on the way

    def plan(self, jobs: Sequence[Job]) -> list[Branch]:
        self._branches: list[Branch] = []
        self._branch_of: dict[Node, Branch] = {}
        self._drawn_from = {job.path[-1] for job in jobs if job.span.draws}
        for job in jobs:
            if len(self._branch_of) >= self.size:
                break
            self._add(job)
        return self._branches

    def _add(self, job: Job) -> None:
        for target in job.missing:
            if target in self._branch_of or target in self.in_flight:
                continue
            start = target.depth
            if not self._is_reached(target.parent):  # skip what has never been decoded
                start = 1 + bisect_left(job.path, True, hi=start - 1, key=self._is_untouched)
            while not self._is_reached(job.path[start - 1].parent):
                start -= 1
            for depth in range(start, target.depth + 1):
                node = job.path[depth - 1]
                branch = (
                    self._branch_after(node.parent) if len(self._branch_of) < self.size else None
                )
                if branch is None:
                    return
                branch.nodes.append(node)
                branch.owners.append(job)
                self._branch_of[node] = branch
                if not self.rewinds:
                    following = job.path[depth] if depth < len(job.path) else None
                    branch.ends_at_fork = self._needs_checkpoint(node, following)

    def _is_untouched(self, node: Node) -> bool:
        return not (node.decoded or node in self._branch_of)

    def _is_reached(self, node: Node) -> bool:
        return node in self._branch_of or self.resumable(node)

    def _branch_after(self, parent: Node) -> Branch | None:
        trunk = self._branch_of.get(parent)
        if trunk and trunk.nodes[-1] is parent and not trunk.ends_at_fork:
            return trunk
        if len(self._branches) == self.max_branches:
            return None
        if trunk and self.shares_tokens:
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
            fed = (c for c in node.children.values() if c.children or c in self._drawn_from)
            if sum(1 for _ in fed) > 1:
                return True
        # A fork that came after its prefix was decoded may be followed by more, and each may need
        # the row of the forking token. That takes the state from one token earlier.
        return following is not None and following.decoded and len(following.children) > 1
