"""Turns the columns of a pandas `DataFrame`, NumPy arrays and lists into Arrow arrays.

Arrow does the conversion. This module only chooses the type where Arrow's own guess would change a value in silence:
it cuts a `datetime` to a `date` beside one, drops a `Timestamp`'s nanoseconds, and takes a set for a list.
"""

import datetime
import itertools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_serialization._arrow import layout, refusals
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings

_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")


class RawNumbers(pa.ExtensionType):
    """Carries numbers that TensorFlow has and Arrow lacks, such as complex ones, as their bytes."""

    def __init__(self, dtype_name: str) -> None:
        self.dtype = leaf_kinds.numpy_dtype(dtype_name)
        super().__init__(pa.binary(self.dtype.itemsize), "dataset_serialization.raw_numbers")

    def __arrow_ext_serialize__(self) -> bytes:
        return self.dtype.name.encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "RawNumbers":
        return cls(serialized.decode())


def columns_of(frame: Any) -> list[tuple[Any, Any]]:
    """Returns a DataFrame's labels and columns. An index that has a name counts as a column, unless it repeats one."""
    columns = list(frame.items())
    index = []
    for level, name in enumerate(frame.index.names):
        if name is not None:
            values = frame.index.get_level_values(level)
            namesakes = (sys.modules["pandas"].Index(column) for label, column in columns if label == name)
            if not any(map(values.equals, namesakes)):
                index.append((name, values))
    return index + columns


def to_arrow(column: Any, name: str) -> pa.ChunkedArray:
    """Returns a Series, an index, an array or a list as Arrow's. `name` is for messages."""
    pandas = sys.modules.get("pandas")
    convert: Callable[[Any], Any]
    if pandas and isinstance(column, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)):
        column, convert = pandas.Series(column, dtype=column.dtype, copy=False).array, _of_pandas
    elif hasattr(column, "__arrow_c_stream__"):
        return pa.chunked_array(column)
    elif hasattr(column, "__arrow_c_array__"):
        return pa.chunked_array([pa.array(column)])
    elif isinstance(column, list):
        convert = _of_objects
    else:
        column, convert = np.asanyarray(column), _of_numpy
    array = refusals.converted(lambda count: convert(column[:count]), len(column), name)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _of_pandas(values: Any) -> Any:
    """Converts one of pandas's own arrays."""
    pandas = sys.modules["pandas"]
    if isinstance(values, pandas.Categorical):
        categories = pa.chunked_array([_of_pandas(values.categories.array)]).combine_chunks()
        return pa.DictionaryArray.from_arrays(values.codes, categories, mask=values.codes < 0)
    wraps_numpy = type(values).__name__ in ("NumpyExtensionArray", "PandasArray")  # pandas 2.1 renamed it.
    if wraps_numpy or isinstance(values.dtype, pandas.SparseDtype):
        return _of_numpy(np.asarray(values))
    return _guarded(values, f"values of the dtype {values.dtype}", from_pandas=True)


def _of_numpy(array: Any) -> pa.Array:
    """Converts an array whose first axis counts the rows. It may be a masked one."""
    if array.ndim > 1:
        shapes = np.broadcast_to(array.shape[1:], (len(array), array.ndim - 1))
        return layout.as_tensors(_of_numpy(array.reshape(-1)), shapes, array.shape[1:])
    if array.dtype.kind in "OSUT":
        return _of_objects(array.tolist())
    mask = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)
    if array.dtype.name in ("complex64", "complex128", "bfloat16"):
        raw, numbers = RawNumbers(array.dtype.name), array if mask is None else np.where(mask, np.nan, array)
        data = pa.py_buffer(strings.bytes_of(numbers.astype(array.dtype, copy=False)))
        return raw.wrap_array(pa.Array.from_buffers(raw.storage_type, len(array), [None, data]))
    if array.dtype.kind in "mM":
        mask = np.isnat(array) | (False if mask is None else mask)
        array = _in_a_unit_of_arrow(array, mask)
    return _guarded(array, f"values of the dtype {array.dtype}", mask=mask)


