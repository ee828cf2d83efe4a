"""The prefix tree: one node per token, holding results only. What is wanted is known to the jobs.

A KV hit yields no logits, so the tree keeps scores as well as KV. The row of logits that follows a
node is kept as that node's `row`: a top, and the scores of the other tokens that were asked for.

Eviction takes whole branches, least recently used first. A node lives as long as any descendant,
so pinning the last node of a prompt pins all of it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Optional

import numpy as np

from scorer.engine.decoder import State
from scorer.engine.rows import Row

# Python's own objects, as tracemalloc counts them, without the arrays' data.
_NODE_BYTES, _ROW_BYTES, _SCORE_BYTES = 350, 700, 150


@dataclass(eq=False, slots=True)
class Saved:
    """A decoder's state in host memory: the KV of a chain of nodes, or a whole checkpoint."""

    data: State
    first: "Node"  # the data goes when this node goes
    temporary: bool = False  # a checkpoint that only carries a prompt to its next batch


class Node:
    __slots__ = ("children", "decoded", "depth", "parent", "pins", "row", "saved", "token")

    def __init__(self, token: int = -1, parent: Optional["Node"] = None) -> None:
        self.token = token
        self.parent = parent or self
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[int, Node] = {}
        self.row: Row | None = None
        self.saved: Saved | None = None
        self.decoded = False
        self.pins = 0

    @property
    def is_evicted(self) -> bool:
        return self.parent.children.get(self.token) is not self

    def own_bytes(self) -> int:
        size = _NODE_BYTES
        if self.row:
            size += _ROW_BYTES + _SCORE_BYTES * len(self.row.scores)
            size += sum(column.nbytes for column in self.row.top)
        if self.saved and self.saved.first is self:
            size += len(self.saved.data)
        return size


class PrefixTree:
    def __init__(self, budget: int) -> None:
        self.bytes = 0
        self.budget = budget
        self._roots: dict[Hashable, Node] = {}
        self._tips: OrderedDict[Node, None] = OrderedDict()  # of finished prompts, oldest first

    def root(self, key: Hashable | None) -> Node:
        """Prompts share under equal keys; None shares nothing."""
        return Node() if key is None else self._roots.setdefault(key, Node())

    def extend(self, node: Node, tokens: Iterable[int]) -> list[Node]:
        """The nodes of these tokens below this one. The last node is pinned."""
        path = []
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(token, node)
                self.bytes += _NODE_BYTES
            path.append(node := child)
        node.pins += 1
        return path

    def release(self, tip: Node, keep: bool) -> None:
        tip.pins -= 1
        if keep:
            self._tips[tip] = None
            self._tips.move_to_end(tip)
        else:
            self._prune(tip)

    def record(self, node: Node, row: Row) -> None:
        """An earlier row's scores are kept only if it had the same bits, so they always agree."""
        if node.is_evicted:
            return
        self.bytes -= node.own_bytes()
        if (old := node.row) and _same_bits(old, row):
            old.scores.update(row.scores)
            row = Row(max(old.top, row.top, key=lambda top: len(top.tokens)), old.scores)
        node.row = row
        self.bytes += node.own_bytes()

    def keep(self, saved: Saved, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.saved = saved
        self.bytes += len(saved.data)

    def drop_checkpoint(self, node: Node) -> None:
        if node.saved:
            self.bytes -= len(node.saved.data)
            node.saved = None

    def evict(self) -> None:
        while self.bytes > self.budget and self._tips:
            self._prune(self._tips.popitem(last=False)[0])
        self._roots = {key: root for key, root in self._roots.items() if root.children}

    def _prune(self, node: Node) -> None:
        while node.depth and not (node.children or node.pins or node in self._tips):
            self.bytes -= node.own_bytes()
            # The workspace may still know the node, and `saved` points back at it.
            node.saved = node.row = None
            del node.parent.children[node.token]
            node = node.parent


def _same_bits(first: Row, second: Row) -> bool:
    count = min(len(first.top.tokens), len(second.top.tokens))
    return np.array_equal(first.top.logprobs[:count], second.top.logprobs[:count])
