"""Reads and writes a store in a folder: `PublishedStore` is its `ClientSource`, and `Publisher` its `ClientSink`."""

import contextlib
import errno
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dataset_serialization._errors import parsing
from dataset_serialization._io import urls
from dataset_serialization._store.core import arguments, sink
from dataset_serialization._store.core.source import ClientSource, Entry, Pin, T
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.published import commit as commits
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published import records
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.index import Cache, Index
from dataset_serialization._store.published.records import DIGEST_BYTES, NO_GRAPH, Extent, PinRecords
from dataset_serialization._store.published.shards import Receipt, ShardWriter

_GROUP_CLIENTS, _GROUP_BYTES = 256, 32 * 2**20
_HASHED_AT_ONCE = 16 * 2**20
# By root. Each pass of a stream opens its store again, and would otherwise fetch the graphs again.
_graphs_in_use: "weakref.WeakValueDictionary[bytes, Cache]" = weakref.WeakValueDictionary()


class PublishedStore(ClientSource):
    """One version of a published store. An entry's key is its record.

    Args:
        version: the bytes of a root that was read before. By default, the present one is read.
    """

    def __init__(self, location: urls.Endpoint, version: bytes | None = None) -> None:
        self.folder, self.location = Folder(location), location.shown
        self._graphs = _graphs_in_use.get(version or b"", Cache())
        version = self.folder.root_bytes() if version is None else version
        if version is None:
            problem = f"No published store is there: it has no {folders.ROOT}, which its writer adds last"
            raise FileNotFoundError(errno.ENOENT, problem, self.location)
        self._version, self._root = version, records.parse_root(version)
        self._index_name = folders.name_of(folders.INDEX, self._root.index)
        self._index: Index | None = Index(self._root, self._read_index)
        self._fetched: dict[str, Any] = {}
        _graphs_in_use[version] = self._graphs

    def state(self) -> dict[str, Any]:
        location = self.folder.location
        return {"url": location.url, "storage_options": location.options, "root": self._version}

    @property
    def index(self) -> Index:
        if self._index is None:
            raise ValueError(f"The store {self.location!r} is closed.")
        return self._index

    def check_open(self) -> None:
        _ = self.index

    def close(self) -> None:
        self._index, self._graphs = None, Cache()

    def count(self) -> int:
        self.check_open()
        return self._root.clients

    def scan(self) -> Iterable[Entry]:
        return _Listing(self.index)

    def find(self, client_ids: Sequence[str]) -> list[Entry]:
        encoded = list(map(arguments.encode, client_ids))
        found = self.index.find(encoded)
        return [_entry(client_id, found[client_id]) for client_id in encoded if client_id in found]

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        return list(map(arguments.decode, self.index.ids_at(positions)))

    def fetch(self, entries: Sequence[Entry]) -> list[Stored]:
        return self._fetch([entry.key for entry in entries], lambda at: f"the client {entries[at].client_id!r}")

    def read_each(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Stored]]:
        return self.fetch_each(entries)

    def groups(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        group: list[Entry] = []
        places: set[bytes] = set()
        size = 0
        for entry in entries:
            group.append(entry)
            for place in {records.data_place(entry.key), records.graph_place(entry.key)} - places:
                places.add(place)
                size += Extent.unpack(place, DIGEST_BYTES).size
            if len(group) == _GROUP_CLIENTS or size >= _GROUP_BYTES:
                yield group
                group, places, size = [], set(), 0
        if group:
            yield group

    def _fetch(self, keys: Sequence[bytes], describe: Callable[[int], str]) -> list[Stored]:
        """Returns the checked bytes for some records. `describe` names the one at a position, for a message."""
        pairs = [(records.data_place(key), records.graph_place(key)) for key in keys]
        found = {graph: b"" if graph == NO_GRAPH else self._graphs.get(graph) for _, graph in pairs}
        users = {place: at for at, pair in enumerate(pairs) for place in pair if found.get(place) is None}
        wanted = [(folders.name_of(folders.SHARD, at[:DIGEST_BYTES]), Extent.unpack(at, DIGEST_BYTES)) for at in users]
        fetched = self._of_this_version(lambda: self.folder.read(wanted))
        for place, (name, extent), data in zip(users, wanted, fetched, strict=True):
            if records.check_of(data) != extent.check:
                raise records.damaged(f"{describe(users[place])} does not match its checksum, in the file {name}")
            if place in found:
                self._graphs.keep(place, data, len(data))
            found[place] = data
        facts = map(records.facts, keys)
        return [Stored(found[graph], found[data], next(facts)) for data, graph in pairs]  # type: ignore[arg-type]

    def _read_index(self, extents: list[Extent]) -> list[bytes]:
        """Returns checked extents of the index file."""
        fetched = self._of_this_version(lambda: self.folder.read([(self._index_name, extent) for extent in extents]))
        if any(records.check_of(data) != extent.check for data, extent in zip(fetched, extents, strict=True)):
            raise records.damaged(f"its file {self._index_name} does not match its checksums")
        return fetched

    def _of_this_version(self, read: Callable[[], T]) -> T:
        """Calls `read`, and explains a missing file. S3 refuses one to a user who may not list the bucket."""
        try:
            return read()
        except (FileNotFoundError, PermissionError) as error:
            if self.folder.root_bytes() != self._version:
                raise folders.ReplacedError(
                    f"The store {self.location!r} was replaced or deleted after it was opened. Open it again."
                ) from None
            if isinstance(error, PermissionError):
                raise
            raise records.damaged(f"one of its files is missing: {error}") from None

    def _document(self, extent: Extent, parse: Callable[[Any], T]) -> T:
        """Reads some JSON from the index file, and returns what `parse` makes of it."""
        self.check_open()
        [data] = self._read_index([extent])
        with parsing("the published store's index"):
            return parse(records.unpack_document(data))

    def _once(self, name: str, fetch: Callable[[], T]) -> T:
        """Fetches a value at its first use. Before Python 3.12, `cached_property` makes all stores wait for one."""
        self.check_open()
        if name not in self._fetched:
            self._fetched[name] = fetch()
        return self._fetched[name]

    @property
    def _rounds(self) -> dict[str, dict[int, Extent]]:
        def parse(node: Any) -> dict[str, dict[int, Extent]]:
            runs = {arguments.decode(bytes.fromhex(run)): pinned for run, pinned in node.items()}
            return {run: {int(number): Extent.from_hex(at) for number, at in runs[run].items()} for run in runs}

        return self._once("rounds", lambda: self._document(self._root.rounds, parse))

    def spec_document(self) -> Any:
        return self._once("spec", lambda: self._document(self._root.element_spec, lambda node: node))

    def metadata_bytes(self) -> bytes:
        return self._once("metadata", lambda: self._read_index([self._root.metadata])[0])

    def runs(self) -> list[str]:
        return sorted(self._rounds)

    def rounds(self, run: str) -> list[int]:
        return sorted(self._rounds.get(run, ()))

    def pin_records(self, run: str, round_number: int) -> PinRecords:
        """Returns a pinned round as the index file holds it."""
        if round_number not in self._rounds.get(run, ()):
            raise arguments.not_pinned(run, round_number)
        return self._document(self._rounds[run][round_number], PinRecords.from_json)

    def pinned(self, run: str, round_number: int) -> Pin:
        pin = self.pin_records(run, round_number)
        steps = self._fetch(pin.steps, lambda _: f"a step of {arguments.describe_round(run, round_number)}")
        return Pin([_entry(*client) for client in pin.clients], steps, pin.seed)

    def shard_sizes(self) -> dict[bytes, int]:
        """Returns the size of each shard, by its digest."""

        def parse(node: Any) -> dict[bytes, int]:
            return {records.from_hex(name, DIGEST_BYTES): records.whole_number(size) for name, size in node.items()}

        return self._document(self._root.shards, parse)

    def file_names(self) -> set[str]:
        """Returns the files that this version uses, but for its root."""
        return {self._index_name, *(folders.name_of(folders.SHARD, digest) for digest in self.shard_sizes())}

    def storage_facts(self) -> dict[str, int]:
        return {"format_version": self._root.format_version, "size": self._root.size + len(self._version), "unused": 0}

    def check_structure(self) -> None:
        """Reads each file whole, so that bytes which nothing points to are checked too."""
        files = [(folders.INDEX, self._root.index), *((folders.SHARD, digest) for digest in self.shard_sizes())]
        for start in range(0, len(files), 8):
            some = files[start : start + 8]
            self._of_this_version(functools.partial(self.folder.at_once, self._check_file, some))

    def _check_file(self, file: tuple[str, bytes]) -> None:
        name, digest = folders.name_of(*file), hashlib.sha256()
        size = self.folder.size_of(name)
        for start in range(0, size, _HASHED_AT_ONCE):
            digest.update(self.folder.exactly(name, start, min(size, start + _HASHED_AT_ONCE)))
        if digest.digest()[:DIGEST_BYTES] != file[1]:
            raise records.damaged(f"its file {name} does not match its SHA-256")


class _Listing:
    """Every client of one version. It outlives the store, as a dataset that goes through it does."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __iter__(self) -> Iterator[Entry]:
        return (_entry(*client) for client in self._index.scan())


def _entry(client_id: bytes, record: bytes) -> Entry:
    return Entry(arguments.decode(client_id), record, records.facts(record))


def publish(source: ClientSource, location: urls.Endpoint, overwrite: bool, rewrite: sink.Rewrite) -> None:
    """Copies one state of `source` to a folder. Each client passes through `rewrite`."""
    folder, _ = commits.prepare(location, overwrite, "Pass overwrite=True to replace it")
    with commits.noticing_rivals(folder), contextlib.closing(Publisher(folder)) as publisher:
        sink.copy(source, publisher, rewrite, "Publishing clients")


class Publisher(sink.ClientSink):
    """Writes a whole published store from this process. `finish` commits it."""

    def __init__(self, folder: Folder) -> None:
        self._commit, self._metadata = commits.Commit(folder), b""
        self._clients, self._only_pinned = ShardWriter(folder, None), ShardWriter(folder, None)
        self._kept_count = 0
        self._kept_records: list[bytes] = []  # By key. A record is known only once its shard is uploaded.

    def set_spec(self, document: Any) -> None:
        self._commit.element_spec = self._clients.element_spec = document

    def set_metadata(self, encoded: bytes) -> None:
        self._metadata = encoded

    def put(self, client_id: str, client: Stored) -> None:
        for receipt in self._clients.add(client_id, client):
            self._commit.add(receipt)

    def keep(self, form: Stored) -> int:
        key, self._kept_count = self._kept_count, self._kept_count + 1
        self._note_kept(self._only_pinned.add("", form))
        return key

    def finish(self, rounds: Iterable[sink.Round]) -> None:
        for receipt in self._clients.flush():
            self._commit.add(receipt)
        self._note_kept(self._only_pinned.flush())
        self._commit.finish(self._metadata, ((each.run, each.number, self._records_of(each)) for each in rounds))

    def close(self) -> None:
        """Drops whatever is not committed."""
        for part in self._clients, self._only_pinned, self._commit:
            part.close()

    def _note_kept(self, receipts: list[Receipt]) -> None:
        for receipt in receipts:
            self._commit.shard_sizes[receipt.shard] = receipt.size
            self._kept_records += [record for _, record in receipt.clients]

    def _records_of(self, pinned: sink.Round) -> PinRecords:
        """Returns a round as the index file holds it."""
        clients = []
        for client_id, key in pinned.clients.items():
            encoded = arguments.encode(client_id)
            record = self._commit.ledger.record_of(encoded) if key is None else self._kept_records[key]
            clients.append((encoded, record))
        return PinRecords(clients, [self._kept_records[key] for key in pinned.steps], pinned.seed)
