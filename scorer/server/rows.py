"""Remembers the rows that llama-server has given, so that no prefix is scored twice."""

import asyncio
import hashlib
from collections import OrderedDict
from weakref import WeakValueDictionary

from scorer.scores import Ids
from scorer.server.check import TOP
from scorer.server.forcing import KnownRow

_BYTES_PER_SCORE = 100  # in a dictionary, with its id
_MOST_ROWS = 200_000  # more would give the garbage collector pauses that clients notice


class RowCache:
    """The least recently used rows are dropped first."""

    def __init__(self, size: int) -> None:
        self._rows: OrderedDict[object, KnownRow] = OrderedDict()
        self.added_positions: dict[str, int] = {}  # for `ImagePrompts`
        self._size = size
        self._row_bytes = _BYTES_PER_SCORE * (TOP + 4)
        self._locks: WeakValueDictionary[tuple[int, int], asyncio.Lock] = WeakValueDictionary()

    @property
    def bytes(self) -> int:
        """An estimate, as if every row were as wide as the widest."""
        return len(self._rows) * self._row_bytes

    def rows(self, key: object, tokens: Ids, start: int, stop: int, top: int) -> list[KnownRow]:
        """The rows that predict these positions. A new one is empty.

        `key` names whatever else they depend on: the adapters and the images.
        """
        prefix = hashlib.blake2b(ascii(key).encode(), digest_size=16)
        prefix.update(tokens[:start].tobytes())
        found = []
        for position in range(start, stop):
            digest = prefix.digest()
            self._rows[digest] = row = self._rows.pop(digest, None) or KnownRow()
            found.append(row)
            prefix.update(tokens[position : position + 1].tobytes())
        self._row_bytes = max(self._row_bytes, _BYTES_PER_SCORE * (top + 4))
        while len(self._rows) > min(self._size // self._row_bytes, _MOST_ROWS):
            self._rows.popitem(last=False)
        return found

    def lock(self, row: KnownRow, token: int) -> asyncio.Lock:
        """Requests that need the same score at the same time ask llama-server for it once."""
        return self._locks.setdefault((id(row), token), asyncio.Lock())
