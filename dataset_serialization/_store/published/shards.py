"""Writes clients into shards, on any worker. Each shard has a receipt that says where its clients lie."""

import hashlib
import json
import struct
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from dataset_serialization._errors import parsing
from dataset_serialization._io import file_io
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.published import folder as folders
from dataset_serialization._store.published import index, records
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.records import DIGEST_BYTES, NO_GRAPH, Extent

MOST_CLIENTS = 5000
FULL_BYTES = 128 * 2**20
_MOST_ID_BYTES = 16 * 2**20
_CLIENT = struct.Struct(f"<{records.RECORD_BYTES}sL")  # In a receipt: a record, and the size of the id that follows.


class NewFile:
    """A file that waits on the local disk until it is whole, since its name is the digest of its bytes."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._digest = hashlib.sha256()
        self.size = 0
        self.append([folder.salt])

    def append(self, chunks: Iterable[Buffer]) -> Extent:
        """Appends the chunks, and returns their extent. After a failure, nothing points to what was written."""
        start, checker = self.size, records.Checker()
        for chunk in checker.passing(chunks):
            self._spool.write(chunk)
            self._digest.update(chunk)
            self.size += len(chunk)
        return Extent(start, self.size - start, checker.result())

    def upload(self, kind: str) -> bytes:
        """Writes the file to the folder, and returns its digest."""
        digest = self._digest.digest()[:DIGEST_BYTES]
        self._spool.seek(0)
        chunks = iter(lambda: self._spool.read(file_io.CHUNK_BYTES), b"")
        self._folder.write(folders.name_of(kind, digest), chunks, self.size)
        return digest

    def close(self) -> None:
        self._spool.close()


class Receipt(NamedTuple):
    """A shard's own index.

    Attributes:
        element_spec: of its clients, as JSON.
        graphs: the SHA-256 of the graph at each place.
        clients: each one's encoded id and record.
    """

    shard: bytes
    size: int
    element_spec: Any
    graphs: dict[bytes, bytes]
    clients: list[tuple[bytes, bytes]]

    def encode(self) -> bytes:
        graphs = {place.hex(): digest.hex() for place, digest in self.graphs.items()}
        header = json.dumps([self.shard.hex(), self.size, self.element_spec, graphs]).encode()
        clients = (_CLIENT.pack(record, len(client_id)) + client_id for client_id, record in self.clients)
        return zlib_ng.compress(b"".join([header, b"\n", *clients]))

    @classmethod
    def decode(cls, packed: bytes) -> "Receipt":
        with parsing("a shard's receipt"):
            data = records.inflate(packed, records.MAX_DOCUMENT_BYTES)
            position, clients = data.index(b"\n") + 1, []
            shard, size, element_spec, graphs = json.loads(data[:position])
            while position < len(data):
                record, id_size = _CLIENT.unpack_from(data, position)
                position += _CLIENT.size + id_size
                clients.append((data[position - id_size : position], record))
            graphs = {bytes.fromhex(place): bytes.fromhex(digest) for place, digest in graphs.items()}
            return cls(records.from_hex(shard, DIGEST_BYTES), records.whole_number(size), element_spec, graphs, clients)


class ShardWriter:
    """Writes one shard after another.

    Attributes:
        element_spec: for the receipts.
    """

    def __init__(self, folder: Folder, element_spec: Any) -> None:
        self._folder, self.element_spec = folder, element_spec
        self._file: NewFile | None = None
        self._graphs: dict[bytes, Extent] = {}  # By SHA-256.
        self._clients: list[tuple[bytes, Extent, bytes | None, Facts]] = []
        self._id_bytes = 0
        self._last_graph: tuple[bytes, bytes | None] = b"", None

    def add(self, client_id: str, client: Stored) -> list[Receipt]:
        """Adds a client. If that fills the shard, it uploads the shard and returns its receipt."""
        encoded = index.check_id(arguments.encode(client_id))
        file = self._file = self._file or NewFile(self._folder)
        if client.graph != self._last_graph[0]:
            self._last_graph = client.graph, hashlib.sha256(client.graph).digest() if client.graph else None
        graph = self._last_graph[1]
        if graph is not None and graph not in self._graphs:
            self._graphs[graph] = file.append([client.graph])
        self._clients.append((encoded, file.append(client.buffers()), graph, client.facts))
        self._id_bytes += len(encoded)
        is_full = len(self._clients) == MOST_CLIENTS or file.size >= FULL_BYTES or self._id_bytes >= _MOST_ID_BYTES
        return self.flush() if is_full else []

    def flush(self) -> list[Receipt]:
        """Uploads the clients that wait, and returns their receipt if there are any."""
        try:
            if self._file is None or not self._clients:
                return []
            shard = self._file.upload(folders.SHARD)
            places = {graph: shard + extent.packed() for graph, extent in self._graphs.items()}
            clients = [
                (client_id, records.record(shard + data.packed(), places[graph] if graph else NO_GRAPH, facts))
                for client_id, data, graph, facts in self._clients
            ]
            graphs = {place: graph for graph, place in places.items()}
            return [Receipt(shard, self._file.size, self.element_spec, graphs, clients)]
        finally:
            self.close()

    def close(self) -> None:
        """Drops the clients that wait."""
        if self._file is not None:
            self._file.close()
        self._file, self._graphs, self._clients, self._id_bytes = None, {}, [], 0
