"""Encodes and checks the small records by which the parts of a published store point to each other.

An *extent* is a run of bytes in a file. A *place* is a shard's digest and an extent in that shard. A client's *record*
is the place of its data, the place of its graph, and its facts. The *root* leads to all the rest.
"""

import dataclasses
import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from dataset_serialization._errors import CorruptDataError, SerializationError, SizeLimitError, parsing
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._store.core.stored import Facts

DIGEST_BYTES = 16  # A file is named by this much of its SHA-256.
EXTENT = struct.Struct("<QQ8s")
PLACE_BYTES = DIGEST_BYTES + EXTENT.size  # A shard's digest, then an extent in that shard.
NO_GRAPH = bytes(PLACE_BYTES)
_FACTS = struct.Struct("<q??")
RECORD_BYTES = 2 * PLACE_BYTES + _FACTS.size  # The place of a client's data, that of its graph, then its facts.
MAX_DOCUMENT_BYTES = 2**29


FORMAT_VERSION = 2
MAX_ROOT_BYTES = 2**16
_EXTENTS = ("top", "element_spec", "metadata", "rounds", "shards")
_NUMBERS = ("size", "clients", "height")


class Extent(NamedTuple):
    """A run of bytes in a file."""

    start: int
    size: int
    check: bytes

    def packed(self) -> bytes:
        return EXTENT.pack(*self)

    @classmethod
    def unpack(cls, data: bytes, position: int = 0) -> "Extent":
        return cls(*EXTENT.unpack_from(data, position))

    @classmethod
    def from_hex(cls, text: str) -> "Extent":
        return cls.unpack(from_hex(text, EXTENT.size))


class Checker:
    """Computes an extent's check: the CRC-32 of all but the last four bytes, and then those four.

    A client's bytes end with their own CRC-32, which makes that of the whole the same for every client.
    """

    def __init__(self) -> None:
        self._crc, self._last = 0, b""

    def passing(self, chunks: Iterable[Buffer]) -> Iterator[Buffer]:
        """Yields the chunks, and adds each to the check."""
        for chunk in chunks:
            view = memoryview(chunk if len(chunk) >= 4 else self._last + bytes(chunk))
            before = self._last if len(chunk) >= 4 else b""
            self._crc, self._last = zlib_ng.crc32(view[:-4], zlib_ng.crc32(before, self._crc)), bytes(view[-4:])
            yield chunk

    def result(self) -> bytes:
        return self._crc.to_bytes(4, "little") + self._last.ljust(4, b"\0")


def check_of(data: bytes) -> bytes:
    """Returns what a `Checker` gives for these bytes."""
    return zlib_ng.crc32(memoryview(data)[:-4]).to_bytes(4, "little") + data[-4:].ljust(4, b"\0")


def record(data_place: bytes, graph_place: bytes, facts: Facts) -> bytes:
    """Returns a client's record."""
    return data_place + graph_place + _FACTS.pack(*facts)


def data_place(packed: bytes) -> bytes:
    return packed[:PLACE_BYTES]


def graph_place(packed: bytes) -> bytes:
    return packed[PLACE_BYTES : 2 * PLACE_BYTES]


def with_graph_at(packed: bytes, place: bytes) -> bytes:
    """Returns the record with another place for its graph."""
    return packed[:PLACE_BYTES] + place + packed[2 * PLACE_BYTES :]


def shards_of(packed: bytes) -> list[bytes]:
    """Returns the digests of the shards that a record points to."""
    return [place[:DIGEST_BYTES] for place in (data_place(packed), graph_place(packed)) if place != NO_GRAPH]


def facts(packed: bytes) -> Facts:
    """Returns the facts in a record."""
    found = Facts(*_FACTS.unpack_from(packed, 2 * PLACE_BYTES))
    if found.cardinality < -2:
        raise damaged("a client's number of elements is negative")
    return found


def from_hex(text: str, size: int) -> bytes:
    """Returns the bytes of a hex string, which must be `size` bytes long."""
    data = bytes.fromhex(text)
    if len(data) != size:
        raise ValueError(f"{len(data)} bytes stand where {size} belong")
    return data


