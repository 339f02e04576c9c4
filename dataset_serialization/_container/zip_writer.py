"""Writes a zip as a stream of buffers.

`zipfile` copies each member and has a slow CRC, which together cost more than all the rest of a write.
"""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Iterator

from zlib_ng import zlib_ng

from dataset_serialization._container import limits
from dataset_serialization._errors import SerializationError, SizeLimitError
from dataset_serialization._io import memory
from dataset_serialization._io.file_io import Buffer, slices

STORED, DEFLATED = 0, 8
LOCAL_HEADER = struct.Struct("<4s5H3L2H")
LOCAL_SIGNATURE = b"PK\x03\x04"
_CENTRAL_HEADER = struct.Struct("<4s6H3L5H2L")
_PADDING, _PADDING_ID = struct.Struct("<3H"), 0xD935  # The extra field that Android's zipalign pads with.
_SIZES_FOLLOW = 0x08
_FIRST_DAY = 0x21  # 1980-01-01, so that the bytes do not depend on the clock.
_UNIX, _REGULAR_FILE = 3 << 8, 0o100644 << 16
_MAX_32, _MAX_16 = 0xFFFFFFFF, 0xFFFF
_LARGE = 2**31  # From here on a member has 64-bit sizes.


@dataclasses.dataclass
class Member:
    """A name and `size` bytes.

    Attributes:
        data: a buffer, or a function that yields buffers. That is called twice if the checksum has to come first.
        is_aligned: whether the data, unless it is deflated, starts at a multiple of `memory.ALIGNMENT`.
        crc: the checksum, where it is known.
    """

    name: str
    data: Buffer | Callable[[], Iterable[Buffer]]
    size: int
    is_aligned: bool = False
    crc: int | None = None

    def chunks(self) -> Iterable[Buffer]:
        return self.data() if callable(self.data) else slices(self.data)


def member(name: str, data: Buffer) -> Member:
    """Returns a member whose data is at hand."""
    return Member(name, data, len(data))


def _checksum(item: Member) -> int:
    """Returns a member's CRC, which it computes only if that is not known."""
    if item.crc is not None:
        return item.crc
    if not callable(item.data) and (spooled := memory.spool_behind(item.data)):
        return spooled.crc
    crc = 0
    for chunk in item.chunks():
        crc = zlib_ng.crc32(chunk, crc)
    return crc


def deflated(chunk: Buffer, expanded: int, written: int) -> bytes:
    """Compresses a chunk by itself, and not at all if the reader's limit on expansion would be passed.

    `expanded` counts the data up to the chunk's end, and `written` the output before it.
    """
    for level in (zlib_ng.Z_DEFAULT_COMPRESSION, zlib_ng.Z_NO_COMPRESSION):
        compressor = zlib_ng.compressobj(level, wbits=-zlib_ng.MAX_WBITS)
        packed = compressor.compress(chunk) + compressor.flush(zlib_ng.Z_SYNC_FLUSH)
        if expanded <= limits.max_expanded_bytes(written + len(packed)):
            break
    return packed


def write(members: Iterable[Member], deflate: bool) -> Iterator[Buffer]:
    """Yields the bytes of a zip of the members. The data of a stored member is passed on, and not copied."""
    return _Writer(deflate).write(members)


