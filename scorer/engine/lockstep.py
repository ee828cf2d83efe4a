"""The shared workspace of a recurrent or hybrid model on a device. `strands.py` plans its batches.

A state can take 50 MB, so states stay on the device. Each sequence holds the state after one node,
and a fork is a copy that libllama makes there. When sequences or cells run out, the states that
were used longest ago are dropped. Only those that would be slow to decode again go to the host.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass

from scorer.engine.batch import Batch
from scorer.engine.decoder import BatchToken, Decoder
from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.strands import WORTH_A_STATE, Room, Strand, choose, find_strands
from scorer.engine.tree import Node, PrefixTree, Saved
from scorer.engine.workspace import WORTH_A_COPY, SharedWorkspace
from scorer.errors import ScorerError


@dataclass(eq=False)
class _Cells:
    """The cells of a hybrid's attention that one decode or restore filled. Forks share them."""

    count: int


@dataclass
class _State:
    sequence: int
    cells: tuple[_Cells, ...] = ()
    is_junction: bool = False  # later jobs are likely to fork from it too
    last_junction: int = 0  # the depth from which it would have to be decoded again


class _Rectangle(Batch):
    """Each branch has tokens of its own, even for nodes that it shares, and is padded."""

    def __init__(
        self, workspace: SharedWorkspace, jobs: list[Job], sequences: dict[Branch, int], width: int
    ) -> None:
        self.width = width
        super().__init__(workspace, jobs, sequences)

    def _lay_out(self, spare_sequences: Sequence[int], padding_start: int) -> list[BatchToken]:
        tokens, wanted = [], dict.fromkeys(self.rows, True)
        for branch, sequence in self.sequences.items():
            own, last = (sequence,), branch.nodes[-1]
            tokens += [
                BatchToken(n.token, n.depth - 1, own, wanted.pop(n, False)) for n in branch.nodes
            ]
            padding = range(last.depth, branch.anchor.depth + self.width)
            tokens += [BatchToken(last.token, position, own, False) for position in padding]
        return tokens


