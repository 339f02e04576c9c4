"""The blobs of a store: each kept once, for as long as a client or a pinned round uses it."""

import contextlib
import dataclasses
import hashlib
import secrets

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._files import CHUNK_BYTES
from dataset_serialization._store import chunks
from dataset_serialization._store.connection import Connection
from dataset_serialization._writer import Blob


@dataclasses.dataclass(frozen=True)
class Content:
    """A row of `contents`."""

    id: int
    sha256: bytes
    size: int
    cardinality: int
    reads_outside_files: int
    draws_unseeded: int


def add(connection: Connection, blob: Blob) -> int:
    """Returns the id of the content with the blob's bytes."""
    # Random, so that a damaged reference leads nowhere, and not to another client's data.
    new = secrets.randbits(63)
    digest, size = hashlib.sha256(), 0
    with connection.savepoint() as undo:
        for start, chunk in chunks.regroup(blob.chunks):
            connection.run("INSERT INTO chunks VALUES (?, ?, ?)", new, start, chunk)
            digest.update(chunk)
            size += len(chunk)
        twin = connection.value("SELECT id FROM contents WHERE sha256 = ?", digest.digest())
        if twin is not None:
            with contextlib.suppress(CorruptDataError):
                check_digest(connection, get(connection, twin))
                undo()
                return twin
            _replace_damaged(connection, twin, new)
        facts = blob.manifest.cardinality, blob.manifest.reads_outside_files, bool(blob.manifest.unseeded)
        connection.run("INSERT INTO contents VALUES (?, ?, ?, ?, ?, ?)", new, digest.digest(), size, *facts)
    return new


def get(connection: Connection, content: int) -> Content:
    rows = connection.run("SELECT * FROM contents WHERE id = ?", content)
    if not rows or tuple(map(type, rows[0])) != (int, bytes, int, int, int, int):
        raise CorruptDataError("The store is damaged: the record of the data is missing or malformed.")
    return Content(*rows[0])


def open_blob(connection: Connection, content: int) -> bytes | chunks.ChunkFile:
    """Returns what the reader takes."""
    size = get(connection, content).size
    if size <= CHUNK_BYTES:
        _, data = chunks.read(connection, content, 0)
        if len(data) == size:
            return data
    return chunks.ChunkFile(connection, content, size)


def check_digest(connection: Connection, content: Content) -> None:
    digest, position = hashlib.sha256(), 0
    while position < content.size:
        start, data = chunks.read(connection, content.id, position)
        digest.update(data)
        position = start + len(data)
    if (digest.digest(), position) != (content.sha256, content.size):
        raise CorruptDataError("The data is damaged: it does not match its SHA-256.")


def release(connection: Connection, content: int) -> None:
    """Deletes the content if nothing uses it any more."""
    users = "SELECT 1 FROM clients WHERE content = ? UNION ALL SELECT 1 FROM pins WHERE content = ? LIMIT 1"
    if not connection.value(users, content, content):
        connection.run("DELETE FROM chunks WHERE content = ?", content)
        connection.run("DELETE FROM contents WHERE id = ?", content)


def _replace_damaged(connection: Connection, damaged: int, whole: int) -> None:
    for table in ("clients", "pins"):
        connection.run(f"UPDATE {table} SET content = ? WHERE content = ?", whole, damaged)
    release(connection, damaged)
