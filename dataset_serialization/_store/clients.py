"""The table of clients, and the element spec that they share."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader, _writer
from dataset_serialization._errors import parsing
from dataset_serialization._options import WriterOptions
from dataset_serialization._store import arguments, contents
from dataset_serialization._store.connection import Connection
from dataset_serialization._store.database import Database
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import coerce_dataset_elements
from dataset_serialization._tensorflow import datasets

_PAGE_ROWS = 500  # Also the number of parameters in one statement, which older SQLite limits to 999.


def spec_document(connection: Connection) -> Any:
    """Returns the JSON of the shared spec. A store that holds no data has none."""
    if not connection.value("SELECT 1 FROM contents LIMIT 1"):
        return None
    text = connection.value("SELECT value FROM properties WHERE name = 'element_spec'")
    with parsing("the store's element spec"):
        return json.loads(text)


def put(
    connection: Connection, client_id: str, dataset: tf.data.Dataset, options: WriterOptions, first_spec: Any = None
) -> None:
    """Stores the dataset with the shared spec, which for the first client is `first_spec` or else its own."""
    key = arguments.encode(client_id)
    shared = spec_document(connection)
    with arguments.naming(client_id):
        datasets.check_is_dataset(dataset)
        if shared is None:
            dataset = dataset if first_spec is None else coerce_dataset_elements(dataset, first_spec)
        else:
            encoder = codec.Encoder()
            if encoder.encode(dataset.element_spec) != shared:
                dataset = coerce_dataset_elements(dataset, codec.decode(shared, known=encoder.classes))
        _put_blob(connection, key, _writer.write_blob(dataset, options), is_first=shared is None)


def put_serialized(connection: Connection, client_id: str, serialized: bytes, options: WriterOptions) -> None:
    """Stores what this user's own worker wrote."""
    manifest = _reader.read_manifest(serialized)
    shared = spec_document(connection)
    if shared is None or shared == manifest.element_spec:
        blob = _writer.Blob(manifest, iter([serialized]))
        _put_blob(connection, arguments.encode(client_id), blob, is_first=shared is None)
    else:
        with arguments.naming(client_id):
            dataset = _reader.read_dataset(serialized, allow=None)
        put(connection, client_id, dataset, options)


def _put_blob(connection: Connection, key: bytes, blob: _writer.Blob, *, is_first: bool) -> None:
    if is_first:
        connection.run("REPLACE INTO properties VALUES ('element_spec', ?)", json.dumps(blob.manifest.element_spec))
    content = contents.add(connection, blob)
    replaced = find(connection, key)
    connection.run("REPLACE INTO clients VALUES (?, ?)", key, content)
    if replaced is not None:
        contents.release(connection, replaced)


def find(connection: Connection, key: bytes) -> int | None:
    return connection.value("SELECT content FROM clients WHERE id = ?", key)


def content_of(connection: Connection, key: bytes) -> int:
    content = find(connection, key)
    if content is None:
        raise KeyError(arguments.decode(key))
    return content


def check_present(connection: Connection, keys: Sequence[bytes]) -> None:
    """Raises `KeyError` for the first of the distinct keys that is not a client's."""
    for start in range(0, len(keys), _PAGE_ROWS):
        page = keys[start : start + _PAGE_ROWS]
        query = f"SELECT count(*) FROM clients WHERE id IN ({', '.join('?' * len(page))})"
        if connection.value(query, *page) != len(page):
            for key in page:
                content_of(connection, key)


def delete(connection: Connection, key: bytes) -> None:
    content = content_of(connection, key)
    connection.run("DELETE FROM clients WHERE id = ?", key)
    contents.release(connection, content)


def count(connection: Connection) -> int:
    return connection.value("SELECT count(*) FROM clients")


def count_by_cardinality(connection: Connection) -> dict[int, int]:
    query = "SELECT cardinality, count(*) FROM clients JOIN contents ON contents.id = content GROUP BY 1"
    with parsing("the clients' cardinalities"):
        return {int(cardinality): clients for cardinality, clients in connection.run(query)}


def scan(database: Database) -> Iterator[tuple[str, int]]:
    """Yields each id, in order, with its content. It holds no lock in between, so the caller may write."""
    query = "SELECT id, content FROM clients WHERE id >= ? ORDER BY id LIMIT ?"
    lowest = b""
    while True:
        with database.reading() as connection:
            rows = connection.run(query, lowest, _PAGE_ROWS)
        for key, content in rows:
            yield arguments.decode(key), content
        if len(rows) < _PAGE_ROWS:
            return
        lowest = rows[-1][0] + b"\0"


def keys_at(connection: Connection, positions: Sequence[int]) -> list[bytes]:
    """Returns the keys at those positions of the sorted ids, in one pass inside SQLite."""
    query = "SELECT id FROM clients WHERE id >= ? ORDER BY id LIMIT 1 OFFSET ?"
    found: dict[int, bytes] = {}
    key, reached = b"", 0
    for position in sorted(positions):
        key = found[position] = connection.value(query, key, position - reached)
        reached = position
    return [found[position] for position in positions]
