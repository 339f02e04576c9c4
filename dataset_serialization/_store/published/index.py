"""Writes and searches the index: a tree of pages, each of which holds sorted ids with values of a fixed size.

All the ids of one search go down a level together, so each level takes one round of requests.
"""

import array
import bisect
import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from dataset_serialization._errors import SizeLimitError, parsing
from dataset_serialization._store.published import records
from dataset_serialization._store.published.records import Extent, Root

_CACHE_BYTES = 128 * 2**20  # All of the index of a million clients.
_SCANNED_AT_ONCE = 16
_FOUND_AT_ONCE = 256  # Bounds the pages that one call holds.
_MAX_HEIGHT = 64


CHILD = struct.Struct(f"<{records.EXTENT.size}sQ")  # A value above the leaves: a page, and the clients below it.
MAX_ID_BYTES = 2**20
_MOST_IDS, _MOST_ID_BYTES = 1024, 2**15
_MAX_PAGE_BYTES = 4 * MAX_ID_BYTES


def check_id(client_id: bytes) -> bytes:
    """Returns an encoded id, or raises `SizeLimitError` if it is too long for a page."""
    if len(client_id) > MAX_ID_BYTES:
        raise SizeLimitError(
            f"An id in a published store has at most {MAX_ID_BYTES:,} bytes, and {client_id[:40]!r}... has more."
        )
    return client_id


