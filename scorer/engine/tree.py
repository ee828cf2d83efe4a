"""The prefix tree: one node per token, holding its scores and its saved KV.

A KV hit yields no logits, so the tree keeps the scores too. The row of logits that follows a node
gives that node's `top` and the `score` of each of its children. A prompt enters the tree before it
is decoded, so that one row serves every prompt that is waiting for it.

Eviction takes whole branches, least recently used first. A node lives as long as any descendant,
so pinning the last node of a prompt pins all of it.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Optional

from scorer.engine.backend import State
from scorer.engine.rows import Answer, Score, Top

# The Python objects of a node with scores, as tracemalloc counts them, without the arrays' data.
NODE_BYTES = 950


@dataclass(eq=False, slots=True)
class Saved:
    """A context's state in host memory: the KV of a chain of nodes, or a whole checkpoint."""

    data: State
    first: "Node"  # the data goes when this node goes
    temporary: bool = False  # a checkpoint that only carries a prompt to its next batch


class Node:
    __slots__ = (
        "children",
        "decoded",
        "depth",
        "fed",
        "parent",
        "pins",
        "saved",
        "score",
        "token",
        "top",
        "wanted",
    )

    def __init__(self, token: int = -1, parent: Optional["Node"] = None) -> None:
        self.token = token
        self.parent = parent or self
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[int, Node] = {}
        self.score: Score | None = None
        self.top: Top | None = None
        self.saved: Saved | None = None
        self.wanted = 0  # a prompt waits for this node's row, with a top this long
        self.fed = False  # a prompt needs this token decoded, now or earlier
        self.decoded = False
        self.pins = 0

    @property
    def resumable(self) -> bool:
        """Whether decoding can go on from just after this token."""
        return self.saved is not None or self.depth == 0

    def own_bytes(self) -> int:
        size = NODE_BYTES
        if self.top:
            size += self.top.tokens.nbytes + self.top.logprobs.nbytes
        if self.saved and self.saved.first is self:
            size += len(self.saved.data)
        return size


class PrefixTree:
    def __init__(self, budget: int) -> None:
        self.bytes = 0
        self._budget = budget
        self._roots: dict[Hashable, Node] = {}
        self._tips: dict[Node, None] = {}  # ends of finished prompts, oldest first

    def insert(self, key: Hashable | None, tokens: Iterable[int]) -> list[Node]:
        """The pinned path of a prompt. Prompts share under equal keys; None shares nothing."""
        node = Node() if key is None else self._roots.setdefault(key, Node())
        path = []
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(token, node)
                self.bytes += NODE_BYTES
            path.append(node := child)
        node.pins += 1
        return path

    def release(self, tip: Node, keep: bool) -> None:
        tip.pins -= 1
        if keep:
            self._tips.pop(tip, None)
            self._tips[tip] = None
        else:
            self._prune(tip)

    def record(self, node: Node, answer: Answer) -> None:
        """Replaces all that came from an earlier row, so a score and its top always agree."""
        self.bytes -= node.own_bytes()
        node.top, node.wanted = answer.top, 0
        for token, child in node.children.items():
            child.score = answer.scores[token]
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
        while self.bytes > self._budget and self._tips:
            oldest = next(iter(self._tips))
            del self._tips[oldest]
            self._prune(oldest)
        self._roots = {key: root for key, root in self._roots.items() if root.children}

    def _prune(self, node: Node) -> None:
        while node.depth and not (node.children or node.pins or node in self._tips):
            self.bytes -= node.own_bytes()
            node.saved = None  # it points back at the node, and must not wait for the collector
            del node.parent.children[node.token]
            node = node.parent
