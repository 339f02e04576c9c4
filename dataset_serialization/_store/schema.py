"""The store's tables, which docs/store.md describes."""

from dataset_serialization._errors import CorruptDataError, SerializationError
from dataset_serialization._store.connection import Connection

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"TFCS", "big")
PAGE_BYTES = 8192  # Larger pages speed up large clients a little, and slow down small ones a lot.

_TABLES = {
    "properties": "(name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    "contents": """(
        id INTEGER PRIMARY KEY,
        sha256 BLOB NOT NULL UNIQUE,
        size INTEGER NOT NULL,
        cardinality INTEGER NOT NULL,
        reads_outside_files INTEGER NOT NULL,
        draws_unseeded INTEGER NOT NULL
    )""",
    "chunks": "(content INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (content, start))",
    "clients": "(id BLOB PRIMARY KEY, content INTEGER NOT NULL) WITHOUT ROWID",
    "rounds": "(run BLOB, number INTEGER, size INTEGER NOT NULL, PRIMARY KEY (run, number)) WITHOUT ROWID",
    "pins": """(
        run BLOB,
        number INTEGER,
        position INTEGER,
        client BLOB NOT NULL,
        content INTEGER NOT NULL,
        PRIMARY KEY (run, number, position)
    ) WITHOUT ROWID""",
}


def create(connection: Connection) -> None:
    connection.run(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.run(f"PRAGMA user_version = {FORMAT_VERSION}")
    for table, columns in _TABLES.items():
        connection.run(f"CREATE TABLE {table} {columns}")
    for table in ("clients", "pins"):
        connection.run(f"CREATE INDEX {table}_by_content ON {table} (content)")


def erase(connection: Connection) -> None:
    for table in _TABLES:
        connection.run(f"DELETE FROM {table}")


def check(connection: Connection) -> None:
    """Raises unless the file is a store that this release reads."""
    if connection.value("PRAGMA application_id") != APPLICATION_ID:
        kind = "an SQLite file of another program" if connection.value("PRAGMA page_count") else "empty"
        raise CorruptDataError(f"{connection.name!r} is not a client store: it is {kind}.")
    version = connection.value("PRAGMA user_version")
    if version > FORMAT_VERSION:
        raise SerializationError(
            f"The store {connection.name!r} has format version {version}, which is newer than version "
            f"{FORMAT_VERSION}, the newest that this release reads. Upgrade dataset_serialization."
        )
    # A view or a trigger would run the file's own SQL in place of ours.
    found = set(connection.run("SELECT type, name FROM sqlite_master WHERE type != 'index'"))
    if version < 1 or not found >= {("table", table) for table in _TABLES} or {kind for kind, _ in found} != {"table"}:
        raise CorruptDataError(f"The store {connection.name!r} is damaged: its tables are not those of a store.")
