"""Creates and checks the store's tables, and migrates those of earlier versions."""

from dataset_serialization._errors import CorruptDataError, SerializationError
from dataset_serialization._store.sqlite.connection import Connection

FORMAT_VERSION = 3
APPLICATION_ID = int.from_bytes(b"TFCS", "big")
PAGE_BYTES = 8192  # Larger pages speed up large clients a little, and slow down small ones a lot.

_TABLES = {  # `properties` is created first, so that it starts on page 2, where the check of the log reads it.
    "properties": "(name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    "graphs": "(id INTEGER PRIMARY KEY, users INTEGER NOT NULL, data BLOB NOT NULL)",
    "contents": """(
        id INTEGER PRIMARY KEY,
        size INTEGER NOT NULL,
        cardinality INTEGER NOT NULL,
        reads_outside_files INTEGER NOT NULL,
        draws_unseeded INTEGER NOT NULL,
        graph INTEGER
    )""",
    "chunks": "(content INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (content, start))",
    "clients": "(id BLOB PRIMARY KEY, content INTEGER NOT NULL) WITHOUT ROWID",
    "rounds": """(
        run BLOB,
        number INTEGER,
        size INTEGER NOT NULL,
        steps INTEGER NOT NULL,
        seed TEXT,
        PRIMARY KEY (run, number)
    ) WITHOUT ROWID""",
    "pins": """(
        run BLOB,
        number INTEGER,
        position INTEGER,
        client BLOB NOT NULL,
        content INTEGER NOT NULL,
        PRIMARY KEY (run, number, position)
    ) WITHOUT ROWID""",
    "steps": """(
        run BLOB,
        number INTEGER,
        position INTEGER,
        content INTEGER NOT NULL,
        PRIMARY KEY (run, number, position)
    ) WITHOUT ROWID""",
}
USERS_OF_CONTENTS = ("clients", "pins", "steps")
_ADDED_IN_2 = ("graphs", "steps")
# The tables that version 2 changed, each as a query of version 1's.
_FROM_VERSION_1 = {
    "contents": "SELECT id, size, cardinality, reads_outside_files, draws_unseeded, NULL AS graph FROM {}",
    "rounds": "SELECT run, number, size, 0 AS steps, NULL AS seed FROM {}",
}


def create(connection: Connection) -> None:
    """Makes an empty database a store of today's version."""
    connection.run(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.run(f"PRAGMA user_version = {FORMAT_VERSION}")
    for name in _TABLES:
        _create_table(connection, name)


def _create_table(connection: Connection, name: str) -> None:
    connection.run(f"CREATE TABLE {name} {_TABLES[name]}")
    if name in USERS_OF_CONTENTS:
        connection.run(f"CREATE INDEX {name}_by_content ON {name} (content)")


def table(connection: Connection, name: str) -> str:
    """Returns the SQL that reads `contents` or `rounds` with today's columns."""
    return name if connection.version > 1 else f"({_FROM_VERSION_1[name].format(name)}) AS {name}"


def migrate(connection: Connection) -> None:
    """Brings the tables to today's version, inside the caller's transaction. No client's data is copied."""
    if connection.version == FORMAT_VERSION:
        return
    if connection.version == 1:
        _migrate_from_version_1(connection)
    # Version 3 has the tables of version 2. Its number keeps release 2 from reading a round without its conditions.
    connection.run(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.version = FORMAT_VERSION


def _migrate_from_version_1(connection: Connection) -> None:
    for name, query in _FROM_VERSION_1.items():
        connection.run(f"ALTER TABLE {name} RENAME TO earlier")
        _create_table(connection, name)
        connection.run(f"INSERT INTO {name} {query.format('earlier')}")
        connection.run("DROP TABLE earlier")
    for name in _ADDED_IN_2:
        _create_table(connection, name)


def erase(connection: Connection) -> None:
    """Deletes the rows of every table."""
    for name in _TABLES:
        connection.run(f"DELETE FROM {name}")


def note_version(connection: Connection) -> None:
    """Reads the store's version into `connection.version`, and refuses one that is too new."""
    # Every transaction does this, since another process may have migrated the store.
    connection.version = connection.value("PRAGMA user_version")
    if connection.version > FORMAT_VERSION:
        check(connection)


def check(connection: Connection) -> None:
    """Raises unless the file is a store that this release reads."""
    if connection.value("PRAGMA application_id") != APPLICATION_ID:
        kind = "an SQLite file of another program" if connection.value("PRAGMA page_count") else "empty"
        raise CorruptDataError(f"{connection.name!r} is not a client store: it is {kind}.")
    version = connection.version
    if version > FORMAT_VERSION:
        raise SerializationError(
            f"The store {connection.name!r} has format version {version}, which is newer than version "
            f"{FORMAT_VERSION}, the newest that this release reads. Upgrade dataset_serialization."
        )
    # A view or a trigger would run the file's own SQL in place of ours.
    found = set(connection.run("SELECT type, name FROM sqlite_master WHERE type != 'index'"))
    expected = {("table", name) for name in _TABLES if version > 1 or name not in _ADDED_IN_2}
    if version < 1 or not found >= expected or {kind for kind, _ in found} != {"table"}:
        raise CorruptDataError(f"The store {connection.name!r} is damaged: its tables are not those of a store.")
