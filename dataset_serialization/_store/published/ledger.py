"""The clients that a writer has so far. They wait in a temporary database, so that memory does not grow with them."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

from dataset_serialization._store.published import records

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -2000;
    CREATE TABLE clients (id BLOB PRIMARY KEY, record BLOB, graph BLOB) WITHOUT ROWID;
    CREATE TABLE graphs (digest BLOB PRIMARY KEY, place BLOB) WITHOUT ROWID;
"""
_ADD_CLIENT = """INSERT INTO clients VALUES (?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET record = excluded.record, graph = excluded.graph WHERE record IS NULL"""
# The least, so that the index does not depend on the order in which the shards came.
_ADD_GRAPH = "INSERT INTO graphs VALUES (?, ?) ON CONFLICT (digest) DO UPDATE SET place = min(place, excluded.place)"
_CLIENTS = "SELECT id, record, place FROM clients LEFT JOIN graphs ON digest = graph"


@contextlib.contextmanager
def _on_the_temporary_disk() -> Iterator[None]:
    """Reports SQLite's errors as the disk's, since nothing else can go wrong in a private database."""
    try:
        yield
    except sqlite3.Error as error:
        number = errno.ENOSPC if "full" in str(error) else errno.EIO
        problem = f"The temporary disk is full or failing ({error}). Free some space, or set TMPDIR to another disk."
        raise OSError(number, problem) from error


class Ledger:
    """Ids are encoded. All clients with one graph point to one copy of it, so that a reader fetches it once."""

    @_on_the_temporary_disk()
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # A file that has no name, and goes when the process does.
        self._database.executescript(_TABLES)

    @_on_the_temporary_disk()
    def reserve(self, client_id: bytes) -> bool:
        """Notes that the client is being built. Returns False if it was added or reserved before."""
        return bool(self._database.execute("INSERT OR IGNORE INTO clients (id) VALUES (?)", [client_id]).rowcount)

    @_on_the_temporary_disk()
    def add(self, clients: Iterable[tuple[bytes, bytes]], graphs: Mapping[bytes, bytes]) -> None:
        """Takes what a receipt holds. A client that was added before stays as it was."""
        rows = ((client_id, record, graphs.get(records.graph_place(record))) for client_id, record in clients)
        self._database.executemany(_ADD_CLIENT, rows)
        self._database.executemany(_ADD_GRAPH, ((digest, place) for place, digest in graphs.items()))

    @_on_the_temporary_disk()
    def record_of(self, client_id: bytes) -> bytes:
        return _client(*self._database.execute(f"{_CLIENTS} WHERE id = ?", [client_id]).fetchone())[1]

    def in_order(self) -> Iterator[tuple[bytes, bytes]]:
        with _on_the_temporary_disk():
            for row in self._database.execute(f"{_CLIENTS} ORDER BY id"):
                yield _client(*row)

    def close(self) -> None:
        self._database.close()


def _client(client_id: bytes, record: bytes | None, graph_place: bytes | None) -> tuple[bytes, bytes]:
    if record is None:
        raise RuntimeError(f"The task that was to build the client {client_id!r} ended without it.")
    return client_id, record if graph_place is None else records.with_graph_at(record, graph_place)
