"""Stores the bytes of clients and steps. Equal bytes are kept once, for as long as something uses them.

A *content* is the data of one stored form, and points to its graph. Its bytes lie in *chunks* of a bounded size, since
SQLite limits one value to a gigabyte.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import mmap
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._io.file_io import CHUNK_BYTES, Buffer
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.sqlite import schema
from dataset_serialization._store.sqlite.connection import Connection

FACT_COLUMNS = "cardinality, reads_outside_files, draws_unseeded"
PAGE_ROWS = 500  # Also the number of parameters in one statement, which older SQLite limits to 999.
_ADD_CHUNK = "INSERT INTO chunks VALUES (?, ?, ?)"
_ADD_CONTENT = "INSERT INTO contents VALUES (?, ?, ?, ?, ?, ?)"

Graphs = dict[int | None, bytes]  # The graphs that were read before, by id.
_GRAPHS_KEPT = 16


_LARGEST_BLOB_IN_MEMORY = 2**28


def places(count: int) -> str:
    """Returns the placeholders for `count` parameters of a statement."""
    return ", ".join("?" * count)


def _id_of(digest: Any) -> int:
    """Returns the id for a digest. So equal bytes get one id, and a damaged reference leads to nothing."""
    return int.from_bytes(digest.digest()[:8], "big", signed=True)


@functools.lru_cache(maxsize=4)
def _digest_of(graph: bytes) -> Any:
    return hashlib.sha256(graph)


def add(connection: Connection, stored: Stored) -> int:
    """Stores the bytes unless they are there already, and returns the id of their content."""
    digest, size = _digest_of(stored.graph).copy(), 0
    is_one_chunk = isinstance(stored.data, bytes) and len(stored.data) <= CHUNK_BYTES
    pieces = iter([(0, stored.data)]) if is_one_chunk else into_chunks(stored.buffers())
    first, second = next(pieces), next(pieces, None)
    if second is None:
        digest.update(first[1])
        if not _exists(connection, new := _id_of(digest)):
            connection.run("REPLACE INTO chunks VALUES (?, ?, ?)", new, *first)
            return _describe(connection, new, len(first[1]), stored)
        digest = _digest_of(stored.graph).copy()
    # The digest is known only at the end, so the chunks start under another id.
    new = secrets.randbits(63)
    connection.run("SAVEPOINT content")
    for start, chunk in itertools.chain(filter(None, (first, second)), pieces):
        connection.run(_ADD_CHUNK, new, start, chunk)
        digest.update(chunk)
        size += len(chunk)
    own = _id_of(digest)
    found = _full_digest(connection, own)
    if found and found.digest() == digest.digest():
        connection.run("ROLLBACK TO content")  # Deleting the chunks would leave the file larger.
    elif found and _id_of(found) == own:  # Other bytes, whose digest starts alike.
        own = _describe(connection, new, size, stored)
    else:
        _delete(connection, own)  # If it is there, it is damaged, and all who use it get the new bytes.
        connection.run("UPDATE chunks SET content = ? WHERE content = ?", own, new)
        _describe(connection, own, size, stored)
    connection.run("RELEASE content")
    return own


def add_many(connection: Connection, batch: Sequence[Stored]) -> list[int]:
    """Does what `add` does for up to `PAGE_ROWS` forms whose data is `bytes`, in a few statements."""
    ids = []
    for stored in batch:
        digest = _digest_of(stored.graph).copy()
        digest.update(stored.data)
        ids.append(_id_of(digest))
    taken = {row[0] for row in connection.run(f"SELECT id FROM contents WHERE id IN ({places(len(ids))})", *ids)}
    fresh, others = [], []
    for position, (new, stored) in enumerate(zip(ids, batch, strict=True)):
        if new in taken or len(stored.data) > CHUNK_BYTES:
            others.append(position)
        else:
            taken.add(new)
            fresh.append((new, stored))
    users = collections.Counter(stored.graph for _, stored in fresh)
    graph_ids = {graph: _use_graph(connection, graph, count) for graph, count in users.items()}
    connection.run_for_each("REPLACE INTO chunks VALUES (?, 0, ?)", [(new, stored.data) for new, stored in fresh])
    connection.run_for_each(
        _ADD_CONTENT, [(new, len(stored.data), *stored.facts, graph_ids[stored.graph]) for new, stored in fresh]
    )
    for position in others:
        ids[position] = add(connection, batch[position])
    return ids


def _exists(connection: Connection, content: int) -> bool:
    return bool(connection.value("SELECT 1 FROM contents WHERE id = ?", content))


def _describe(connection: Connection, content: int, size: int, stored: Stored) -> int:
    """Inserts the row that describes a content whose chunks are written, and returns its id."""
    connection.run(_ADD_CONTENT, content, size, *stored.facts, _use_graph(connection, stored.graph, 1))
    return content


def _use_graph(connection: Connection, graph: bytes, users: int) -> int | None:
    """Stores the graph if it is new, counts its new users, and returns its id. A blob has no graph."""
    if not graph:
        return None
    graph_id = _id_of(_digest_of(graph))
    held = connection.value("SELECT data FROM graphs WHERE id = ?", graph_id)
    if held is None:
        connection.run("INSERT INTO graphs VALUES (?, ?, ?)", graph_id, users, graph)
    elif held == graph:
        connection.run("UPDATE graphs SET users = users + ? WHERE id = ?", users, graph_id)
    else:  # It is damaged.
        connection.run("UPDATE graphs SET users = users + ?, data = ? WHERE id = ?", users, graph, graph_id)
    return graph_id


def _full_digest(connection: Connection, content: int) -> Any:
    """Returns the SHA-256 of a stored content with its graph, or None if it is missing or not whole."""
    with contextlib.suppress(CorruptDataError):
        size, graph_id, _ = _row(connection, content)
        digest = hashlib.sha256(graph(connection, graph_id, {}))
        for data in _each_chunk(connection, content, size):
            digest.update(data)
        return digest


def facts(values: Sequence[Any]) -> Facts:
    """Returns the values of `FACT_COLUMNS` as facts, or raises `CorruptDataError`."""
    cardinality, reads_outside_files, draws_unseeded = values
    if type(cardinality) is not int or cardinality < -2:
        raise _malformed()
    return Facts(cardinality, bool(reads_outside_files), bool(draws_unseeded))


def _malformed() -> CorruptDataError:
    return CorruptDataError("The store is damaged: the record of the data is missing or malformed.")


def _row(connection: Connection, content: int) -> tuple[int, int | None, Facts]:
    """Returns a content's size, the id of its graph, and its facts."""
    query = f"SELECT size, graph, {FACT_COLUMNS} FROM {schema.table(connection, 'contents')} WHERE id = ?"
    for size, graph_id, *values in connection.run(query, content):
        if type(size) is int and size > 0:
            return size, graph_id, facts(values)
    raise _malformed()


