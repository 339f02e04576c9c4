"""How one part of a published store points to another, and checks what it finds there."""

import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from dataset_serialization._errors import CorruptDataError, SizeLimitError
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._store.core.stored import Facts

DIGEST_BYTES = 16  # A file is named by this much of its SHA-256.
EXTENT = struct.Struct("<QQ8s")
PLACE_BYTES = DIGEST_BYTES + EXTENT.size  # A shard's digest, then an extent in that shard.
NO_GRAPH = bytes(PLACE_BYTES)
_FACTS = struct.Struct("<q??")
RECORD_BYTES = 2 * PLACE_BYTES + _FACTS.size  # The place of a client's data, that of its graph, then its facts.
MAX_DOCUMENT_BYTES = 2**29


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
    """The CRC-32 of all but the last four bytes, and then those four.

    A client's bytes end with their own CRC-32, which makes that of the whole the same for every client.
    """

    def __init__(self) -> None:
        self._crc, self._last = 0, b""

    def passing(self, chunks: Iterable[Buffer]) -> Iterator[Buffer]:
        for chunk in chunks:
            view = memoryview(chunk if len(chunk) >= 4 else self._last + bytes(chunk))
            before = self._last if len(chunk) >= 4 else b""
            self._crc, self._last = zlib_ng.crc32(view[:-4], zlib_ng.crc32(before, self._crc)), bytes(view[-4:])
            yield chunk

    def result(self) -> bytes:
        return self._crc.to_bytes(4, "little") + self._last.ljust(4, b"\0")


def check_of(data: bytes) -> bytes:
    """What a `Checker` gives."""
    return zlib_ng.crc32(memoryview(data)[:-4]).to_bytes(4, "little") + data[-4:].ljust(4, b"\0")


def record(data_place: bytes, graph_place: bytes, facts: Facts) -> bytes:
    return data_place + graph_place + _FACTS.pack(*facts)


def data_place(packed: bytes) -> bytes:
    return packed[:PLACE_BYTES]


def graph_place(packed: bytes) -> bytes:
    return packed[PLACE_BYTES : 2 * PLACE_BYTES]


def with_graph_at(packed: bytes, place: bytes) -> bytes:
    return packed[:PLACE_BYTES] + place + packed[2 * PLACE_BYTES :]


def shards_of(packed: bytes) -> list[bytes]:
    return [place[:DIGEST_BYTES] for place in (data_place(packed), graph_place(packed)) if place != NO_GRAPH]


def facts(packed: bytes) -> Facts:
    found = Facts(*_FACTS.unpack_from(packed, 2 * PLACE_BYTES))
    if found.cardinality < -2:
        raise damaged("a client's number of elements is negative")
    return found


def from_hex(text: str, size: int) -> bytes:
    data = bytes.fromhex(text)
    if len(data) != size:
        raise ValueError(f"{len(data)} bytes stand where {size} belong")
    return data


def whole_number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.50} is not a count")
    return value


def inflate(data: bytes, limit: int) -> bytes:
    inflater = zlib_ng.decompressobj()
    expanded = inflater.decompress(data, limit + 1)
    if len(expanded) > limit or not inflater.eof or inflater.unused_data:
        raise ValueError(f"it is cut short, or expands to more than {limit:,} bytes")
    return expanded


def pack_document(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    if len(text) > MAX_DOCUMENT_BYTES:
        raise SizeLimitError(f"A pinned round or a list of a published store passes {MAX_DOCUMENT_BYTES:,} bytes.")
    return zlib_ng.compress(text)


def unpack_document(data: bytes) -> Any:
    return json.loads(inflate(data, MAX_DOCUMENT_BYTES))


def damaged(problem: str) -> CorruptDataError:
    return CorruptDataError(f"The published store is damaged: {problem}. Publish it again.")
