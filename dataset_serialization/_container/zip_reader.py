"""Reads the members of a zip, each checked against its CRC. `zipfile` parses the directory."""

import errno
import os
import struct
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from dataset_serialization import _misuse
from dataset_serialization._container import limits
from dataset_serialization._container.zip_writer import DEFLATED, LOCAL_HEADER, LOCAL_SIGNATURE, STORED
from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._io import memory
from dataset_serialization._io.file_io import Buffer

_CHUNK_BYTES = 2**19  # The checksum then finds the bytes in the processor's cache.
_ENCRYPTED = 0x01
_END, _END_SIGNATURE, _LONGEST_COMMENT = struct.Struct("<4s16xH"), b"PK\x05\x06", 0xFFFF
_SQLITE_SIGNATURE = b"SQLite format 3\0"
_GRAPH = "saved_model.pb"  # Every blob has it.


class _Source:
    """A buffer or a binary file, as the file that `zipfile` wants.

    Attributes:
        failure: what the file raised. `zipfile` would report it as damage.
    """

    def __init__(self, data: Any) -> None:
        self._file = self._view = None
        self.failure: OSError | None = None
        self._position = 0
        if isinstance(data, (bytes, bytearray, memoryview)):
            view = memoryview(data)
            self._view = (view if view.c_contiguous and view.nbytes else memoryview(view.tobytes())).cast("B")
            self.size = len(self._view)
        else:
            self._file = data
            data.seek(0, os.SEEK_END)
            self.size = data.tell()

    def at(self, start: int, size: int) -> Buffer:
        """Returns `size` bytes from `start` on. Those of a buffer are a view."""
        if not 0 <= start <= start + size <= self.size:
            raise CorruptDataError("The blob is cut short, or its zip directory is damaged.")
        if self._view is not None:
            return self._view[start : start + size]
        try:
            self._file.seek(start)  # type: ignore[union-attr]
            data = self._file.read(size) if size else b""  # type: ignore[union-attr]
        except OSError as error:
            self.failure = error
            raise
        if len(data) != size:
            raise OSError(errno.EIO, "The file ended early: it was changed, or the transfer broke. Try again")
        return data

    @property
    def is_buffer(self) -> bool:
        return self._view is not None

    def end_at_the_zip(self) -> None:
        """Leaves out zeros after the zip, with which a tape or a block device pads it. Nothing else may follow."""
        used, step = self.size, 2**10
        while used and not (tail := bytes(self.at(max(0, used - step), min(used, step))).rstrip(b"\0")):
            used, step = max(0, used - step), _CHUNK_BYTES
        used = max(0, used - step) + len(tail) if used else 0
        for reach in (_END.size, _END.size + _LONGEST_COMMENT):
            start = max(0, used - reach)
            tail = bytes(self.at(start, min(self.size, used + _END.size) - start))
            at = tail.rfind(_END_SIGNATURE, 0, max(0, len(tail) - _END.size + len(_END_SIGNATURE)))
            if at >= 0 and used <= (end := start + at + _END.size + _END.unpack_from(tail, at)[1]) <= self.size:
                self.size = end
                return
        raise CorruptDataError("The blob is damaged: it is cut short, or other bytes follow its zip.")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = max(0, offset + (0, self._position, self.size)[whence])

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        size = left if size < 0 else min(size, left)
        # The one long read is that of the directory. Refuse it before `zipfile` spends seconds on it.
        limits.check_directory(size, 0)
        data = bytes(self.at(min(self._position, self.size), size))
        limits.check_directory(size, data.count(b"PK\x01\x02"))
        self._position += size
        return data


def _listing(source: _Source) -> list[zipfile.ZipInfo]:
    """Returns the entries of a zip's directory, after checking that the source is exactly one zip."""
    beginning = bytes(source.at(0, min(source.size, len(_SQLITE_SIGNATURE))))
    if beginning == _SQLITE_SIGNATURE:
        raise CorruptDataError("This is not a blob but an SQLite file. If it is a store, open it with ClientStore.")
    if beginning.startswith(_misuse.PARQUET_START):
        raise CorruptDataError(f"This is not a blob but a Parquet file. {_misuse.FOR_PARQUET}")
    if not beginning.startswith((LOCAL_SIGNATURE, _END_SIGNATURE)):
        raise CorruptDataError("Cannot read the blob, which is damaged or is not a zip: it does not start as one does.")
    source.end_at_the_zip()
    try:
        with parsing("the blob, which is damaged or is not a zip"):
            listed = zipfile.ZipFile(source).infolist()  # type: ignore[call-overload]
    except CorruptDataError as error:
        raise source.failure or error from error.__cause__
    # `zipfile` would take the last zip in the file, which may be one inside a blob that was cut short.
    if min((info.header_offset for info in listed), default=0) != 0:
        raise CorruptDataError("The blob is damaged: it is cut short, or is two zips in one file.")
    return listed


def _top_folder(names: Collection[str]) -> str:
    """Returns the folder that a file manager put around the members when it zipped them again, or nothing."""
    folders = (
        [name.removesuffix(_GRAPH) for name in names if name.endswith(f"/{_GRAPH}")] if _GRAPH not in names else []
    )
    return folders[0] if len(folders) == 1 else ""