def whole_number(value: Any) -> int:
    """Returns a count from JSON, or raises `ValueError`."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.50} is not a count")
    return value


def inflate(data: bytes, limit: int) -> bytes:
    """Returns compressed data expanded, or raises `ValueError` if that passes the limit."""
    inflater = zlib_ng.decompressobj()
    expanded = inflater.decompress(data, limit + 1)
    if len(expanded) > limit or not inflater.eof or inflater.unused_data:
        raise ValueError(f"it is cut short, or expands to more than {limit:,} bytes")
    return expanded


def pack_document(value: Any) -> bytes:
    """Returns a value as compressed JSON."""
    text = json.dumps(value, separators=(",", ":")).encode()
    if len(text) > MAX_DOCUMENT_BYTES:
        raise SizeLimitError(f"A pinned round or a list of a published store passes {MAX_DOCUMENT_BYTES:,} bytes.")
    return zlib_ng.compress(text)


def unpack_document(data: bytes) -> Any:
    """Returns the value that `pack_document` was given."""
    return json.loads(inflate(data, MAX_DOCUMENT_BYTES))


def damaged(problem: str) -> CorruptDataError:
    """Returns the error for a published store with that problem."""
    return CorruptDataError(f"The published store is damaged: {problem}. Publish it again.")


class PinRecords(NamedTuple):
    """A pinned round, as the index file holds it.

    Attributes:
        clients: each client's encoded id and record.
        steps: the records of the steps.
        seed: that of the cohort, if it has one.
    """

    clients: list[tuple[bytes, bytes]]
    steps: list[bytes]
    seed: int | None

    def to_json(self) -> Any:
        clients = [[client_id.hex(), record.hex()] for client_id, record in self.clients]
        return {"clients": clients, "steps": [step.hex() for step in self.steps], "seed": self.seed}

    @classmethod
    def from_json(cls, node: Any) -> "PinRecords":
        clients = [(bytes.fromhex(name), _record_from_hex(record)) for name, record in node["clients"]]
        if len(dict(clients)) != len(clients) or type(node["seed"]) not in (int, type(None)):
            raise ValueError("a round repeats a client, or its seed is no integer")
        return cls(clients, list(map(_record_from_hex, node["steps"])), node["seed"])


def _record_from_hex(text: str) -> bytes:
    return from_hex(text, RECORD_BYTES)


@dataclasses.dataclass(frozen=True)
class Root:
    """The one file that is ever replaced. It names one whole version of the store, and its extents lie in the index.

    Attributes:
        index: that file's digest.
        size: of that file and the shards.
        height: how many levels of pages lie below the page `top`.
    """

    index: bytes
    size: int
    clients: int
    height: int
    top: Extent
    element_spec: Extent
    metadata: Extent
    rounds: Extent
    shards: Extent
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        fields = {"format_version": self.format_version, "index": self.index.hex()}
        fields |= {name: getattr(self, name) for name in _NUMBERS}
        fields |= {name: getattr(self, name).packed().hex() for name in _EXTENTS}
        return signed(json.dumps(fields).encode())


def signed(line: bytes) -> bytes:
    """Returns a root's line of JSON, followed by its SHA-256."""
    return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


def is_signed(data: bytes) -> bool:
    """Returns whether a root matches its SHA-256."""
    return signed(data.partition(b"\n")[0]) == data


def parse_root(data: bytes) -> Root:
    """Returns the root that `Root.encode` wrote, or refuses one that is damaged or too new."""
    if not is_signed(data):
        raise damaged("its root does not match its SHA-256")
    with parsing("the published store's root"):
        fields = json.loads(data.partition(b"\n")[0])
        if (version := whole_number(fields["format_version"])) > FORMAT_VERSION:
            raise SerializationError(
                f"The published store has format version {version}, which is newer than version {FORMAT_VERSION}, "
                "the newest that this release reads. Upgrade dataset_serialization."
            )
        numbers = (whole_number(fields[name]) for name in _NUMBERS)
        extents = (Extent.from_hex(fields[name]) for name in _EXTENTS)
        index = from_hex(fields["index"], DIGEST_BYTES)
        return dataclasses.replace(Root(index, *numbers, *extents), format_version=version)  # type: ignore[arg-type]
