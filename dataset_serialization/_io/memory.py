"""Provides memory that TensorFlow can use without a copy: aligned arrays and memory-mapped files."""

import dataclasses
import mmap
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

ALIGNMENT = 64  # TensorFlow accepts a misaligned buffer, and a later op aborts the process.
SPARE_BYTES = 256  # Mapped strings are read in blocks of this size, so this much of the file must follow them.
SPOOL_START = 128  # Where the data starts in a spool's own file.
_HUGE_PAGE_BYTES = 2**21  # Linux may map so much of a file around a byte that is read.


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned_buffer(size: int) -> np.ndarray:
    """Returns `size` uninitialized bytes whose address is a multiple of `ALIGNMENT`."""
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(spare) % ALIGNMENT
    return spare[start : start + size]


@dataclasses.dataclass(frozen=True)
class Spooled:
    """Describes the data that a spool wrote to a temporary file of its own, from `SPOOL_START` on.

    `_rows/spooling.py` explains spools.
    """

    name: Any
    size: int
    crc: int


class FileMap(mmap.mmap):
    """A read-only memory map of a whole file. Processes share its pages, which do not count as private memory."""

    spooled: Spooled | None = None

    @classmethod
    def of(cls, file: IO[bytes]) -> "FileMap":
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ)

    def position_of(self, array: np.ndarray) -> int:
        """Returns the offset in the file of an array that is a view of this map."""
        return address_of(array) - address_of(np.frombuffer(self, np.uint8))

    def forget(self, start: int, stop: int) -> None:
        """Drops a range of the file from this process's resident memory. Its pages stay in the system's cache."""
        # Reading the range may have brought back the end of the one before it.
        start = max(0, start - start % mmap.PAGESIZE - _HUGE_PAGE_BYTES)
        self.madvise(mmap.MADV_DONTNEED, start, stop - start)


def map_behind(array: Any) -> FileMap | None:
    """Returns the `FileMap` that an array or a memoryview is a view of, or None."""
    owner: Any = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, FileMap) else None


def spool_behind(data: Any) -> Spooled | None:
    """Returns the description of a spool's file if the buffer is all of that file's data, and otherwise None."""
    mapped = map_behind(data)
    is_whole = mapped is not None and mapped.spooled is not None and mapped.spooled.size == len(data)
    return mapped.spooled if is_whole else None  # type: ignore[union-attr]


def contents_of(file: IO[bytes]) -> memoryview:
    """Returns a file's bytes as a memory map. A file that has no size, such as a pipe, is read instead."""
    return memoryview(FileMap.of(file) if os.fstat(file.fileno()).st_size else file.read())


def chunks_of(data: np.ndarray, size: int) -> Iterator[memoryview]:
    """Yields a vector of bytes in chunks of `size`. If it is mapped, only the current chunk stays resident."""
    mapped = map_behind(data)
    first = 0 if mapped is None else mapped.position_of(data)
    for start in range(0, len(data), size):
        chunk = data[start : start + size]
        yield chunk.data
        if mapped is not None:
            mapped.forget(first + start, first + start + len(chunk))
