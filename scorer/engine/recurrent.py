"""Saves and restores the state of recurrent and hybrid models, such as Mamba and Qwen3.5.

A recurrent state cannot be rolled back, so a sequence can only be resumed from its last token. To
share a prefix, its whole state is saved as a checkpoint at the node where the prefix tree forks.
This is the CPU's way, where a token costs more than that copy. A device's is in `lockstep.py`.
"""

from collections.abc import Collection, Iterable

from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.tree import Node, Saved
from scorer.engine.workspace import TreeWorkspace


class RecurrentWorkspace(TreeWorkspace):
    def _open(self, sequence: int, anchor: Node, source: int | None, paged: bool) -> None:
        self._require(anchor.depth)
        if (holder := self._holders.get(anchor)) is not None:
            self._checkpoint(holder)
        if anchor.saved:
            self.decoder.restore(sequence, anchor.saved.data)
        self._used_cells += anchor.depth
        self._paths.append(anchor.path_below(0))

    def _continue(self, sequence: int) -> None:
        super()._continue(sequence)
        if len(self._paths[sequence][-1].children) > 1:
            self._checkpoint(sequence)

    def _extend(self, sequence: int, branch: Branch) -> None:
        anchor = branch.anchor
        if self._holders.get(anchor) == sequence:
            del self._holders[anchor]
        if anchor.saved and anchor.saved.temporary and len(anchor.children) == 1:
            self._tree.drop_checkpoint(anchor)
        self._holders[branch.nodes[-1]] = sequence
        if branch.ends_at_checkpoint:
            self._checkpoint(sequence)

    def _save(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        for node in failed:
            self._tree.drop_checkpoint(node)
        for job in live:
            for last, sequence in self._holders.items():
                is_needed = last is not job.path[-1] and last.lies_on(job.path)
                has_failed = is_needed and any(node in failed for node in self._paths[sequence])
                if is_needed and not has_failed and self._is_intact(sequence):
                    self._checkpoint(sequence, temporary=True)

    def _checkpoint(self, sequence: int, temporary: bool = False) -> None:
        last = self._paths[sequence][-1]
        if last.saved:
            last.saved.temporary &= temporary
        elif not last.is_evicted:
            self._tree.keep(Saved(self.decoder.save(sequence), last, temporary), [last])
