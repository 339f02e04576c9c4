"""A blob as rows of bounded size, since SQLite limits one value to a gigabyte."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._files import CHUNK_BYTES, Buffer
from dataset_serialization._store.connection import Connection


def regroup(buffers: Iterable[Buffer]) -> Iterator[tuple[int, bytearray]]:
    """Yields the same bytes in chunks of at most `CHUNK_BYTES`, each with the position of its start."""
    start, chunk = 0, bytearray()
    for buffer in buffers:
        view = memoryview(buffer)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        while rest:
            room = CHUNK_BYTES - len(chunk)
            chunk += rest[:room]
            rest = rest[room:]
            if len(chunk) == CHUNK_BYTES:
                yield start, chunk
                start, chunk = start + CHUNK_BYTES, bytearray()
    if chunk:
        yield start, chunk


def read(connection: Connection, content: int, position: int) -> tuple[int, bytes]:
    """Returns the start and the data of the chunk that holds `position`."""
    query = "SELECT start, data FROM chunks WHERE content = ? AND start <= ? ORDER BY start DESC LIMIT 1"
    for start, data in connection.run(query, content, position):
        if isinstance(start, int) and isinstance(data, bytes) and position < start + len(data):
            return start, data
    raise CorruptDataError(f"The store is damaged: byte {position:,} of the data is missing.")


class ChunkFile(io.RawIOBase):
    """Reads a stored blob as a file, holding one chunk at a time. It lasts as long as the transaction."""

    def __init__(self, connection: Connection, content: int, size: int) -> None:
        self._connection = connection
        self._content = content
        self._size = size
        self._position = 0
        self._start, self._chunk = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        filled = 0
        while filled < len(target):
            if not 0 <= self._position - self._start < len(self._chunk):
                self._start, self._chunk = read(self._connection, self._content, self._position)
            piece = memoryview(self._chunk)[self._position - self._start :][: len(target) - filled]
            target[filled : filled + len(piece)] = piece
            filled += len(piece)
            self._position += len(piece)
        return filled
