"""Packs the tokens that jobs need into one batch, each token once.

A batch is a list of runs. A run is a chain of nodes that goes on from a resumable node, or forks
off an earlier run of the batch.

A recurrent state can be copied only as a whole and never rewound. For such models no run forks off
another. A run ends where the tree forks, and leaves a checkpoint there for the next batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from scorer.engine.jobs import Job
from scorer.engine.tree import Node


@dataclass(eq=False)
class Run:
    anchor: Node  # the resumable node that this run, or the first of its trunks, goes on from
    trunk: "Run | None" = None
    inherited: list[Node] = field(default_factory=list)  # the trunks' nodes that it builds on
    nodes: list[Node] = field(default_factory=list)
    owners: list[Job] = field(default_factory=list)  # for each node, the job that asked first
    ends_at_fork: bool = False


def plan(jobs: Iterable[Job], size: int, max_runs: int, rewinds: bool) -> list[Run]:
    batch = _Batch(size, max_runs, rewinds)
    for job in jobs:
        if batch.full:
            break
        batch.add_job(job)
    return batch.runs


class _Batch:
    def __init__(self, size: int, max_runs: int, rewinds: bool) -> None:
        self.runs: list[Run] = []
        self._size = size
        self._max_runs = max_runs
        self._rewinds = rewinds
        self._run_of: dict[Node, Run] = {}

    @property
    def full(self) -> bool:
        return len(self._run_of) >= self._size

    def add_job(self, job: Job) -> None:
        for target in reversed(job.missing):
            if not target.wanted or target in self._run_of:
                continue
            start = target
            while not (start.parent.resumable or start.parent in self._run_of):
                start = start.parent
            for depth in range(start.depth, target.depth + 1):
                node = job.path[depth - 1]
                run = None if self.full else self._run_after(node.parent)
                if run is None:
                    return
                run.nodes.append(node)
                run.owners.append(job)
                self._run_of[node] = run
                if not self._rewinds:
                    following = job.path[depth] if depth < len(job.path) else None
                    run.ends_at_fork = _needs_checkpoint(node, following)

    def _run_after(self, parent: Node) -> Run | None:
        trunk = self._run_of.get(parent)
        if trunk and trunk.nodes[-1] is parent and not trunk.ends_at_fork:
            return trunk
        if len(self.runs) == self._max_runs:
            return None
        if trunk and self._rewinds:
            shared = trunk.nodes[: trunk.nodes.index(parent) + 1]
            run = Run(trunk.anchor, trunk, trunk.inherited + shared)
        elif parent.resumable:
            run = Run(parent)
        else:
            return None
        self.runs.append(run)
        return run


def _needs_checkpoint(node: Node, following: Node | None) -> bool:
    if not node.decoded and sum(child.fed for child in node.children.values()) > 1:
        return True
    # A fork that came after its prefix was decoded may be followed by more, and each may need
    # the row of the forking token. That takes the state from one token earlier.
    return following is not None and following.decoded and len(following.children) > 1
