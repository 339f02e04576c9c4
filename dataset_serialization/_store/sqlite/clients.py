"""The table of clients."""

import marshal
from collections.abc import Iterator, Sequence
from typing import Any

from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import Entry
from dataset_serialization._store.core.stored import Facts
from dataset_serialization._store.sqlite import contents
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.contents import FACT_COLUMNS, PAGE_ROWS

_ENTRIES = f"SELECT clients.id, content, {FACT_COLUMNS} FROM clients LEFT JOIN contents ON contents.id = content"


def entry(row: Sequence[Any]) -> Entry:
    """A client whose record is damaged is still listed, with an unknown cardinality. Reading it is the error."""
    key, content, cardinality, reads_outside_files, draws_unseeded = row
    known = cardinality if type(cardinality) is int and cardinality >= -2 else -2
    return Entry(arguments.decode(key), content, Facts(known, bool(reads_outside_files), bool(draws_unseeded)))


def count(connection: Connection) -> int:
    return connection.value("SELECT count(*) FROM clients")


def find(connection: Connection, client_ids: Sequence[str]) -> list[Entry]:
    entries = []
    for start in range(0, len(client_ids), PAGE_ROWS):
        keys = [arguments.encode(client_id) for client_id in client_ids[start : start + PAGE_ROWS]]
        rows = connection.run(f"{_ENTRIES} WHERE clients.id IN ({contents.places(len(keys))})", *keys)
        by_key = {row[0]: row for row in rows}
        entries += [entry(by_key[key]) for key in keys if key in by_key]
    return entries


class Listing:
    """Every client at one moment, in about 30 bytes each beside its id. It holds no lock, so the caller may write."""

    def __init__(self, connection: Connection) -> None:
        self._pages: list[bytes] = []
        query, lowest = f"{_ENTRIES} WHERE clients.id >= ? ORDER BY clients.id LIMIT {PAGE_ROWS}", b""
        while rows := connection.run(query, lowest):
            self._pages.append(marshal.dumps(rows))
            lowest = arguments.encode(arguments.decode(rows[-1][0])) + b"\0"

    def __iter__(self) -> Iterator[Entry]:
        return (entry(row) for page in self._pages for row in marshal.loads(page))


def ids_at(connection: Connection, positions: Sequence[int]) -> list[str]:
    """Makes one pass inside SQLite."""
    query = "SELECT id FROM clients WHERE id >= ? ORDER BY id LIMIT 1 OFFSET ?"
    found: dict[int, bytes] = {}
    key, reached = b"", 0
    for position in sorted(positions):
        key = found[position] = connection.value(query, key, position - reached)
        reached = position
    return [arguments.decode(found[position]) for position in positions]


def point(connection: Connection, client_ids: Sequence[str], new: Sequence[int]) -> None:
    """Gives at most `PAGE_ROWS` distinct clients their new contents."""
    keys = list(map(arguments.encode, client_ids))
    replaced = connection.run(f"SELECT content FROM clients WHERE id IN ({contents.places(len(keys))})", *keys)
    connection.run_for_each("REPLACE INTO clients VALUES (?, ?)", zip(keys, new, strict=True))
    contents.release(connection, (content for (content,) in replaced))


def delete(connection: Connection, client_id: str) -> None:
    key = arguments.encode(client_id)
    content = connection.value("SELECT content FROM clients WHERE id = ?", key)
    if content is None:
        raise KeyError(client_id)
    connection.run("DELETE FROM clients WHERE id = ?", key)
    contents.release(connection, [content])
