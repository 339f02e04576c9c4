"""`SqliteStore`: the interface of `source` over one file, and the calls that change it."""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._io import file_io
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import ClientSource, Entry, Pin, T
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.sqlite import clients, contents, rounds, schema
from dataset_serialization._store.sqlite.connection import Connection
from dataset_serialization._store.sqlite.database import DEFAULT_TIMEOUT, Database

_BATCH_BYTES = 2**22
_CACHE_KILOBYTES = 2**15
_SMALL_CLIENT = f"""SELECT graph, data, {contents.FACT_COLUMNS} FROM clients
    JOIN contents ON contents.id = clients.content
    JOIN chunks ON chunks.content = contents.id AND start = 0 AND size <= {file_io.CHUNK_BYTES} AND size = length(data)
    WHERE clients.id = ?"""


class SqliteStore(ClientSource):
    """Every change goes through `atomically`."""

    def __init__(
        self, path: file_io.Path, writable: bool = False, timeout: float = DEFAULT_TIMEOUT, create: bool = False
    ) -> None:
        self.database = Database(path, writable=writable, create=create, timeout=timeout)
        self.location = self.database.path
        self._graphs: contents.Graphs = {}

    def state(self) -> dict[str, Any]:
        return {"path": self.location, "writable": self.database.writable, "timeout": self.database.timeout}

    def count(self) -> int:
        return self.database.read(clients.count)

    def ids_version(self) -> Any:
        """Returns the mark that the last deletion left, and the number of clients, which every addition raises."""
        query = "SELECT value FROM properties WHERE name = 'last_deletion'"
        return self.database.read(lambda connection: (connection.value(query), clients.count(connection)))

    def scan(self) -> Iterable[Entry]:
        return self.database.read(clients.Listing)

    def find(self, client_ids: Sequence[str]) -> list[Entry]:
        return self.database.read(lambda connection: clients.find(connection, client_ids), len(client_ids) == 1)

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        return self.database.read(lambda connection: clients.ids_at(connection, positions))

    def fetch(self, entries: Sequence[Entry]) -> list[Stored]:
        return self.database.read(lambda connection: [self._fetch(connection, entry) for entry in entries])

    def _fetch(self, connection: Connection, entry: Entry) -> Stored:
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
        for graph_id, data, *facts in self.database.query_if_ready(_SMALL_CLIENT, arguments.encode(client_id)):
            if (graph := self._graphs.get(graph_id)) and type(data) is bytes and type(facts[0]) is int:
                return Stored(graph, data, contents.facts(facts))
        return super().read(client_id)

    def spec_document(self) -> Any:
        value = "SELECT value FROM properties WHERE name = 'element_spec'"
        query = f"SELECT ({value}) WHERE (SELECT min(id) FROM contents) NOT NULL"
        for (text,) in self.database.read(lambda connection: connection.run(query)):
            with parsing("the store's element spec"):
                return json.loads(text)
        return None

    def metadata_bytes(self) -> bytes:
        query = "SELECT CAST(value AS BLOB) FROM properties WHERE name = 'metadata'"
        return self.database.read(lambda connection: connection.value(query)) or b""

    def runs(self) -> list[str]:
        return self.database.read(rounds.runs)

    def rounds(self, run: str) -> list[int]:
        return self.database.read(lambda connection: rounds.numbers(connection, run))

    def pinned(self, run: str, round_number: int) -> Pin:
        return self.database.read(lambda connection: rounds.pinned(connection, run, round_number, self._graphs))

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


class Writer:
    """The changes that a transaction can make."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(self, client_id: str, stored: Stored) -> None:
        clients.point(self._connection, [client_id], [contents.add(self._connection, stored)])

    def put_many(self, pairs: Iterable[tuple[str, Stored]]) -> None:
        """Takes distinct ids, and holds back a few clients at a time."""
        self._connection.run(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")  # Contents' ids come in no order.
        batch: dict[str, Stored] = {}
        size = 0
        for client_id, stored in pairs:
            if not isinstance(stored.data, bytes):
                self.put(client_id, stored)
                continue
            batch[client_id] = stored
            size += len(stored.data)
            if len(batch) == contents.PAGE_ROWS or size >= _BATCH_BYTES:
                self._put_batch(batch)
                batch, size = {}, 0
        self._put_batch(batch)

    def _put_batch(self, batch: dict[str, Stored]) -> None:
        clients.point(self._connection, list(batch), contents.add_many(self._connection, list(batch.values())))

    def delete(self, client_id: str) -> None:
        clients.delete(self._connection, client_id)
        self._mark_deletion()

    def _mark_deletion(self) -> None:
        """Tells the subsets that remember their clients to look again. A counter could repeat after a rollback."""
        self._connection.run("REPLACE INTO properties VALUES ('last_deletion', ?)", secrets.token_hex(8))

    def set_spec(self, document: Any) -> None:
        self._connection.run("REPLACE INTO properties VALUES ('element_spec', ?)", json.dumps(document))

    def set_metadata(self, encoded: bytes) -> None:
        self._connection.run("REPLACE INTO properties VALUES ('metadata', ?)", encoded)

    def pin(self, run: str, round_number: int, pin: Pin) -> None:
        """Takes entries of this store."""
        cohort = {entry.client_id: entry.key for entry in pin.clients}
        rounds.pin(self._connection, run, round_number, cohort, pin.steps, pin.seed)

    def keep(self, client_id: str, stored: Stored) -> Entry:
        """Adds bytes that are no client's present data, for a `pin` or an `assign` in the same transaction."""
        return Entry(client_id, contents.add(self._connection, stored), stored.facts)

    def assign(self, entry: Entry) -> None:
        """Makes bytes from `keep` the client's present data."""
        clients.point(self._connection, [entry.client_id], [entry.key])

    def unpin(self, run: str, round_number: int) -> None:
        rounds.unpin(self._connection, run, round_number)

    def erase(self) -> None:
        schema.erase(self._connection)
        self._mark_deletion()
