"""Holds arrays of byte strings, and works with offsets.

Offsets cut a flat array into spans: span `i` is `values[offsets[i] : offsets[i + 1]]`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._io import memory

_SPANS_AT_ONCE = 2**20
_INDEXED_AT_ONCE = 2**20  # Indexing takes 24 bytes for each value, which may be one byte.
_LONG_SPAN = 64  # From this many values on, copying a span as a whole is faster than indexing each value.


def bad_offsets() -> CorruptDataError:
    """Returns the error for an offset or a shape that does not fit the values."""
    return CorruptDataError("The rows are damaged: an offset or a shape does not fit the values.")


def offsets_of(sizes: Any) -> np.ndarray:
    """Returns the offsets of spans with these sizes: `[2, 3]` gives `[0, 2, 5]`."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def check_offsets(offsets: np.ndarray, limit: int) -> None:
    """Raises `CorruptDataError` unless the offsets never fall, and lie between 0 and `limit`.

    Offsets come from a file, and NumPy would silently shorten a slice that is out of range.
    """
    if offsets[0] < 0 or offsets[-1] > limit:
        raise bad_offsets()
    for part in in_blocks(offsets):
        if (part[1:] < part[:-1]).any():
            raise bad_offsets()


def in_blocks(offsets: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the offsets of a limited number of spans at a time. If they are mapped, only those stay resident."""
    for start in range(0, len(offsets) - 1, _SPANS_AT_ONCE):
        part = offsets[start : start + _SPANS_AT_ONCE + 1]
        yield part
        if len(offsets) > _SPANS_AT_ONCE and (mapped := memory.map_behind(part)):
            mapped.forget(mapped.position_of(part), mapped.position_of(part) + part.nbytes)


def span(offsets: np.ndarray, index: int, limit: int) -> slice:
    """Returns the span `index` as a slice, after checking that it lies between 0 and `limit`."""
    start, stop = offsets[index : index + 2].tolist()
    if not 0 <= start <= stop <= limit:
        raise bad_offsets()
    return slice(start, stop)


def spans(offsets: np.ndarray, indices: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and the stops of several spans, after checking that they lie between 0 and `limit`."""
    starts, stops = offsets[indices], offsets[indices + 1]
    if ((starts < 0) | (stops < starts) | (stops > limit)).any():
        raise bad_offsets()
    return starts, stops


def positions_in(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns the ranges from each start to its stop, end to end."""
    offsets = offsets_of(stops - starts)
    return np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])


def take_spans(values: Any, starts: np.ndarray, stops: np.ndarray) -> Any:
    """Returns the values of the spans, end to end."""
    total = int((stops - starts).sum())
    if isinstance(values, np.ndarray) and total > _LONG_SPAN * len(starts):
        return np.concatenate([values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    if isinstance(values, np.ndarray) and total > _INDEXED_AT_ONCE:
        half = len(starts) // 2
        halves = take_spans(values, starts[:half], stops[:half]), take_spans(values, starts[half:], stops[half:])
        return np.concatenate(halves)
    return values[positions_in(starts, stops)]


class Strings:
    """Byte strings in an array of any shape. Flattened, string `i` is `data[offsets[i] : offsets[i + 1]]`.

    Attributes:
        longest: the length of the longest string, where it is known without reading the offsets.
    """

    __slots__ = ("data", "longest", "offsets", "shape")

    def __init__(self, shape: Sequence[int], offsets: np.ndarray, data: np.ndarray, longest: int | None = None) -> None:
        self.shape, self.offsets, self.data, self.longest = tuple(shape), offsets, data, longest

    @classmethod
    def of(cls, array: np.ndarray) -> "Strings":
        """Copies an array of `bytes` or `str` into a `Strings`. Text is encoded as UTF-8."""
        values = array.ravel().tolist()
        if set(map(type, values)) - {bytes}:
            values = [value.encode() if isinstance(value, str) else value for value in values]
            for value in (value for value in values if not isinstance(value, bytes)):
                raise TypeError(f"An array of objects may hold only strings and bytes, not {value!r:.100}.")
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        return cls(array.shape, offsets_of(sizes), np.frombuffer(b"".join(values), np.uint8))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1] - self.offsets[0]) + self.offsets.nbytes

    def reshape(self, shape: Sequence[int]) -> "Strings":
        if math.prod(shape) != self.size:
            raise bad_offsets()
        return Strings(shape, self.offsets, self.data, self.longest)

    def __getitem__(self, rows: slice | np.ndarray) -> "Strings":
        """Selects rows by a slice with no step, which copies nothing, or by an array of row numbers in range."""
        inner = self.shape[1:]
        each = math.prod(inner)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            return Strings((stop - start, *inner), self.offsets[start * each : stop * each + 1], self.data)
        starts, stops = spans(self.offsets, (rows[:, None] * each + np.arange(each)).ravel(), len(self.data))
        return Strings((len(rows), *inner), offsets_of(stops - starts), take_spans(self.data, starts, stops))

    def trimmed(self) -> "Strings":
        """Returns the same strings, checked, with offsets that start at 0 and no other data."""
        check_offsets(self.offsets, len(self.data))
        first = self.offsets[0]
        offsets = self.offsets - first if first else self.offsets
        return Strings(self.shape, offsets, self.data[first : self.offsets[-1]], self.longest)

    def item(self, index: int) -> bytes:
        """Returns the string at a position of the flattened array."""
        return self.data[span(self.offsets, index, len(self.data))].tobytes()

    def to_numpy(self) -> np.ndarray:
        """Returns an array of `bytes` objects."""
        check_offsets(self.offsets, len(self.data))
        view = self.data.data
        values = (view[start:stop].tobytes() for start, stop in itertools.pairwise(self.offsets.tolist()))
        return np.fromiter(values, object, self.size).reshape(self.shape)


Array = np.ndarray | Strings


def bytes_of(array: np.ndarray) -> memoryview:
    """Returns the array's bytes in row-major order. It copies them only if they are not contiguous in that order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
