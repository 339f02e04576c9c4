"""Commits a published store: the shards' receipts become an index, and a new root makes that the store."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dataset_serialization._errors import warn
from dataset_serialization._io import urls
from dataset_serialization._store.core import arguments
from dataset_serialization._store.published import election, index, records
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.index import TreeWriter
from dataset_serialization._store.published.records import PinRecords, Root
from dataset_serialization._store.published.shards import NewFile, Receipt

Rounds = Iterable[tuple[str, int, PinRecords]]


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


def prepare(location: urls.Endpoint, may_exist: bool, remedy: str) -> tuple[Folder, dict[str, int]]:
    """Checks that a store may be written there, and makes the folder. Returns it with its base, and its listing."""
    folder = Folder(location)
    listing = folder.listing()
    others = sorted(name for name in listing if not folders.kind_of(name) and not name.startswith("."))
    if others and folders.ROOT not in listing:
        problem = f"The folder holds other things than a store ({arguments.some_of(others)}). Give an empty one"
        raise FileExistsError(errno.EEXIST, problem, folder.shown)
    if not may_exist and (folders.ROOT in listing or names_of(folders.RECEIPT, listing)):
        held = "a store" if folders.ROOT in listing else "the work of an unfinished build_store"
        raise FileExistsError(errno.EEXIST, f"The folder holds {held}. {remedy}", folder.shown)
    folder.create()
    return Folder(location, folder.root_bytes() if folders.ROOT in listing else None), listing


@contextlib.contextmanager
def noticing_rivals(folder: Folder) -> Iterator[None]:
    """Names the cause when files that a writer needs vanish because another writer has won and removed them."""
    try:
        yield
    except (FileNotFoundError, folders.ReplacedError) as error:
        is_about_folder = isinstance(error, folders.ReplacedError) or error.filename == folder.shown
        if is_about_folder and folder.root_bytes() != folder.base:
            raise election.lost(folder) from None
        raise


def names_of(kind: str, listing: Iterable[str]) -> list[str]:
    """Returns the names of one kind of file in a folder's listing, in order."""
    return sorted(name for name in listing if folders.kind_of(name) == kind)


class Commit:
    """Gathers the receipts of one write. Until `finish` writes the root, readers see the earlier store.

    Attributes:
        element_spec: as JSON. If it is None, the first receipt sets it.
        shard_sizes: of every shard that a record may point to, by digest.
    """

    def __init__(self, folder: Folder, element_spec: Any = None) -> None:
        self._folder, self.element_spec = folder, element_spec
        self.ledger = Ledger()
        self.shard_sizes: dict[bytes, int] = {}

    def add(self, receipt: Receipt) -> None:
        """Adds the clients of one shard, or raises `ValueError` if they have another spec."""
        if self.element_spec is None:
            self.element_spec = receipt.element_spec
        if receipt.element_spec != self.element_spec:
            raise ValueError(
                f"The shards in {self._folder.shown!r} differ in their element spec, so two builds have written there. "
                "Delete the folder, and build again."
            )
        self.shard_sizes[receipt.shard] = receipt.size
        self.ledger.add(receipt.clients, receipt.graphs)

    def finish(self, metadata: bytes = b"", rounds: Rounds = ()) -> None:
        """Writes the index and the root, and then removes the files that the new store does not use.

        Raises:
            FileExistsError: another writer has changed the store since this one began. Its store stays.
        """
        root, sizes = self._write_index(metadata, rounds)
        unused = election.install(self._folder, root.encode(), sizes)
        receipts = names_of(folders.RECEIPT, unused)
        try:
            self._folder.remove(receipts)  # First, so that none outlives its shard.
            self._folder.remove(sorted(unused.difference(receipts)))
        except OSError as error:
            warn(f"The store is written, but files that it does not use stay until the next write. {error}")

    def _write_index(self, metadata: bytes, rounds: Rounds) -> tuple[Root, dict[str, int]]:
        """Writes the index file. Returns the root, and the size of each file that it leads to."""
        with contextlib.closing(NewFile(self._folder)) as file:

            def append(value: Any) -> records.Extent:
                return file.append([records.pack_document(value)])

            tree, used = TreeWriter(lambda page: file.append([page])), set()
            for client_id, record in self.ledger.in_order():
                tree.add(client_id, record)
                used.update(records.shards_of(record))
            clients, height, top = tree.finish()
            runs: dict[str, dict[int, str]] = {}
            for run, number, pin in rounds:
                runs.setdefault(arguments.encode(run).hex(), {})[number] = append(pin.to_json()).packed().hex()
                used.update(*map(records.shards_of, [*dict(pin.clients).values(), *pin.steps]))
            shards = {shard: self.shard_sizes[shard] for shard in sorted(used)}
            listed = {shard.hex(): size for shard, size in shards.items()}
            extents = append(self.element_spec), file.append([metadata]), append(runs), append(listed)
            digest = file.upload(folders.INDEX)
        sizes = {folders.name_of(folders.SHARD, shard): size for shard, size in shards.items()}
        sizes[folders.name_of(folders.INDEX, digest)] = file.size
        return Root(digest, sum(sizes.values()), clients, height, top, *extents), sizes

    def close(self) -> None:
        self.ledger.close()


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
    """Lists the clients of a write in a temporary database, so that memory does not grow with them.

    It points all the clients with one graph to one copy of it, so that a reader fetches it once.
    """

    @_on_the_temporary_disk()
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # A file that has no name, and goes when the process does.
        self._database.executescript(_TABLES)

    @_on_the_temporary_disk()
    def reserve(self, client_id: str) -> bool:
        """Notes that the client is being built. Returns False if it was added or reserved before."""
        encoded = index.check_id(arguments.encode(client_id))
        return bool(self._database.execute("INSERT OR IGNORE INTO clients (id) VALUES (?)", [encoded]).rowcount)

    @_on_the_temporary_disk()
    def add(self, clients: Iterable[tuple[bytes, bytes]], graphs: Mapping[bytes, bytes]) -> None:
        """Adds the clients and the graphs of a receipt. A client that was added before stays as it was."""
        rows = ((client_id, record, graphs.get(records.graph_place(record))) for client_id, record in clients)
        self._database.executemany(_ADD_CLIENT, rows)
        self._database.executemany(_ADD_GRAPH, ((digest, place) for place, digest in graphs.items()))

    @_on_the_temporary_disk()
    def record_of(self, client_id: bytes) -> bytes:
        """Returns the record of the client with that encoded id."""
        return _client(*self._database.execute(f"{_CLIENTS} WHERE id = ?", [client_id]).fetchone())[1]

    def in_order(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields each client's encoded id and record, in the order of the ids."""
        with _on_the_temporary_disk():
            for row in self._database.execute(f"{_CLIENTS} ORDER BY id"):
                yield _client(*row)

    def close(self) -> None:
        self._database.close()


def _client(client_id: bytes, record: bytes | None, graph_place: bytes | None) -> tuple[bytes, bytes]:
    """Returns a row of `_CLIENTS` as an id and a record that points to the shared copy of its graph."""
    if record is None:
        raise RuntimeError(f"The task that was to build the client {client_id!r} ended without it.")
    return client_id, record if graph_place is None else records.with_graph_at(record, graph_place)
