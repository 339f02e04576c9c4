"""Reads and changes a store in one SQLite file: `SqliteStore` is its `ClientSource`, and `Writer` its `ClientSink`."""

import itertools
import json
import marshal
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._io import file_io
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.sink import ClientSink, Round
from dataset_serialization._store.core.source import ClientSource, Entry, Pin, T
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.sqlite import contents, schema
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.contents import FACT_COLUMNS, PAGE_ROWS
from dataset_serialization._store.sqlite.database import DEFAULT_TIMEOUT, Database

_BATCH_BYTES = 2**22
_CACHE_KILOBYTES = 2**15
_THE_ROUND = "run = ? AND number = ?"
_ENTRIES = f"SELECT clients.id, content, {FACT_COLUMNS} FROM clients LEFT JOIN contents ON contents.id = content"
_SMALL_CLIENT = f"""SELECT graph, data, {FACT_COLUMNS} FROM clients
    JOIN contents ON contents.id = clients.content
    JOIN chunks ON chunks.content = contents.id AND start = 0 AND size <= {file_io.CHUNK_BYTES} AND size = length(data)
    WHERE clients.id = ?"""


class SqliteStore(ClientSource):
    """A store in one file. An entry's key is the id of its content, and every change goes through `atomically`."""

    def __init__(
        self, path: file_io.Path, writable: bool = False, timeout: float = DEFAULT_TIMEOUT, create: bool = False
    ) -> None:
        self.database = Database(path, writable=writable, create=create, timeout=timeout)
        self.location = self.database.path
        self._graphs: contents.Graphs = {}

    def state(self) -> dict[str, Any]:
        return {"path": self.location, "writable": self.database.writable, "timeout": self.database.timeout}

    def count(self) -> int:
        return self._query("SELECT count(*) FROM clients")[0][0]

    def ids_version(self) -> tuple[Any, int]:
        """Returns the mark that the last deletion left, and the number of clients, which every addition raises."""
        mark = "SELECT value FROM properties WHERE name = 'last_deletion'"
        return self._query(f"SELECT ({mark}), (SELECT count(*) FROM clients)")[0]

    def scan(self) -> Iterable[Entry]:
        return self.database.read(_Listing)

    def find(self, client_ids: Sequence[str]) -> list[Entry]:
        return self.database.read(lambda connection: _find(connection, client_ids), is_brief=len(client_ids) == 1)

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        def in_one_pass(connection: Connection) -> list[str]:
            query = "SELECT id FROM clients WHERE id >= ? ORDER BY id LIMIT 1 OFFSET ?"
            found: dict[int, bytes] = {}
            key, reached = b"", 0
            for position in sorted(positions):
                key = found[position] = connection.value(query, key, position - reached)
                reached = position
            return [arguments.decode(found[position]) for position in positions]

        return self.database.read(in_one_pass)

    def fetch(self, entries: Sequence[Entry]) -> list[Stored]:
        return self.database.read(lambda connection: [self._fetch(connection, entry) for entry in entries])

    def fetch_each(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Stored]]:
        """Yields each entry with its bytes. Small clients share a transaction, which costs more than their bytes."""
        remaining = iter(entries)

        def next_group(connection: Connection) -> list[tuple[Entry, Stored]]:
            group, size = [], 0
            for entry in itertools.islice(remaining, PAGE_ROWS):
                group.append((entry, client := self._fetch(connection, entry)))
                if (size := size + len(client.data)) >= _BATCH_BYTES:
                    break
            return group

        while group := self.database.read(next_group):
            yield from group

    def _fetch(self, connection: Connection, entry: Entry) -> Stored:
        """Returns an entry's bytes. If they are missing, it tells damage from a client that has changed since."""
        with arguments.naming(entry.client_id):
            try:
                return contents.get(connection, entry.key, self._graphs)
            except CorruptDataError:
                if contents.is_used(connection, entry.key):
                    raise
        raise RuntimeError(
            f"The client {entry.client_id!r} was replaced or deleted while it was waiting to be read. "
            "Pin its round to keep it, or start again."
        )

    def read(self, client_id: str) -> Stored:
        """Returns a client's present bytes. A small client whose graph is known takes only one query."""
        for graph_id, data, *facts in self.database.query_if_ready(_SMALL_CLIENT, arguments.encode(client_id)):
            if (graph := self._graphs.get(graph_id)) and type(data) is bytes and type(facts[0]) is int:
                return Stored(graph, data, contents.facts(facts))
        return super().read(client_id)

    def spec_document(self) -> Any:
        value = "SELECT value FROM properties WHERE name = 'element_spec'"
        for (text,) in self._query(f"SELECT ({value}) WHERE (SELECT min(id) FROM contents) NOT NULL"):
            with parsing("the store's element spec"):
                return json.loads(text)
        return None

    def metadata_bytes(self) -> bytes:
        query = "SELECT CAST(value AS BLOB) FROM properties WHERE name = 'metadata'"
        return self.database.read(lambda connection: connection.value(query)) or b""

    def runs(self) -> list[str]:
        return [arguments.decode(run) for (run,) in self._query("SELECT DISTINCT run FROM rounds ORDER BY run")]

    def rounds(self, run: str) -> list[int]:
        query = "SELECT number FROM rounds WHERE run = ? ORDER BY number"
        return [number for (number,) in self._query(query, arguments.encode(run, "run"))]

    def pinned(self, run: str, round_number: int) -> Pin:
        return self.database.read(lambda connection: _pinned(connection, run, round_number, self._graphs))

    def storage_facts(self) -> dict[str, int]:
        def facts(connection: Connection) -> dict[str, int]:
            page = connection.value("PRAGMA page_size")
            return {
                "format_version": connection.version,
                "size": connection.value("PRAGMA page_count") * page,
                "unused": connection.value("PRAGMA freelist_count") * page,
            }

        return self.database.read(facts)

    def check_structure(self) -> None:
        def check(connection: Connection) -> None:
            if (report := connection.value("PRAGMA integrity_check(1)")) != "ok":
                raise CorruptDataError(f"The store {self.location!r} is damaged: SQLite reports {report!r}.")
            if connection.version > 1:
                contents.check_graph_users(connection)

        self.database.read(check)

    def check_open(self) -> None:
        self.database.check_open()

    def close(self) -> None:
        self.database.close()

    def consistently(self, work: Callable[[], T]) -> T:
        return self.database.read(lambda connection: work())

    def atomically(self, work: Callable[["Writer"], T], sync: bool = True) -> T:
        """Makes all of the changes of `work`, or none. Reads in this thread show them meanwhile.

        A caller that passes `sync=False` for a run of changes ends it with `database.sync`.
        """
        return self.database.write(lambda connection: work(Writer(connection)), sync)

    def _query(self, statement: str, *parameters: Any) -> list[Any]:
        return self.database.read(lambda connection: connection.run(statement, *parameters))