class _Writer:
    """Keeps the position and the directory of a zip while it is written."""

    def __init__(self, deflate: bool) -> None:
        self._method = DEFLATED if deflate else STORED
        self._offset = self._expanded = 0
        self._directory: list[bytes] = []

    def write(self, members: Iterable[Member]) -> Iterator[Buffer]:
        for item in members:
            for chunk in self._member(item):
                self._offset += len(chunk)
                yield chunk
        yield self._ending()

    def _member(self, item: Member) -> Iterator[Buffer]:
        return self._deflated(item) if self._method == DEFLATED else self._stored(item)

    def _stored(self, item: Member) -> Iterator[Buffer]:
        """Yields an uncompressed member. Its header has the checksum and the size, which streaming readers need."""
        name, start, crc = item.name.encode("ascii"), self._offset, _checksum(item)
        yield self._local_header(name, 0, crc, item.size, item.size >= _LARGE, item.is_aligned)
        if callable(item.data):
            written = 0
            for chunk in item.data():
                written = zlib_ng.crc32(chunk, written)
                yield chunk
            if written != crc:
                raise SerializationError(f"The source of {item.name!r} changed as it was written. Write it again.")
        else:
            yield item.data
        self._directory.append(self._central_header(name, 0, crc, (item.size, item.size, start)))

    def _deflated(self, item: Member) -> Iterator[Buffer]:
        """Yields a compressed member, whose checksum and sizes follow its data."""
        name, start, crc = item.name.encode("ascii"), self._offset, 0
        yield self._local_header(name, _SIZES_FOLLOW, 0, 0, item.size > _MAX_32, is_aligned=False)
        first = self._offset
        for chunk in item.chunks():
            crc = zlib_ng.crc32(chunk, crc)
            self._expanded += len(chunk)
            yield deflated(chunk, self._expanded, self._offset)
        yield zlib_ng.compress(b"", wbits=-zlib_ng.MAX_WBITS)
        packed = self._offset - first
        # Java tells the two forms apart by the sizes that it has counted.
        yield struct.pack(
            "<4sL2Q" if max(packed, item.size) > _MAX_32 else "<4s3L", b"PK\x07\x08", crc, packed, item.size
        )
        self._directory.append(self._central_header(name, _SIZES_FOLLOW, crc, (item.size, packed, start)))

    def _local_header(self, name: bytes, flags: int, crc: int, size: int, large: bool, is_aligned: bool) -> bytes:
        """Returns the header before a member's data, padded if that data has to be aligned."""
        extra = struct.pack("<2H2Q", 1, 16, size, size) if large else b""
        if is_aligned:
            end = self._offset + LOCAL_HEADER.size + len(name) + len(extra) + _PADDING.size
            # The first member starts where a spool's data does, so that the spool's file can become the blob.
            zeros = -end % (memory.ALIGNMENT if self._offset else memory.SPOOL_START)
            extra += _PADDING.pack(_PADDING_ID, 2 + zeros, memory.ALIGNMENT) + bytes(zeros)
        size = _MAX_32 if large else size
        fields = (45 if large else 20, flags, self._method, 0, _FIRST_DAY, crc, size, size, len(name), len(extra))
        return LOCAL_HEADER.pack(LOCAL_SIGNATURE, *fields) + name + extra

    def _central_header(self, name: bytes, flags: int, crc: int, numbers: tuple[int, int, int]) -> bytes:
        """Returns a member's entry in the directory. `numbers` are its size, its packed size and its start."""
        large = max(numbers) >= _LARGE
        extra = struct.pack("<2H3Q", 1, 24, *numbers) if large else b""
        size, packed, start = (_MAX_32,) * 3 if large else numbers
        version = 45 if large else 20
        fields = (
            _UNIX | version,
            version,
            flags,
            self._method,
            0,
            _FIRST_DAY,
            crc,
            packed,
            size,
            len(name),
            len(extra),
        )
        return _CENTRAL_HEADER.pack(b"PK\x01\x02", *fields, 0, 0, 0, _REGULAR_FILE, start) + name + extra

    def _ending(self) -> bytes:
        """Returns the directory and the records that end the zip."""
        ending, count, start = b"".join(self._directory), len(self._directory), self._offset
        size = len(ending)
        limits.check_directory(size, count, SizeLimitError)
        if count >= _MAX_16 or start + size >= _LARGE:
            ending += struct.pack("<4sQ2H2L4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start)
            ending += struct.pack("<4sLQL", b"PK\x06\x07", 0, start + size, 1)
            count, size, start = _MAX_16, _MAX_32, _MAX_32
        return ending + struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, count, count, size, start, 0)
