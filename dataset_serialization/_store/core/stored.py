"""Packs and unpacks a client's stored form, which any process can do with no database. See docs/formats/store.md.

A stored form is two runs of bytes. The *graph* is what many clients share: a JSON header and, for a pipeline, its ops.
The *data* is one client's own, and ends with a checksum of both.
"""

import functools
import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from dataset_serialization._container import limits, notes, zip_writer
from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._io import file_io, memory
from dataset_serialization._io.file_io import Buffer

# The values of `kind` in a graph's header.
ROWS, PIPELINE, PREPROCESSING, SPLIT, CONDITIONS = "rows", "pipeline", "preprocessing", "split", "conditions"

_ENDING = struct.Struct("<LL")  # The size of the index, and the CRC-32 of the graph and all that comes before it.
_DEFLATED = 2**32 - 1  # In the place of that size.


class Facts(NamedTuple):
    """What a store knows of a client without reading it."""

    cardinality: int
    reads_outside_files: bool = False
    draws_unseeded: bool = False


class Stored(NamedTuple):
    """The bytes of a client, or of a step of a view.

    Attributes:
        graph: all that clients which differ only in their data have in common. If it is empty, `data` is a blob.
        data: the client's own bytes. On the way in, it may be an iterator of buffers that is read once.
    """

    graph: bytes
    data: Any
    facts: Facts

    def buffers(self) -> Iterator[Buffer]:
        """Returns the data as an iterator of buffers."""
        return self.data if isinstance(self.data, Iterator) else iter([self.data])

    def joined(self) -> "Stored":
        """Returns a copy whose data is `bytes`, so that it pickles."""
        return self._replace(data=b"".join(self.buffers()))


def checksum(client: Stored) -> bytes:
    """Returns a CRC-32 that covers all of a client that was read. Any form but a whole blob ends with one."""
    return bytes(client.data[-4:]) if client.graph else zlib_ng.crc32(client.data).to_bytes(4, "little")


def make_graph(header: dict[str, Any], parts: Sequence[Buffer] = ()) -> bytes:
    """Returns the bytes of a graph with this header and these parts."""
    return b"".join(pack(b"", [[part] for part in parts], header))


@functools.lru_cache(maxsize=16)
def open_graph(graph: bytes) -> tuple[dict[str, Any], list[memoryview]]:
    """Returns what `make_graph` was given. Callers share the header, so none may change it."""
    header, parts = unpack(b"", graph)
    if not isinstance(header, dict) or header.get("kind") not in (ROWS, PIPELINE, PREPROCESSING, SPLIT, CONDITIONS):
        raise CorruptDataError("The store is damaged: a graph is of no known kind.")
    return header, parts


def pack(
    graph: bytes, parts: Iterable[Iterable[Buffer]], header: Any = None, deflate: bool = False
) -> Iterator[Buffer]:
    """Yields the `data` that holds some JSON and some runs of bytes, each of which is given in pieces."""
    pieces = _laid_out(parts, header)
    crc = _crc_of(graph)
    for piece in _deflated(pieces) if deflate else pieces:
        crc = zlib_ng.crc32(piece, crc)
        yield piece
    yield crc.to_bytes(4, "little")


def pack_one(graph: bytes, pieces: Sequence[Buffer]) -> bytes:
    """Returns what `pack` gives for one part and no header. It is several times faster for a small client."""
    crc = _crc_of(graph)
    for piece in pieces:
        crc = zlib_ng.crc32(piece, crc)
    return b"".join([*pieces, _ENDING.pack(0, zlib_ng.crc32(bytes(4), crc))])


def _laid_out(parts: Iterable[Iterable[Buffer]], header: Any) -> Iterator[Buffer]:
    """Yields the parts, each aligned, and then the index that holds the header and their sizes."""
    sizes, position = [], 0
    for part in parts:
        yield bytes(-position % memory.ALIGNMENT)
        start = position = position + -position % memory.ALIGNMENT
        for piece in part:
            position += len(piece)
            yield piece
        sizes.append(position - start)
    index = b"" if header is None and len(sizes) == 1 else json.dumps([header, *sizes], separators=(",", ":")).encode()
    yield index + len(index).to_bytes(4, "little")


def _deflated(pieces: Iterator[Buffer]) -> Iterator[bytes]:
    """Yields the pieces compressed, and then their original size and the mark of compressed data."""
    packed_size = size = 0
    for chunk in (chunk for piece in pieces for chunk in file_io.slices(piece)):
        size += len(chunk)
        packed = zip_writer.deflated(chunk, size, packed_size)
        packed_size += len(packed)
        yield packed
    yield zlib_ng.compress(b"", wbits=-zlib_ng.MAX_WBITS) + struct.pack("<QL", size, _DEFLATED)


def unpack(graph: bytes, data: Buffer) -> tuple[Any, list[memoryview]]:
    """Checks the checksum, and returns the header and the parts. They are views of `data`, unless it is deflated."""
    view = memoryview(data)
    index_size, crc = _ENDING.unpack(view[-_ENDING.size :]) if len(view) >= _ENDING.size else (0, None)
    if zlib_ng.crc32(view[:-4], _crc_of(graph)) != crc:
        raise CorruptDataError("The data is damaged: it does not match its checksum. Write it again.")
    body = view[: -_ENDING.size]
    if not index_size:
        return None, [body]
    with parsing("the stored data"):
        if index_size == _DEFLATED:
            view = _inflated(body)
            body, index_size = view[:-4], int.from_bytes(view[-4:], "little")
            if not index_size:
                return None, [body]
        header, *sizes = json.loads(str(body[-index_size:], "ascii"))
        parts, position = [], 0
        for size in sizes:
            start = position + -position % memory.ALIGNMENT
            position = start + size
            parts.append(body[start:position])
        if position != len(body) - index_size or min(sizes, default=0) < 0:
            raise ValueError("its parts do not add up to its size")
    return header, parts


def _inflated(body: memoryview) -> memoryview:
    """Expands compressed data, within the limit on how far it may grow."""
    packed, size = body[:-8], int.from_bytes(body[-8:], "little")
    limits.check("bytes once expanded", size, limits.max_expanded_bytes(len(packed)))
    buffer, position = memory.aligned_buffer(size).data, 0
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    for chunk in file_io.slices(packed):
        rest: Buffer = chunk
        while not inflater.eof and (piece := inflater.decompress(rest, file_io.CHUNK_BYTES)):
            buffer[position : position + len(piece)] = piece
            position, rest = position + len(piece), inflater.unconsumed_tail
    if position != size:
        raise ValueError("it does not expand to its size")
    return buffer


@functools.lru_cache(maxsize=16)
def _crc_of(graph: bytes) -> int:
    return zlib_ng.crc32(graph)


def pack_metadata(metadata: Mapping[str, Any]) -> bytes:
    """Returns the user's notes on a store in the form that a blob holds them, with a checksum."""
    if metadata is None:
        raise TypeError("metadata must be a dict, not None.")
    return pack_one(b"", [notes.encode_metadata(metadata)])


def unpack_metadata(encoded: bytes) -> dict[str, Any]:
    """Returns the notes that `pack_metadata` was given. A store that has none holds no bytes."""
    return notes.decode(b"".join(unpack(b"", encoded)[1]), "the store's metadata") if encoded else {}
