"""Saves and restores the KV of attention models, which can resume from any position of a prefix."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import groupby

from scorer.engine.decoder import State
from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node, Saved
from scorer.engine.workspace import SharedWorkspace


class AttentionWorkspace(SharedWorkspace):
    _cell_bytes = 0  # measured on first use

    def _reset(self, wipe: bool = False) -> None:
        super()._reset(wipe)
        self._worth_saving: dict[int, int] = defaultdict(int)  # a length for each sequence

    def _open(self, sequence: int, anchor: Node, source: int | None, paged: bool) -> None:
        # Walk up to the deepest node that is in the KV cache. All below it comes from the host.
        segments, node, decoder = [], anchor, self.decoder
        while node.depth and source is None and (source := self._holders.get(node)) is None:
            assert node.saved
            segments.append((node.saved.data, node.depth))
            node = node.saved.first.parent
        shared = node.depth - (node.depth % PAGE if paged else 0)
        self._require(anchor.depth - shared)
        if source is not None:
            decoder.copy(source, sequence, 0, shared)
            if shared < node.depth:  # a partly filled page cannot be shared, so it is duplicated
                segments.append((self._state(source, shared, node.depth), node.depth))
        for data, stop in reversed(segments):
            # A segment may run past `stop`. Those cells are the last, so freeing them is no hole.
            decoder.restore(self._scratch, data)
            decoder.copy(self._scratch, sequence, 0, stop)
            decoder.remove(self._scratch)
        own = anchor.path_below(shared)
        self._used_cells += len(own)
        self._paths.append(([] if source is None else self._paths[source][:shared]) + own)
        self._holders.update(dict.fromkeys(own, sequence))

    def _extend(self, sequence: int, branch: Branch) -> None:
        self._holders.update(dict.fromkeys(branch.nodes, sequence))
        lengths = (job.worth_saving for job in set(branch.owners))
        self._worth_saving[sequence] = max(self._worth_saving[sequence], *lengths)

    def _save(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        def is_gone(node: Node) -> bool:
            return node not in self._holders or node.is_evicted

        valid = [self._valid_length(sequence, failed) for sequence in range(len(self._paths))]
        # The prefixes of live jobs are saved even if that exceeds the tree's budget.
        for job in live:
            if held := bisect_left(job.path, True, key=is_gone):
                sequence = self._holders[job.path[held - 1]]
                self._save_nodes(sequence, self._paths[sequence][: min(held, valid[sequence])])
        # Other sequences are saved newest first, unless eviction would drop them again at once.
        room = self._tree.budget
        for sequence, nodes in reversed(list(enumerate(self._paths))):
            most = min(valid[sequence], self._worth_saving[sequence])
            stop = bisect_left(nodes, True, hi=most, key=is_gone)
            if unsaved := _unsaved(nodes[:stop]):
                each = self._bytes_per_cell(sequence)
                if len(unsaved) * each <= room and stop * each <= self._tree.budget:
                    self._save_nodes(sequence, unsaved)
                    room -= len(unsaved) * each

    def _valid_length(self, sequence: int, failed: Collection[Node]) -> int:
        nodes = self._paths[sequence]
        failures = (index for index, node in enumerate(nodes if failed else ()) if node in failed)
        return next(failures, len(nodes)) if self._is_intact(sequence) else 0

    def _save_nodes(self, sequence: int, nodes: list[Node]) -> None:
        # KV is saved in segments that never cross a page. Nor is a segment longer than a sliding
        # window, because libllama leaves out the cells that are outside the last token's window.
        window = self.decoder.window or PAGE
        for _, group in groupby(
            _unsaved(nodes), lambda node: ((node.depth - 1) // PAGE, (node.depth - 1) // window)
        ):
            segment = list(group)
            data = self._state(sequence, segment[0].depth - 1, segment[-1].depth)
            self._tree.keep(Saved(data, segment[0]), segment)

    def _state(self, sequence: int, start: int, stop: int) -> State:
        self.decoder.copy(sequence, self._scratch, start, stop)
        data = self.decoder.save(self._scratch)
        self.decoder.remove(self._scratch)
        return data

    def _bytes_per_cell(self, sequence: int) -> int:
        if not self._cell_bytes:
            header = self.decoder.state_size(self._scratch)  # the scratch sequence is empty
            self.decoder.copy(sequence, self._scratch, 0, 1)
            self._cell_bytes = self.decoder.state_size(self._scratch) - header
            self.decoder.remove(self._scratch)
        return self._cell_bytes


def _unsaved(path: list[Node]) -> list[Node]:
    """The ancestors of a saved node are all saved, so the unsaved nodes are the path's tail."""
    return path[bisect_left(path, True, key=lambda node: node.saved is None) :]
