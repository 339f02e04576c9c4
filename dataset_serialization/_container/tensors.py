"""Stores arrays as members of the zip: numbers as they lie in memory, and strings as offsets and bytes."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dataset_serialization._container import zip_writer
from dataset_serialization._container.manifest import RAW, STRINGS, TensorEntry
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._io import memory
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._rows import leaves, strings
from dataset_serialization._rows.strings import Array, Strings

FOLDER = "assets/tensors"
MOST_STEPS = 2**16  # So many offsets are summed in less time than a blob takes to open.


def member_name(index: int, part: int) -> str:
    return f"{FOLDER}/{index}.{part}"


def member(index: int, part: int, data: Buffer | Callable[[], Iterable[Buffer]], size: int) -> zip_writer.Member:
    """Returns one part of the tensor number `index` as a member that can be mapped."""
    return zip_writer.Member(member_name(index, part), data, size, is_aligned=True)


def narrowed(offsets: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Returns the array to store for offsets, and the `steps` of its entry in the manifest.

    A few small offsets are stored as their differences, since 8 bytes each would outweigh short rows.
    """
    if len(offsets) <= MOST_STEPS:
        steps = np.diff(offsets, prepend=0)
        for dtype in ("uint8", "uint16"):
            if steps.min() >= 0 and steps.max() <= np.iinfo(dtype).max:
                return steps.astype(dtype), dtype
    return offsets, None


def longest_of(offsets: np.ndarray) -> int:
    """Returns the length of the longest string with these offsets, and takes little memory to find it."""
    return max((int(np.diff(part).max()) for part in strings.in_blocks(offsets)), default=0)


def read(archive: Archive, index: int, entry: TensorEntry, *, share: bool, verify: bool) -> Array:
    """Returns an array that is `RAW` or `STRINGS`. Its offsets are not checked.

    Args:
        archive: the blob.
        index: the tensor's number.
        entry: what the manifest says about it.
        share: whether to return views of the archive's buffer, where the member is not compressed.
        verify: whether to check the checksums.
    """

    def part(number: int, dtype: str, count: int | None) -> np.ndarray:
        name, held = member_name(index, number), leaves.numpy_dtype(dtype)
        if count is not None and archive.size_of(name) != count * held.itemsize:
            raise CorruptDataError(f"The blob's member {name!r} does not have the size that the manifest gives.")
        data = archive.view(name, verify) if share else None
        if data is None or memory.address_of(data) % min(held.itemsize, 8):
            data = archive.read_aligned(name, verify)
        return data.view(held)

    def first_part(dtype: str, count: int) -> np.ndarray:
        return part(0, dtype, count) if entry.steps is None else np.cumsum(part(0, entry.steps, count), dtype=np.int64)

    count = math.prod(entry.shape)
    with parsing("a tensor of the blob"):
        if entry.encoding == RAW:
            return first_part(entry.dtype, count).reshape(entry.shape)
        if entry.encoding != STRINGS:
            raise ValueError("only TensorFlow can read its encoding")
        return Strings(entry.shape, first_part("int64", count + 1), part(1, "uint8", None), entry.longest)


def buffers_of(array: Array) -> Iterator[np.ndarray]:
    """Yields the NumPy arrays that hold an array of numbers or of strings."""
    yield from (array.offsets, array.data) if isinstance(array, strings.Strings) else (array,)
