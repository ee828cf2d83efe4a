"""Saves and restores the KV of attention models, which can resume from any position of a prefix."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import groupby

from scorer.engine.decoder import State
from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node, Saved
from scorer.engine.workspace import WORTH_A_COPY, TreeWorkspace


class AttentionWorkspace(TreeWorkspace):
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

    def trim(self, live: Iterable[Job], unchecked: Collection[Node]) -> bool:
        """Keeps only the prefixes that the live jobs need, in place, with holes between them.

        While libllama looks for a hole, it overwrites any cell that has left a sliding window,
        unless two sequences hold that cell. So all kept cells join one more sequence.
        """
        if self._is_trimmed or not self.decoder.is_device:
            return False
        self._save((), unchecked)
        decoder, scratch, guard = self.decoder, self._scratch, self._scratch + 1
        needed: dict[int, int] = defaultdict(int)  # a length for each sequence
        for sequence, length in self._held_prefixes(live):
            needed[sequence] = max(needed[sequence], length)
        paths, worth_saving = self._paths, self._worth_saving
        self._paths, self._holders, self._worth_saving = [], {}, defaultdict(int)
        decoder.remove(guard)
        for source, path in enumerate(paths):
            path = path[: needed[source]]
            shared = bisect_left(path, True, key=lambda node: node not in self._holders)
            if shared == len(path):
                decoder.remove(source)
                continue
            # It is rebuilt in the lowest free sequence, with one cell for each node that is kept.
            if shared:
                decoder.copy(self._holders[path[shared - 1]], scratch, 0, shared)
            decoder.copy(source, scratch, shared, len(path))
            decoder.copy(source, guard, shared, len(path))
            decoder.remove(source)
            decoder.copy(scratch, target := len(self._paths), 0, len(path))
            decoder.remove(scratch)
            self._paths.append(path)
            self._holders.update(dict.fromkeys(path[shared:], target))
            self._worth_saving[target] = worth_saving[source]
        self._used_cells, self._is_trimmed = len(self._holders), True
        return True

    def _is_gone(self, node: Node) -> bool:
        return node not in self._holders or node.is_evicted

    def _held_prefixes(self, live: Iterable[Job]) -> Iterator[tuple[int, int]]:
        """For each job that has KV in the cache: a sequence that holds it, and its length."""
        for job in live:
            if held := bisect_left(job.path, True, key=self._is_gone):
                yield self._holders[job.path[held - 1]], held

    def _save(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        valid_length = cache(partial(self._valid_length, failed=failed))
        # The prefixes of live jobs are saved even if that exceeds the tree's budget.
        for sequence, held in self._held_prefixes(live):
            self._save_nodes(sequence, self._paths[sequence][: min(held, valid_length(sequence))])
        # Other sequences are saved newest first, unless eviction would drop them again at once.
        room, fewest = self._tree.budget, WORTH_A_COPY if self.decoder.is_device else 1
        for sequence, nodes in reversed(list(enumerate(self._paths))):
            nodes = nodes[: self._worth_saving[sequence]]
            if len(_unsaved(nodes)) < fewest:
                continue
            most = min(valid_length(sequence), len(nodes))
            stop = bisect_left(nodes, True, hi=most, key=self._is_gone)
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