class Archive:
    """A zip that is open for reading, from a buffer or a binary file.

    Attributes:
        size: the size of the zip.
        members: the entries of its directory, by name.
    """

    def __init__(self, data: Any) -> None:
        self._source = _Source(data)
        self.size = self._source.size
        listed = _listing(self._source)
        self.members: dict[str, zipfile.ZipInfo] = {info.filename: info for info in listed}
        if len(self.members) != len(listed):
            raise CorruptDataError("The blob has two members with one name.")
        if top := _top_folder(self.members):
            self.members = {name[len(top) :]: info for name, info in self.members.items() if name.startswith(top)}
        limits.check(
            "bytes once expanded", sum(info.file_size for info in listed), limits.max_expanded_bytes(self.size)
        )
        self._unchecked = dict.fromkeys(self.members)  # In the file's order, which suits reading ahead.

    def size_of(self, name: str) -> int:
        """Returns the size of a member, or raises `CorruptDataError` if there is none of that name."""
        if name not in self.members:
            raise CorruptDataError(f"The blob lacks its member {name!r}: it is damaged, or is not a dataset.")
        return self.members[name].file_size

    def read(self, name: str, limit: int) -> bytes:
        """Returns the checked contents of a member that may have at most `limit` bytes."""
        limits.check(f"bytes in {name}", self.size_of(name), limit)
        return b"".join(self.chunks(name))

    def read_aligned(self, name: str, verify: bool = True) -> np.ndarray:
        """Returns a copy of a member, in memory that TensorFlow can adopt."""
        buffer = memory.aligned_buffer(self.size_of(name))
        view, start = buffer.data, 0
        for chunk in self.chunks(name, verify):
            view[start : start + len(chunk)] = chunk
            start += len(chunk)
        return buffer

    def view(self, name: str, verify: bool) -> np.ndarray | None:
        """Returns a member's bytes where they lie. None if it is compressed, or the archive is not a buffer."""
        size, info = self.size_of(name), self.members[name]
        if info.compress_type != STORED or not self._source.is_buffer:
            return None
        if info.compress_size != size:
            raise _damaged(name, "has sizes that do not agree")
        for _ in self.chunks(name) if verify else ():
            pass
        return np.frombuffer(self._source.at(self.start_of(name), size), np.uint8)

    def check_the_rest(self, skipping: tuple[str, ...] = ()) -> None:
        """Checks each member that has not been read, but for those whose names start with one of `skipping`."""
        for name in [name for name in self._unchecked if not name.startswith(skipping)]:
            for _ in self.chunks(name):
                pass

    def chunks(self, name: str, verify: bool = True) -> Iterator[Buffer]:
        """Yields a member's contents. It is sound only if the iterator ends without an error."""
        left, crc = self.size_of(name), 0
        info = self.members[name]
        packed = self._packed(name)
        for chunk in packed if info.compress_type == STORED else _inflate(packed, name):
            left -= len(chunk)
            if left < 0:
                break
            crc = zlib_ng.crc32(chunk, crc) if verify else info.CRC
            yield chunk
        if left or crc != info.CRC:
            raise _damaged(name, "does not match its checksum")
        self._unchecked.pop(name, None)

    def _packed(self, name: str) -> Iterator[Buffer]:
        """Yields a member's bytes as they lie in the zip, compressed or not."""
        start, size = self.start_of(name), self.members[name].compress_size
        if self._source.is_buffer and size > _CHUNK_BYTES:
            return memory.chunks_of(np.frombuffer(self._source.at(start, size), np.uint8), _CHUNK_BYTES)
        return (self._source.at(start + at, min(_CHUNK_BYTES, size - at)) for at in range(0, size, _CHUNK_BYTES))

    def start_of(self, name: str) -> int:
        """Returns where a member's data is in the file."""
        info = self.members[name]
        if info.compress_type not in (STORED, DEFLATED) or info.flag_bits & _ENCRYPTED:
            raise _damaged(info.filename, "is encrypted, or compressed with another method than deflate")
        # Members that overlap could otherwise make the reader go through the same bytes again and again.
        if info.compress_size > 2 * info.file_size + 1024:
            raise _damaged(info.filename, "has sizes that do not agree")
        signature, *_, name_size, extra_size = LOCAL_HEADER.unpack(
            self._source.at(info.header_offset, LOCAL_HEADER.size)
        )
        if signature != LOCAL_SIGNATURE:
            raise _damaged(info.filename, "has no header")
        return info.header_offset + LOCAL_HEADER.size + name_size + extra_size


def _inflate(packed: Iterator[Buffer], name: str) -> Iterator[bytes]:
    """Yields deflated data expanded, in chunks of bounded size."""
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    try:
        for chunk in packed:
            while chunk and not inflater.eof:
                yield inflater.decompress(chunk, _CHUNK_BYTES)
                chunk = inflater.unconsumed_tail
        yield inflater.flush()
    except zlib_ng.error as error:  # type: ignore[misc]
        raise _damaged(name, f"does not decompress ({error})") from error


def _damaged(name: str, problem: str) -> CorruptDataError:
    return CorruptDataError(f"The blob is damaged: its member {name!r} {problem}. Fetch or write it again.")