class LockstepWorkspace(SharedWorkspace):
    def __init__(self, decoder: Decoder, tree: PrefixTree) -> None:
        super().__init__(decoder, tree)
        # A model without attention needs a scratch sequence, to renumber the others.
        self._sequences = decoder.sequences - (not decoder.has_attention)
        self._reset()

    def _reset(self, wipe: bool = False) -> None:
        self.decoder.clear(wipe)
        self._states: dict[Node, _State] = {}  # the one that was used longest ago is first
        self._planned: dict[Branch, tuple[Strand, _State]] = {}
        self._free = list(reversed(range(self._sequences)))
        self._holders: Counter[_Cells] = Counter()
        self._used_cells = 0

    def resumable(self, node: Node) -> bool:
        return node in self._states or node.saved is not None or node.depth == 0

    def clear(self, live: Iterable[Job]) -> None:
        needed = {strand.anchor for strand in find_strands(list(live), (), self.resumable)}
        for node in list(self._states):
            self._drop(node, node in needed)
        self._reset()

    def recover(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        # A state may be saved before its batch's rows are checked, so it may hold a NaN.
        for node in (*failed, *(node for job in live for node in job.path)):
            self._tree.drop_checkpoint(node)
        self._reset(wipe=True)

    def prepare(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        jobs = self._jobs_that_fit(jobs, not (self._states or in_flight))
        self.decoder.use_adapters(jobs[0].request.work.adapters)
        if not (strands := find_strands(jobs, in_flight, self.resumable)):
            return None
        users = Counter(strand.anchor for strand in strands)
        self._admit_first(strands[0], users)
        saved = next((node for node in users if node.saved and node not in self._states), None)
        if saved and self._make_room(2, saved.depth + self._headroom, users):
            self._restore(saved)
        strands = [s for s in strands if s.anchor in self._states or not s.anchor.depth]
        room = self._room(users)
        width, chosen = choose(strands, room)
        self._assign_sequences(chosen, width, users, room.continuable)
        if not self.decoder.has_attention:
            self._renumber()
        sequences = {branch: state.sequence for branch, (_, state) in self._planned.items()}
        return _Rectangle(self, jobs, sequences, width)

    def commit(self, batch: Batch) -> None:
        assert isinstance(batch, _Rectangle)
        planned, self._planned = self._planned, {}
        for branch, (strand, state) in planned.items():
            last, stop = branch.nodes[-1], branch.anchor.depth + batch.width
            if (held := self.decoder.positions(state.sequence)).stop != stop:
                raise ScorerError(f"the KV cache holds positions {held} for a sequence of {stop}")
            left = strand.length - batch.width
            is_spent = left < 0 or not (left or strand.forks or strand.worth_saving >= stop)
            if is_spent or last in self._states:
                self._release(state)
                continue
            state.cells += self._hold((_Cells(batch.width),))
            is_far = state.last_junction + WORTH_A_STATE <= stop <= strand.worth_saving
            state.is_junction = strand.forks and left < WORTH_A_STATE and is_far
            self._states[last] = state

    def _admit_first(self, first: Strand, users: Counter[Node]) -> None:
        """The most urgent strand always runs, even if other strands lose their states to it."""
        anchor, state = first.anchor, self._states.get(first.anchor)
        is_saved = anchor.depth and not state
        sequences = int(not state or state.is_junction or users[anchor] > 1)
        cells = min(first.length, self.decoder.batch_size) + (anchor.depth if is_saved else 0)
        if not self._make_room(sequences, cells, users):
            for node in [node for node in reversed(self._states) if node is not anchor]:
                if not self._has_room(sequences, cells):
                    self._drop(node, is_needed=True)
        if is_saved:
            self._restore(anchor)

    def _room(self, anchors: Iterable[Node]) -> Room:
        needed = {node: self._states[node] for node in anchors if node in self._states}
        cells = {cells for state in needed.values() for cells in state.cells}
        free, decoder = self._sequences - len(needed), self.decoder
        return Room(
            decoder.batch_size,
            decoder.most_rows,
            decoder.cells - sum(run.count for run in cells),
            free,
            self._sequences // 4,
            {node for node, state in needed.items() if not state.is_junction},
        )

    def _assign_sequences(
        self, chosen: list[Strand], width: int, users: Counter[Node], continuable: Container[Node]
    ) -> None:
        left = users.copy()
        self._make_room(0, width * len(chosen), users)
        for strand in chosen:
            anchor = strand.anchor
            left[anchor] -= 1
            continues = not left[anchor] and anchor in continuable
            if continues or not self._make_room(1, 0, users):
                state = self._states.pop(anchor)
            else:
                state = self._fork(anchor)
            nodes = strand.job.path[anchor.depth : anchor.depth + min(strand.length, width)]
            branch = Branch(anchor, nodes=nodes, owners=[strand.job] * len(nodes))
            self._planned[branch] = strand, state

    def _fork(self, anchor: Node) -> _State:
        sequence = self._free.pop()
        if not anchor.depth:
            return _State(sequence)
        source = self._states[anchor] = self._states.pop(anchor)
        self.decoder.copy(source.sequence, sequence, 0, anchor.depth)
        last_junction = anchor.depth if source.is_junction else source.last_junction
        return _State(sequence, self._hold(source.cells), False, last_junction)

    def _renumber(self) -> None:
        """Gives the planned sequences the ids 0, 1, 2 and so on."""
        planned = [state for _, state in self._planned.values()]
        by_id = {state.sequence: state for state in (*self._states.values(), *planned)}
        for target, state in enumerate(planned):
            if (source := state.sequence) != target:
                other = by_id.get(target)
                if other:
                    self._move(other, self._sequences, by_id)
                self._move(state, target, by_id)
                if other:
                    self._move(other, source, by_id)
        self._free = [n for n in reversed(range(self._sequences)) if n not in by_id]

    def _move(self, state: _State, target: int, by_id: dict[int, _State]) -> None:
        self.decoder.copy(state.sequence, target, 0, self.decoder.cells)
        self.decoder.remove(state.sequence)
        by_id[target], state.sequence = by_id.pop(state.sequence), target

    def _has_room(self, sequences: int, cells: int) -> bool:
        return len(self._free) >= sequences and self._used_cells + cells <= self.decoder.cells

    def _make_room(self, sequences: int, cells: int, needed: Container[Node]) -> bool:
        if not self._has_room(sequences, cells):
            unneeded = (node for node in self._states if node not in needed)
            for node in sorted(unneeded, key=lambda node: self._states[node].is_junction):
                self._drop(node, is_needed=False)
                if self._has_room(sequences, cells):
                    break
        return self._has_room(sequences, cells)

    def _drop(self, node: Node, is_needed: bool) -> None:
        state = self._states.pop(node)
        is_dear = state.is_junction and node.depth - state.last_junction >= WORTH_A_COPY
        if (is_needed or is_dear) and not (node.saved or node.is_evicted):
            self._tree.keep(Saved(self.decoder.save(state.sequence), node), [node])
        self._release(state)

    def _restore(self, node: Node) -> None:
        assert node.saved
        state = _State(self._free.pop(), self._hold((_Cells(node.depth),)), is_junction=True)
        self.decoder.restore(state.sequence, node.saved.data)
        self._states[node] = state

    def _hold(self, runs: tuple[_Cells, ...]) -> tuple[_Cells, ...]:
        self._used_cells += sum(cells.count for cells in runs if cells not in self._holders)
        self._holders.update(runs)
        return runs

    def _release(self, state: _State) -> None:
        self.decoder.remove(state.sequence)
        self._free.append(state.sequence)
        for cells in state.cells:
            self._holders[cells] -= 1
            if not self._holders[cells]:
                del self._holders[cells]
                self._used_cells -= cells.count
