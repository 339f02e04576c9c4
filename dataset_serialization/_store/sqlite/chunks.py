"""A content's bytes as rows of bounded size, since SQLite limits one value to a gigabyte."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._io.file_io import CHUNK_BYTES, Buffer
from dataset_serialization._store.sqlite.connection import Connection

_LARGEST_BLOB_IN_MEMORY = 2**28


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


def each(connection: Connection, content: int, size: int) -> Iterator[bytes]:
    position = 0
    while position < size:
        data = connection.value("SELECT data FROM chunks WHERE content = ? AND start = ?", content, position)
        if not isinstance(data, bytes) or not 0 < len(data) <= size - position:
            raise CorruptDataError(f"The store is damaged: byte {position:,} of the data is missing.")
        yield data
        position += len(data)


def read(connection: Connection, content: int, size: int, is_blob: bool) -> Buffer:
    """Returns all the bytes. Those of several chunks lie at the start of a page, so TensorFlow can use them there."""
    if size <= CHUNK_BYTES:
        return b"".join(each(connection, content, size))
    if connection.value("SELECT max(start) + length(data) FROM chunks WHERE content = ?", content) != size:
        raise CorruptDataError("The store is damaged: the end of the data is missing.")
    if is_blob and size > _LARGEST_BLOB_IN_MEMORY:  # The reader copies what it needs out of a blob.
        with tempfile.TemporaryFile() as file:
            file.writelines(each(connection, content, size))
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    for data in each(connection, content, size):
        memory.write(data)
    return memoryview(memory)