class _Listing:
    """Every client at one moment, in about 30 bytes each beside its id. It holds no lock, so the caller may write."""

    def __init__(self, connection: Connection) -> None:
        self._pages: list[bytes] = []
        query, lowest = f"{_ENTRIES} WHERE clients.id >= ? ORDER BY clients.id LIMIT {PAGE_ROWS}", b""
        while rows := connection.run(query, lowest):
            self._pages.append(marshal.dumps(rows))
            lowest = arguments.encode(arguments.decode(rows[-1][0])) + b"\0"

    def __iter__(self) -> Iterator[Entry]:
        return (_entry(row) for page in self._pages for row in marshal.loads(page))


def _entry(row: Sequence[Any]) -> Entry:
    """Returns a row of `_ENTRIES` as an entry. A damaged one gets an unknown cardinality, and reading it fails."""
    key, content, cardinality, reads_outside_files, draws_unseeded = row
    known = cardinality if type(cardinality) is int and cardinality >= -2 else -2
    return Entry(arguments.decode(key), content, Facts(known, bool(reads_outside_files), bool(draws_unseeded)))


def _find(connection: Connection, client_ids: Sequence[str]) -> list[Entry]:
    """Returns those of the clients that exist, in the given order."""
    entries = []
    for start in range(0, len(client_ids), PAGE_ROWS):
        keys = [arguments.encode(client_id) for client_id in client_ids[start : start + PAGE_ROWS]]
        rows = connection.run(f"{_ENTRIES} WHERE clients.id IN ({contents.places(len(keys))})", *keys)
        by_key = {row[0]: row for row in rows}
        entries += [_entry(by_key[key]) for key in keys if key in by_key]
    return entries


def _pinned(connection: Connection, run: str, number: int, known: contents.Graphs) -> Pin:
    """Reads a round, and checks that none of its clients or steps is missing."""
    key, described = (arguments.encode(run), number), arguments.describe_round(run, number)
    rounds = schema.table(connection, "rounds")
    rows = connection.run(f"SELECT size, steps, seed FROM {rounds} WHERE {_THE_ROUND}", *key)
    if not rows:
        raise arguments.not_pinned(run, number)
    [(size, step_count, seed)] = rows
    query = f"SELECT client, content, {FACT_COLUMNS} FROM pins LEFT JOIN contents ON id = content"
    cohort = list(map(_entry, connection.run(f"{query} WHERE {_THE_ROUND} ORDER BY position", *key)))
    if (distinct := len({entry.client_id for entry in cohort})) != size:
        raise CorruptDataError(f"The store is damaged: {described} has {distinct} of {size} clients.")
    query = f"SELECT content FROM steps WHERE {_THE_ROUND} ORDER BY position"
    steps = connection.run(query, *key) if connection.version > 1 else []
    if len(steps) != step_count:
        raise CorruptDataError(f"The store is damaged: {described} has {len(steps)} of {step_count} steps.")
    with parsing(f"the seed of {described}"):
        seed = None if seed is None else int(seed)
    return Pin(cohort, [contents.get(connection, content, known) for (content,) in steps], seed)


