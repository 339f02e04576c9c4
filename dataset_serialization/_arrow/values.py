"""Takes an Arrow array apart: into the sizes of its lists, and its innermost values as a `Table` holds them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataset_serialization._arrow import layout, refusals
from dataset_serialization._arrow.frames import RawNumbers
from dataset_serialization._rows.strings import Array, Strings

VARIABLE_SHAPE_TENSOR = "arrow.variable_shape_tensor"
# The extension types whose storage means what they do. Another's need not: that of pandas's periods is a bare number.
_PLAIN_EXTENSIONS = ("arrow.json", "arrow.uuid", "datasets.features.", VARIABLE_SHAPE_TENSOR)
_NANOSECONDS_IN = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Level(NamedTuple):
    """One level of nested lists.

    Attributes:
        sizes: the length of each list.
        fixed_size: the length of all, if their type states it.
    """

    sizes: np.ndarray
    fixed_size: int | None = None

    @classmethod
    def fixed(cls, size: int, count: int) -> "Level":
        """Returns the level of `count` lists of one size. It takes no memory."""
        return cls(np.broadcast_to(np.int64(size), count), size)


def check_extension(name: str) -> None:
    """Refuses an extension type unless its storage can be taken for its values."""
    if not name.startswith(_PLAIN_EXTENSIONS):
        raise refusals.unknown_type(f"a value of the extension type {name}")


def without_lists(array: pa.Array) -> tuple[list[Level], pa.Array]:
    """Returns an array's levels of lists, from the outermost, and the structs or single values inside them."""
    levels: list[Level] = []
    while True:
        array = _decoded(array)
        is_tensor = isinstance(array.type, pa.FixedShapeTensorType)
        if array.null_count and (is_tensor or pa.types.is_nested(array.type)):
            raise refusals.missing_value()
        if is_tensor:
            array = _flat_tensors(array, levels)
        elif pa.types.is_fixed_size_list(array.type):
            levels.append(Level.fixed(array.type.list_size, len(array)))
            array = array.flatten()
        elif isinstance(array, (pa.ListViewArray, pa.LargeListViewArray)):
            levels.append(Level(array.sizes.to_numpy().astype(np.int64)))
            array = array.flatten()
        elif isinstance(array, (pa.ListArray, pa.LargeListArray)):  # A map is a list of keys and values.
            offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
            levels.append(Level(np.diff(offsets)))
            array = array.values[offsets[0] : offsets[-1]]
        else:
            return levels, array


def _decoded(array: pa.Array) -> pa.Array:
    """Returns the plain values of a dictionary, of runs, or of an extension type that has no meaning of its own."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        dictionary = array.dictionary
        if dictionary.type in _TEXT_TYPES + _BINARY_TYPES:  # Arrow cannot gather views, or over 2 GiB of short strings.
            dictionary = dictionary.cast(pa.large_string() if dictionary.type in _TEXT_TYPES else pa.large_binary())
        return _decoded(dictionary.take(array.indices))
    if pa.types.is_run_end_encoded(kind):
        return _decoded(pc.run_end_decode(array))
    if not isinstance(kind, pa.BaseExtensionType) or isinstance(kind, (RawNumbers, pa.FixedShapeTensorType)):
        return array
    if kind.extension_name == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    check_extension(kind.extension_name)
    return _decoded(array.storage)


def _flat_tensors(array: pa.Array, levels: list[Level]) -> pa.Array:
    """Returns the values of fixed-shape tensors in row-major order, and appends a level for each axis."""
    stored_shape, axes = array.type.shape, array.type.permutation
    values, count = array.storage.flatten(), len(array)
    if axes and axes != sorted(axes):
        positions = np.arange(len(values)).reshape(count, *stored_shape).transpose(0, *(axis + 1 for axis in axes))
        values = values.take(positions.ravel())
    for size in [stored_shape[axis] for axis in axes] if axes else stored_shape:
        levels.append(Level.fixed(size, count))
        count *= size
    return values


def is_text(kind: pa.DataType) -> bool:
    """Returns whether values of this type are text, as opposed to bytes."""
    return kind in _TEXT_TYPES


def to_vector(array: pa.Array) -> Array:
    """Returns single values as numbers or `Strings`. Times become int64 nanoseconds, and a null float NaN."""
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if array.null_count:
        raise refusals.missing_value()
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if kind in _TEXT_TYPES + _BINARY_TYPES or pa.types.is_fixed_size_binary(kind) or pa.types.is_null(kind):
        return _strings(array)
    if isinstance(kind, RawNumbers):
        return _strings(array.storage).trimmed().data.view(kind.dtype)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return nanoseconds(array)
    raise refusals.unknown_type(f"a value of the type {kind}")


def _strings(array: pa.Array) -> Strings:
    if not len(array):  # Such an array need not have buffers.
        return Strings([0], np.zeros(1, np.int64), np.empty(0, np.uint8))
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    own_offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return Strings([len(array)], own_offsets, np.frombuffer(data or b"", np.uint8))


def nanoseconds(array: pa.Array) -> np.ndarray:
    """Returns dates, times and durations that have no nulls as int64 nanoseconds, or refuses those out of range."""
    kind = array.type
    unit = "day" if kind == pa.date32() else "ms" if kind == pa.date64() else kind.unit
    counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).to_numpy().astype(np.int64, copy=False)
    limit = (2**63 - 1) // _NANOSECONDS_IN[unit]
    if len(counts) and not -limit <= int(counts.min()) <= int(counts.max()) <= limit:
        raise refusals.time_out_of_range()
    return counts * _NANOSECONDS_IN[unit]


def rows_in_a_batch(sample: pa.RecordBatch | pa.Table) -> int:
    """Returns how many rows like these make a batch of the usual size, once their dictionaries are decoded."""
    size = 0
    for column in sample.columns:
        for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            if pa.types.is_dictionary(array.type):
                size += len(array) * (8 + _byte_size(array.dictionary) // max(1, len(array.dictionary)))
            else:
                size += max(_byte_size(array), len(array))
    return max(1, layout.BATCH_BYTES * len(sample) // max(1, size))


def _byte_size(array: pa.Array) -> int:
    try:
        return array.nbytes
    except pa.ArrowException:  # Arrow cannot measure a slice of views, but only the buffers that it shares.
        return min(array.get_total_buffer_size(), layout.BATCH_BYTES * max(1, len(array) // 16))