def graph(connection: Connection, graph_id: int | None, known: Graphs) -> bytes:
    """Returns a graph's bytes, from `known` or else checked against their digest."""
    if graph_id is None:
        return b""
    data = known.get(graph_id)
    if data is None:
        data = connection.value("SELECT data FROM graphs WHERE id = ?", graph_id)
        if not isinstance(data, bytes) or _id_of(hashlib.sha256(data)) != graph_id:
            raise CorruptDataError("The store is damaged: the graph is missing, or does not match its SHA-256.")
        if len(known) >= _GRAPHS_KEPT:
            known.clear()
        known[graph_id] = data
    return data


def get(connection: Connection, content: int, known: Graphs) -> Stored:
    """Returns a content with its graph."""
    size, graph_id, found = _row(connection, content)
    return Stored(graph(connection, graph_id, known), _read_chunks(connection, content, size, graph_id is None), found)


def is_used(connection: Connection, content: int) -> bool:
    """Returns whether a client or a round points to the content."""
    tables = schema.USERS_OF_CONTENTS if connection.version > 1 else ("clients", "pins")
    query = " UNION ALL ".join(f"SELECT 1 FROM {table} WHERE content = ?" for table in tables)
    return bool(connection.value(f"{query} LIMIT 1", *[content] * len(tables)))


def release(connection: Connection, released: Iterable[int]) -> None:
    """Deletes each content that nothing uses any more."""
    for content in set(released):
        if not is_used(connection, content):
            _delete(connection, content)


def _delete(connection: Connection, content: int) -> None:
    graph_id = connection.value("SELECT graph FROM contents WHERE id = ?", content)
    connection.run("DELETE FROM chunks WHERE content = ?", content)
    connection.run("DELETE FROM contents WHERE id = ?", content)
    if graph_id is not None:
        connection.run("UPDATE graphs SET users = users - 1 WHERE id = ?", graph_id)
        connection.run("DELETE FROM graphs WHERE id = ? AND users = 0", graph_id)


def check_graph_users(connection: Connection) -> None:
    """Raises `CorruptDataError` if a graph's count of its users is wrong."""
    counted = connection.run("SELECT graph, count(*) FROM contents WHERE graph NOT NULL GROUP BY 1 ORDER BY 1")
    if counted != connection.run("SELECT id, users FROM graphs ORDER BY 1"):
        raise CorruptDataError("The store is damaged: it miscounts the users of a graph. Copy it with `convert`.")


def into_chunks(buffers: Iterable[Buffer]) -> Iterator[tuple[int, bytearray]]:
    """Yields the same bytes in chunks of at most `CHUNK_BYTES`, each with the position of its start."""
    start, chunk = 0, bytearray()
    for buffer in buffers:
        view = memoryview(buffer)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        while rest:
            room = CHUNK_BYTES - len(chunk)
            chunk += rest[:room]
            rest = rest[room:]
            if len(chunk) == CHUNK_BYTES:
                yield start, chunk
                start, chunk = start + CHUNK_BYTES, bytearray()
    if chunk:
        yield start, chunk


def _each_chunk(connection: Connection, content: int, size: int) -> Iterator[bytes]:
    """Yields a content's chunks in order, or raises `CorruptDataError` at a gap."""
    position = 0
    while position < size:
        data = connection.value("SELECT data FROM chunks WHERE content = ? AND start = ?", content, position)
        if not isinstance(data, bytes) or not 0 < len(data) <= size - position:
            raise CorruptDataError(f"The store is damaged: byte {position:,} of the data is missing.")
        yield data
        position += len(data)


def _read_chunks(connection: Connection, content: int, size: int, is_blob: bool) -> Buffer:
    """Returns all the bytes. Those of several chunks lie at the start of a page, so TensorFlow can use them there."""
    if size <= CHUNK_BYTES:
        return b"".join(_each_chunk(connection, content, size))
    if connection.value("SELECT max(start) + length(data) FROM chunks WHERE content = ?", content) != size:
        raise CorruptDataError("The store is damaged: the end of the data is missing.")
    if is_blob and size > _LARGEST_BLOB_IN_MEMORY:  # The reader copies what it needs out of a blob.
        with tempfile.TemporaryFile() as file:
            file.writelines(_each_chunk(connection, content, size))
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    for data in _each_chunk(connection, content, size):
        memory.write(data)
    return memoryview(memory)