class Writer(ClientSink):
    """The changes that a transaction can make. Others see them once the transaction commits."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def set_spec(self, document: Any) -> None:
        self._set_property("element_spec", json.dumps(document))

    def set_metadata(self, encoded: bytes) -> None:
        self._set_property("metadata", encoded)

    def put(self, client_id: str, client: Stored) -> None:
        """Adds or replaces a client."""
        self._assign([client_id], [contents.add(self._connection, client)])

    def put_many(self, pairs: Iterable[tuple[str, Stored]]) -> None:
        """Adds or replaces clients with distinct ids. It writes small ones in batches, which is quicker."""
        self._connection.run(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")  # Contents' ids come in no order.
        batch: dict[str, Stored] = {}
        size = 0
        for client_id, client in pairs:
            if not isinstance(client.data, bytes):
                self.put(client_id, client)
                continue
            batch[client_id] = client
            size += len(client.data)
            if len(batch) == PAGE_ROWS or size >= _BATCH_BYTES:
                self._put_batch(batch)
                batch, size = {}, 0
        self._put_batch(batch)

    def keep(self, form: Stored) -> int:
        return contents.add(self._connection, form)

    def finish(self, rounds: Iterable[Round]) -> None:
        for pinned in rounds:
            unchanged = [client_id for client_id, key in pinned.clients.items() if key is None]
            present = {entry.client_id: entry.key for entry in _find(self._connection, unchanged)}
            self._add_round(pinned._replace(clients={**pinned.clients, **present}))

    def pin(self, run: str, round_number: int, pin: Pin) -> None:
        """Adds a round that is not pinned yet. Its clients are entries of this store."""
        clients = {entry.client_id: entry.key for entry in pin.clients}
        self._add_round(Round(run, round_number, clients, list(map(self.keep, pin.steps)), pin.seed))

    def unpin(self, run: str, round_number: int) -> None:
        """Deletes a round, and the contents that only it used. Raises `KeyError` if it is not pinned."""
        connection, key = self._connection, (arguments.encode(run), round_number)
        if not connection.value(f"SELECT 1 FROM rounds WHERE {_THE_ROUND}", *key):
            raise arguments.not_pinned(run, round_number)
        connection.run(f"DELETE FROM rounds WHERE {_THE_ROUND}", *key)
        for table in ("pins", "steps"):
            used = connection.run(f"SELECT content FROM {table} WHERE {_THE_ROUND}", *key)
            connection.run(f"DELETE FROM {table} WHERE {_THE_ROUND}", *key)
            contents.release(connection, (content for (content,) in used))

    def delete(self, client_id: str) -> None:
        """Deletes a client, and its bytes unless something else uses them. Raises `KeyError` if it is missing."""
        key = arguments.encode(client_id)
        content = self._connection.value("SELECT content FROM clients WHERE id = ?", key)
        if content is None:
            raise KeyError(client_id)
        self._connection.run("DELETE FROM clients WHERE id = ?", key)
        contents.release(self._connection, [content])
        self._mark_deletion()

    def erase(self) -> None:
        """Deletes the clients, the rounds, the spec and the notes."""
        schema.erase(self._connection)
        self._mark_deletion()

    def _put_batch(self, batch: dict[str, Stored]) -> None:
        self._assign(list(batch), contents.add_many(self._connection, list(batch.values())))

    def _assign(self, client_ids: Sequence[str], new: Sequence[int]) -> None:
        """Gives at most `PAGE_ROWS` distinct clients their new contents, and releases their earlier ones."""
        connection, keys = self._connection, list(map(arguments.encode, client_ids))
        replaced = connection.run(f"SELECT content FROM clients WHERE id IN ({contents.places(len(keys))})", *keys)
        connection.run_for_each("REPLACE INTO clients VALUES (?, ?)", zip(keys, new, strict=True))
        contents.release(connection, (content for (content,) in replaced))

    def _add_round(self, pinned: Round) -> None:
        """Inserts the rows of a round that has a key for every client."""
        connection, key = self._connection, (arguments.encode(pinned.run), pinned.number)
        clients = enumerate(pinned.clients.items())
        pins = [(*key, position, arguments.encode(client_id), content) for position, (client_id, content) in clients]
        steps = [(*key, position, content) for position, content in enumerate(pinned.steps)]
        connection.run_for_each("INSERT INTO pins VALUES (?, ?, ?, ?, ?)", pins)
        connection.run_for_each("INSERT INTO steps VALUES (?, ?, ?, ?)", steps)
        seed = None if pinned.seed is None else str(pinned.seed)  # A seed may have more than 64 bits.
        connection.run("INSERT INTO rounds VALUES (?, ?, ?, ?, ?)", *key, len(pins), len(steps), seed)

    def _mark_deletion(self) -> None:
        """Tells the subsets that remember their clients to look again. A counter could repeat after a rollback."""
        self._set_property("last_deletion", secrets.token_hex(8))

    def _set_property(self, name: str, value: str | bytes) -> None:
        self._connection.run("REPLACE INTO properties VALUES (?, ?)", name, value)