def _in_a_unit_of_arrow(times: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Returns times in seconds or finer. Those in another unit, such as days, become nanoseconds if they fit."""
    unit, step = np.datetime_data(times.dtype)
    if unit in _ARROW_TIME_UNITS and step == 1:
        return times
    try:
        nanoseconds = times.astype(f"{times.dtype.kind}8[ns]")
        if ((nanoseconds.astype(times.dtype) == times) | is_missing).all():
            return nanoseconds
    except OverflowError:
        pass
    raise refusals.time_out_of_range()


def _of_objects(values: list[Any]) -> pa.Array:
    """Converts Python objects, which must all be of one kind."""
    pandas = sys.modules.get("pandas")
    missing_kinds = {type(None), *((type(pandas.NA), type(pandas.NaT)) if pandas else ())}
    kinds = set(map(type, values))
    has_missing = not kinds.isdisjoint(missing_kinds)
    if has_missing:
        values = [None if type(value) in missing_kinds else value for value in values]
        kinds -= missing_kinds

    def are_all(*classes: Any) -> bool:
        return all(issubclass(kind, classes) for kind in kinds)

    mixture = f"values of the types {', '.join(sorted(kind.__name__ for kind in kinds))}"
    if not kinds:
        return pa.nulls(len(values))
    if are_all(numbers.Number, np.generic) and not any(issubclass(kind, (str, bytes)) for kind in kinds):
        return _of_numbers(values, mixture)
    if any(issubclass(kind, float) for kind in kinds) and any(type(v) is float and v != v for v in values):
        return _of_objects([None if type(value) is float and value != value else value for value in values])
    if are_all(str, bytes):
        return _guarded(
            values, "text that is not Unicode", type=pa.large_string() if are_all(str) else pa.large_binary()
        )
    if are_all(datetime.date) or are_all(datetime.timedelta):
        return _of_times(values)
    if are_all(datetime.time) and all(value is None or value.tzinfo is None for value in values):
        return pa.array(values, pa.time64("us"))
    if has_missing and (are_all(list, tuple, np.ndarray) or are_all(dict)):
        raise refusals.missing_value()
    if are_all(list, tuple, np.ndarray):
        return _of_sequences(values)
    if are_all(dict):
        return _of_dicts(values)
    raise refusals.unknown_type(mixture)


def _of_numbers(values: list[Any], mixture: str) -> pa.Array:
    """Converts numbers to the dtype that NumPy finds for them, if that changes none. A `None` is a null."""
    present = [value for value in values if value is not None]
    try:
        typed = np.array(present)
        if typed.dtype.kind in "fO" and all(isinstance(value, numbers.Integral) for value in present):
            typed = np.array([int(value) for value in present], object)
            typed = typed.astype(np.int64 if typed.min() < 0 else np.uint64)
    except OverflowError:
        raise refusals.unknown_type("an integer that does not fit in 64 bits") from None
    if typed.dtype.kind == "O" or (
        (len(set(map(type, present))) > 1 or typed.dtype.kind in "mM") and _changed(present, typed)
    ):
        raise refusals.unknown_type(mixture)
    if len(present) == len(values):
        return _of_numpy(typed)
    with_gaps = np.ma.masked_all(len(values), typed.dtype)
    with_gaps[np.array([value is not None for value in values])] = typed
    return _of_numpy(with_gaps)


def _changed(values: list[Any], typed: np.ndarray) -> bool:
    """Returns whether making one array of the values has changed any."""
    if typed.dtype.kind in "mM":
        pairs = zip(values, typed, strict=True)
        return not all(type(old) is type(new) and (new.astype(old.dtype) == old or old != old) for old, new in pairs)
    exact = (value.item() if isinstance(value, np.generic) else value for value in values)
    return any(new != old and old == old for old, new in zip(exact, typed.tolist(), strict=True))


def _of_times(values: list[Any]) -> pa.Array:
    """Converts dates and datetimes, or durations. pandas's own subclasses may have nanoseconds."""
    first = next(value for value in values if value is not None)
    if isinstance(first, datetime.timedelta):
        limit = datetime.timedelta(microseconds=2**63 // 1000)
        if any(value is not None and abs(value) > limit for value in values):
            raise refusals.time_out_of_range()
        return pa.array(values, pa.duration("ns"))
    moments = [
        value if value is None or isinstance(value, datetime.datetime) else datetime.datetime(*value.timetuple()[:3])
        for value in values
    ]
    try:
        zone = pa.scalar(first).type.tz if getattr(first, "tzinfo", None) else None
        return pa.array(moments, pa.timestamp("ns", zone))
    except (pa.ArrowException, OverflowError):
        raise refusals.time_out_of_range() from None


def _of_sequences(rows: Sequence[Any]) -> pa.Array:
    """Converts lists, tuples and arrays. Arrays of one dtype and rank are joined without looking at each value."""
    if any(isinstance(row, np.ndarray) and not row.ndim for row in rows):
        return _of_objects([row[()] if isinstance(row, np.ndarray) else row for row in rows])
    if all(type(row) in (np.ndarray, np.memmap) for row in rows) and len({row.ndim for row in rows}) == 1:
        filled = [row.reshape(-1) for row in rows if row.size] or [rows[0].reshape(-1)]
        if len({row.dtype for row in filled}) == 1:
            shapes = np.array([row.shape for row in rows], np.int64)
            known = [int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in shapes.T]
            return layout.as_tensors(_of_numpy(np.concatenate(filled)), shapes, known)
    items = itertools.chain.from_iterable(row.tolist() if np.ma.isMaskedArray(row) else row for row in rows)
    return layout.as_lists(_of_objects(list(items)), np.fromiter(map(len, rows), np.int64, len(rows)))


def _of_dicts(rows: Sequence[dict[Any, Any]]) -> pa.Array:
    """Converts dicts to a struct. A key that a row lacks is a missing value there."""
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if not keys or not all(isinstance(key, str) for key in keys):
        raise refusals.unknown_type("a dict that is empty, or whose keys are not text,")
    return pa.StructArray.from_arrays([_of_objects([row.get(key) for row in rows]) for key in keys], keys)


def _guarded(values: Any, what: str, **options: Any) -> Any:
    """Calls `pyarrow.array`, and refuses the values, as `what`, if that fails."""
    try:
        return pa.array(values, **options)
    except (pa.ArrowException, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise refusals.unknown_type(what) from error
