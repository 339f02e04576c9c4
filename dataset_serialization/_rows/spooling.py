"""Collects several streams of bytes at once, in bounded memory.

A *spool* is a buffer that is only appended to. It stays in memory while it is small, and then moves to a temporary
file. A *spooler* owns the spools that share one memory budget.
"""

import os
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np
from zlib_ng import zlib_ng

from dataset_serialization._io import memory
from dataset_serialization._io.file_io import Buffer

OpenFile = Callable[[], IO[bytes]]  # Returns a new, buffered, empty file, as `tempfile.TemporaryFile` does.

MEMORY_BYTES = 16 * 2**20
_MOST_FILES = 32  # Further spools share one file, as a process can have only so many files open.


class Spooler:
    """Makes spools, and moves the largest to disk when together they hold more than `MEMORY_BYTES` in memory.

    With no `open_file`, they all stay in memory.
    """

    def __init__(self, open_file: OpenFile | None) -> None:
        self._open_file = open_file
        self._spools: weakref.WeakSet[Spool] = weakref.WeakSet()
        self._files: list[IO[bytes]] = []
        self._in_memory = 0
        self._shared: IO[bytes] | None = None
        self._sorted: memory.FileMap | None = None
        self._closer = weakref.finalize(self, _close, self._files)

    def new_spool(self) -> "Spool":
        spool = Spool(self)
        self._spools.add(spool)
        return spool

    def close(self) -> None:
        """Closes the temporary files, which frees their disk space. A finished spool stays readable through its map."""
        self._closer()

    def _new_file(self) -> IO[bytes]:
        self._files.append(self._open_file())  # type: ignore[misc]
        return self._files[-1]

    def _grew(self, size: int) -> None:
        """Counts `size` more bytes in memory. Over the budget, it moves spools to disk until half of it is free."""
        self._in_memory += size
        if self._open_file is None or self._in_memory <= MEMORY_BYTES:
            return
        for spool in sorted(self._spools, key=lambda spool: -len(spool._pending)):
            if self._in_memory <= MEMORY_BYTES // 2:
                return
            self._in_memory -= len(spool._pending)
            if len(self._files) < _MOST_FILES:
                spool._file = self._new_file()
                spool._file.seek(memory.SPOOL_START)
                spool._write(spool._pending)
            else:
                self._shared = self._shared or self._new_file()
                spool._pieces.append((self._shared.tell(), len(spool._pending)))
                self._shared.write(spool._pending)
            spool._pending = bytearray()

    def _sort_shared(self) -> memory.FileMap:
        """Copies the shared file, once, so that each spool's pieces lie together, and returns a map of the copy."""
        if self._sorted is None and self._shared is not None:
            self._shared.flush()
            file = self._new_file()
            for spool in (spool for spool in self._spools if spool._pieces):
                spool._start = file.seek(file.tell() + -file.tell() % memory.ALIGNMENT)
                file.writelines(os.pread(self._shared.fileno(), size, start) for start, size in spool._pieces)
                file.write(spool._pending)
            self._sorted = _map(file)
        assert self._sorted is not None
        return self._sorted


def _map(file: IO[bytes]) -> memory.FileMap:
    """Pads a file with the spare bytes that mapped strings need, and maps it."""
    file.write(bytes(memory.SPARE_BYTES))
    file.flush()
    return memory.FileMap.of(file)


def _close(files: list[IO[bytes]]) -> None:
    for file in files:
        file.raw.close()  # type: ignore[attr-defined]  # Not flushed: the disk may be full.


class Spool:
    """A buffer of bytes that is only appended to, in memory or on disk. `size` is its length in bytes."""

    def __init__(self, spooler: Spooler) -> None:
        self._spooler = spooler
        self.size = self._crc = self._start = 0
        self._pending = bytearray()
        self._file: IO[bytes] | None = None
        self._pieces: list[tuple[int, int]] = []  # The start and the size of each, in the shared file.

    def append(self, data: Buffer) -> None:
        self.size += len(data)
        if self._file is not None:
            self._write(data)
            return
        for start in range(0, len(data), MEMORY_BYTES):
            piece = data[start : start + MEMORY_BYTES]
            if self._file is None:
                self._pending += piece
                self._spooler._grew(len(piece))
            else:
                self._write(piece)

    def _write(self, data: Buffer) -> None:
        """Appends to the spool's own file, and updates its checksum."""
        self._crc = zlib_ng.crc32(data, self._crc)
        self._file.write(data)  # type: ignore[union-attr]

    def finish(self) -> np.ndarray:
        """Returns all the bytes, aligned. Call it once every spool of the spooler is complete."""
        if self._file is not None:
            mapped = _map(self._file)
            mapped.spooled = memory.Spooled(self._file.name, self.size, self._crc)
            return np.frombuffer(mapped, np.uint8, self.size, memory.SPOOL_START)
        if self._pieces:
            return np.frombuffer(self._spooler._sort_shared(), np.uint8, self.size, self._start)
        buffer = memory.aligned_buffer(self.size)
        buffer.data[:] = self._pending
        self._pending = bytearray()
        return buffer
