"""The prefix tree, which caches KV and scores. It has one node for each token.

Cached KV gives no logits, so a node also keeps a summary of the row of logits that follows it. The
tree holds only results. Only the jobs know what is wanted, so cancelling one leaves no work.

Eviction removes the least recently used prompt, back to where it forks from another. A node lives
as long as any of its descendants, so pinning a prompt's last node pins the whole prompt.
"""

import gc
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from scorer.engine.decoder import State
from scorer.engine.rows import Summary

# The sizes of the Python objects, as tracemalloc counts them, without the data of their arrays.
_NODE_BYTES, _SUMMARY_BYTES, _SCORE_BYTES = 350, 370, 150


def stop_full_collections() -> None:
    """Keeps this process's garbage collector from walking the tree while every client waits.

    Young objects are still collected. Old ones are freed only by their reference counts, so the
    engine breaks each cycle itself when it drops a node, a job or an error.
    """
    gc.collect()
    gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)


@dataclass(eq=False, slots=True)
class Saved:
    """A copy in host memory of the KV of a chain of nodes, or a checkpoint of a recurrent state."""

    data: State
    first: "Node"  # the data is counted, and evicted, with this node
    temporary: bool = False  # the checkpoint is dropped once its interrupted prompt has resumed


class Node:
    __slots__ = ("children", "decoded", "depth", "parent", "pins", "saved", "summary", "token")

    def __init__(self, token: int = -1, parent: "Node | None" = None) -> None:
        if parent:  # a root has neither a parent nor a real token
            self.parent: Node = parent
        self.token = token
        self.depth: int = parent.depth + 1 if parent else 0  # the token's position, plus one
        self.children: dict[int, Node] = {}
        self.summary: Summary | None = None
        self.saved: Saved | None = None
        self.decoded = False  # it was decoded at some time, though its KV may be gone
        self.pins = 0

    @property
    def is_evicted(self) -> bool:
        return self.parent.children.get(self.token) is not self

    def lies_on(self, path: list["Node"]) -> bool:
        return self.depth <= len(path) and path[self.depth - 1] is self

    def path_below(self, depth: int) -> list["Node"]:
        """Returns the path from the root to this node, without its first `depth` nodes."""
        nodes, node = [], self
        while node.depth > depth:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def own_bytes(self) -> int:
        size = _NODE_BYTES
        if self.summary:
            size += _SUMMARY_BYTES + _SCORE_BYTES * len(self.summary.scores)
            size += len(self.summary.top)
        if self.saved and self.saved.first is self:
            size += len(self.saved.data)
        return size


class PrefixTree:
    def __init__(self, budget: int) -> None:
        self.bytes = 0
        self.budget = budget
        self._roots: dict[Hashable, Node] = {}
        self._finished: OrderedDict[Node, None] = OrderedDict()  # last nodes, oldest first

    def root(self, key: Hashable | None) -> Node:
        """Prompts with equal keys share a root. The key None gives a private root."""
        return Node() if key is None else self._roots.setdefault(key, Node())

    def extend(self, node: Node, tokens: Iterable[int]) -> list[Node]:
        """Finds or adds the path of these tokens below this node, and pins its last node."""
        path = []
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(token, node)
                self.bytes += _NODE_BYTES
            path.append(node := child)
        node.pins += 1
        return path

    def release(self, last: Node, keep: bool) -> None:
        last.pins -= 1
        if keep:
            self._finished[last] = None
            self._finished.move_to_end(last)
        else:
            self._prune(last)

    def record(self, node: Node, summary: Summary) -> None:
        """Merges with an earlier summary only if the bits match, so they cannot disagree."""
        if node.is_evicted:
            return
        self.bytes -= node.own_bytes()
        if (old := node.summary) and old.normaliser == summary.normaliser:
            for token, score in summary.scores.items():
                if score[1] or not old.score(token):  # a live job may rely on a known rank
                    old.scores[token] = score
            summary = Summary(old.normaliser, max(old.top, summary.top, key=len), old.scores)
        node.summary = summary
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
        while self.bytes > self.budget and self._finished:
            self._prune(self._finished.popitem(last=False)[0])
        self._roots = {key: root for key, root in self._roots.items() if root.children}

    def _prune(self, node: Node) -> None:
        while node.depth and not (node.children or node.pins or node in self._finished):
            self.bytes -= node.own_bytes()
            # A workspace may still refer to the node, and `saved` forms a cycle with it.
            node.saved = node.summary = None
            del node.parent.children[node.token]
            node = node.parent