def _encode_page(ids: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """Returns the bytes of a page."""
    ends = struct.pack(f"<{len(ids) + 1}L", len(ids), *itertools.accumulate(map(len, ids)))
    return zlib_ng.compress(b"".join([ends, *values, *ids]))


class Page:
    """A checked page. It keeps its bytes as they are, since objects for each id would take several times the memory.

    Attributes:
        clients: how many lie in it or below it.
        before: for a page above the leaves, how many lie before each child.
    """

    __slots__ = ("_data", "_offsets", "_value_bytes", "_values", "before", "clients")

    def __init__(self, packed: bytes, is_leaf: bool) -> None:
        self._value_bytes = records.RECORD_BYTES if is_leaf else CHILD.size
        with parsing("the published store's index"):
            data = self._data = records.inflate(packed, _MAX_PAGE_BYTES)
            [count] = struct.unpack_from("<L", data)
            self._values = 4 + 4 * count
            first = self._values + count * self._value_bytes
            offsets = [first, *(first + end for end in struct.unpack_from(f"<{count}L", data, 4))]
            ids = [data[start:stop] for start, stop in itertools.pairwise(offsets)]
            if offsets[-1] != len(data) or sorted(offsets) != offsets or not all(map(operator.lt, ids, ids[1:])):
                raise ValueError("a page's ids are out of order")
            self._offsets = array.array("I", offsets)
            sizes = [] if is_leaf else [size for _, size in CHILD.iter_unpack(data[self._values : first])]
            if not is_leaf and not min(sizes):
                raise ValueError("a page is empty")
            self.before = list(itertools.accumulate(sizes, initial=0))
            self.clients = count if is_leaf else self.before[-1]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def memory(self) -> int:
        """Returns about how many bytes the page takes."""
        return len(self._data) + 4 * len(self._offsets) + 40 * len(self.before)

    def id_at(self, slot: int) -> bytes:
        return self._data[self._offsets[slot] : self._offsets[slot + 1]]

    def value_at(self, slot: int) -> bytes:
        start = self._values + slot * self._value_bytes
        return self._data[start : start + self._value_bytes]

    def slot_of(self, client_id: bytes) -> int:
        """Returns the slot of the last id that is not after `client_id`, or -1."""
        return bisect.bisect_right(range(len(self)), client_id, key=self.id_at) - 1


class TreeWriter:
    """Writes the tree from clients that come in the order of their ids. It holds one page for each level."""

    def __init__(self, append: Callable[[bytes], Extent]) -> None:
        self._append = append
        self._ids: list[bytes] = []
        self._values: list[bytes] = []
        self._clients = self._id_bytes = 0
        self._parent: TreeWriter | None = None

    def add(self, client_id: bytes, value: bytes, clients: int = 1) -> None:
        """Adds a client's record or, above the leaves, a page that holds that many clients."""
        if len(self._ids) == _MOST_IDS or (self._id_bytes >= _MOST_ID_BYTES and len(self._ids) > 1):
            self._hand_up()
        self._ids.append(client_id)
        self._values.append(value)
        self._clients += clients
        self._id_bytes += len(client_id)

    def _hand_up(self) -> "TreeWriter":
        """Writes the unfinished page, adds it to the level above, and returns that level."""
        self._parent = self._parent or TreeWriter(self._append)
        extent = self._append(_encode_page(self._ids, self._values))
        self._parent.add(self._ids[0], CHILD.pack(extent.packed(), self._clients), self._clients)
        self._ids, self._values, self._clients, self._id_bytes = [], [], 0, 0
        return self._parent

    def finish(self) -> tuple[int, int, Extent]:
        """Writes the last pages. Returns the number of clients, the levels below the top page, and that page."""
        if self._parent is None:
            return self._clients, 0, self._append(_encode_page(self._ids, self._values))
        clients, height, top = self._hand_up().finish()
        return clients, height + 1, top


class Cache(dict[Any, Any]):
    """A dict of a bounded size. It is emptied when it is full, which needs no lock between threads."""

    _held = 0

    def keep(self, key: Any, value: Any, size: int) -> None:
        if self._held + size > _CACHE_BYTES:
            self.clear()
            self._held = 0
        self[key] = value
        self._held += size


class _Node(NamedTuple):
    """What its parent says of a page.

    Attributes:
        first: its first id, or None for the top page.
        limit: the id that all of its ids come before, or None.
    """

    extent: bytes
    clients: int
    height: int
    first: bytes | None
    limit: bytes | None

    def child(self, page: Page, slot: int) -> "_Node":
        limit = page.id_at(slot + 1) if slot + 1 < len(page) else self.limit
        extent, clients = CHILD.unpack(page.value_at(slot))
        return _Node(extent, clients, self.height - 1, page.id_at(slot), limit)

    def describes(self, page: Page) -> bool:
        """Returns whether the page is what its parent says."""
        if page.clients != self.clients or (self.first is not None and page.id_at(0) != self.first):
            return False
        return self.limit is None or page.id_at(len(page) - 1) < self.limit


class Index:
    """Finds clients' records by their encoded ids. `read` returns checked extents of the index file."""

    def __init__(self, root: Root, read: Callable[[list[Extent]], list[bytes]]) -> None:
        if root.height > _MAX_HEIGHT:
            raise records.damaged("its index has too many levels")
        self._top, self._read = _Node(root.top.packed(), root.clients, root.height, None, None), read
        self._cache = Cache()

    def find(self, client_ids: Sequence[bytes]) -> dict[bytes, bytes]:
        """Returns the records of those of the clients that exist."""
        found = {}
        for client_id, page in self._leaves(client_ids, lambda page, name: (max(0, page.slot_of(name)), name)):
            if (slot := page.slot_of(client_id)) >= 0 and page.id_at(slot) == client_id:
                found[client_id] = page.value_at(slot)
        return found

    def ids_at(self, positions: Sequence[int]) -> list[bytes]:
        """Returns the ids at those positions of the sorted ids."""

        def choose(page: Page, position: int) -> tuple[int, int]:
            slot = bisect.bisect_right(page.before, position) - 1
            return slot, position - page.before[slot]

        in_order = sorted(positions)
        ids = {at: page.id_at(slot) for at, (slot, page) in zip(in_order, self._leaves(in_order, choose), strict=True)}
        return [ids[position] for position in positions]

    def scan(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields every id with its record, in order."""
        return self._scan([self._top])

    def _scan(self, nodes: list[_Node]) -> Iterator[tuple[bytes, bytes]]:
        for start in range(0, len(nodes), _SCANNED_AT_ONCE):
            for node, page in self._pages(nodes[start : start + _SCANNED_AT_ONCE]).items():
                slots = range(len(page))
                if node.height:
                    yield from self._scan([node.child(page, slot) for slot in slots])
                else:
                    yield from zip(map(page.id_at, slots), map(page.value_at, slots), strict=True)

    def _leaves(
        self, keys: Sequence[Any], choose: Callable[[Page, Any], tuple[int, Any]]
    ) -> Iterator[tuple[Any, Page]]:
        """Yields each key's leaf, in the keys' sorted order. `choose` gives a child's slot, and the key within it."""
        in_order = sorted(keys)
        for start in range(0, len(in_order), _FOUND_AT_ONCE):
            paths = [(self._top, key) for key in in_order[start : start + _FOUND_AT_ONCE]]
            pages = self._pages([self._top])
            for _ in range(self._top.height):
                chosen = ((node, choose(pages[node], key)) for node, key in paths)
                paths = [(node.child(pages[node], slot), key) for node, (slot, key) in chosen]
                pages = self._pages(node for node, _ in paths)
            yield from ((key, pages[node]) for node, key in paths)

    def _pages(self, nodes: Iterable[_Node]) -> dict[_Node, Page]:
        """Returns the nodes' pages, from the cache or else in one round of requests."""
        pages: dict[_Node, Any] = {node: self._cache.get(node) for node in nodes}
        if missing := [node for node, page in pages.items() if page is None]:
            for node, data in zip(missing, self._read([Extent.unpack(node.extent) for node in missing]), strict=True):
                page = pages[node] = Page(data, is_leaf=not node.height)
                if not node.describes(page):
                    raise records.damaged("the pages of its index do not agree")
                self._cache.keep(node, page, page.memory())
        return pages
