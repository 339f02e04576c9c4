"""Converts a pandas column or an array to a dtype that TensorFlow has.

pandas is used only if the caller has loaded it. Each `name` argument is the column's name, for messages.
"""

import datetime
import numbers
import sys
from typing import Any

import numpy as np

from dataset_serialization._rows import strings
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Stacked, Varying


def is_pandas(value: Any, *class_names: str) -> bool:
    """Returns whether the value is of one of those pandas classes, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in class_names))


def columns_of(frame: Any) -> dict[Any, Any]:
    """Returns the columns by name. An index that has a name of its own counts as one."""
    if not frame.columns.is_unique:
        raise ValueError(f"The DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    columns = {name: frame.index.get_level_values(name) for name in frame.index.names if name is not None}
    columns.update(frame.items())
    if len({isinstance(name, str) for name in columns}) > 1:
        raise ValueError(f"Only some of the DataFrame's columns are named with text: {list(columns)!r:.200}.")
    return columns


def to_array(values: Any, name: str) -> np.ndarray:
    """Returns an array of numbers, booleans, text, times, or objects that are all text or all arrays."""
    if is_pandas(values, "Series", "Index", "Categorical"):
        values = _from_pandas(sys.modules["pandas"].Series(values), name)
    elif isinstance(values, np.ma.MaskedArray):
        _refuse_missing(np.ma.getmaskarray(values), name, values.dtype)
        values = values.filled(np.nan) if values.dtype.kind in "fc" else values.data
    elif isinstance(values, list):
        values = np.fromiter(values, object, len(values))
    array = np.asarray(values)
    if not array.ndim:
        raise ValueError(f"{name} is one value. Give an array whose first axis counts the examples.")
    array = _from_objects(array.astype(object, copy=False), name) if array.dtype.kind in "OT" else array
    if array.dtype.kind in "mM":
        _refuse_missing(np.isnat(array), name, array.dtype)
    return array


def to_column(array: np.ndarray, name: str) -> Stacked | Varying:
    """Returns an array from `to_array` as a column. Times become int64 nanoseconds, since 1970 in UTC for dates."""
    if array.dtype.kind in "mM":
        nanoseconds = array.astype(f"{array.dtype.kind}8[ns]") if _fits_nanoseconds(array) else None
        if nanoseconds is None:
            raise ValueError(f"{name} has a time that int64 nanoseconds cannot hold. Convert it to text or a number.")
        return Stacked(nanoseconds.view(np.int64))
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        values = to_column(np.concatenate([row for row in array if len(row)]), name)
        return Varying(values.values, strings.offsets_of(list(map(len, array))))
    if array.dtype.kind in "OSU":
        return Stacked(Strings.of(array))
    return Stacked(array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array)


def _fits_nanoseconds(array: np.ndarray) -> bool:
    """Returns whether int64 nanoseconds hold each of the times exactly."""
    try:
        return bool((array.astype(f"{array.dtype.kind}8[ns]").astype(array.dtype) == array).all())
    except OverflowError:
        return False


def _from_pandas(column: Any, name: str) -> np.ndarray:
    """Returns a `Series` as a NumPy array. Only floats may be missing, and they become NaN."""
    pandas = sys.modules["pandas"]
    dtype = column.dtype.categories.dtype if isinstance(column.dtype, pandas.CategoricalDtype) else column.dtype
    if dtype.kind in "fc":
        plain = getattr(dtype, "numpy_dtype", None) or getattr(dtype, "subtype", dtype)
        return column.astype(dtype).to_numpy(plain, na_value=np.nan)
    if not isinstance(dtype, np.dtype) or dtype.kind != "O":
        _refuse_missing(column.isna().to_numpy(), name, dtype)
    column = column.astype(dtype)
    if getattr(dtype, "tz", None) is not None:
        return column.dt.tz_convert(None).to_numpy()
    return column.to_numpy(getattr(dtype, "numpy_dtype", None) if dtype.kind in "biu" else None)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Returns an array of Python objects in the one dtype that holds them all exactly, or raises."""
    values = array.ravel().tolist()
    kinds = set(map(type, values))
    if all(issubclass(kind, (str, bytes)) for kind in kinds):
        return array
    if all(issubclass(kind, (list, tuple, np.ndarray)) for kind in kinds) and array.ndim == 1:
        return _from_rows([to_array(list(row) if type(row) is tuple else row, name) for row in values], name)
    missing = np.array([_is_missing(value) for value in values])
    present = {type(value) for value, is_missing in zip(values, missing, strict=True) if not is_missing}
    if all(issubclass(kind, (float, np.floating)) for kind in present or kinds):
        return np.array([np.nan if gone else value for value, gone in zip(values, missing, strict=True)]).reshape(
            array.shape
        )
    is_mixed_numbers = any(issubclass(kind, float) for kind in present) and all(
        issubclass(kind, numbers.Real) for kind in kinds
    )
    if not is_mixed_numbers:
        _refuse_missing(missing.reshape(array.shape), name, np.dtype(object))
    if all(issubclass(kind, (datetime.date, datetime.timedelta)) for kind in kinds):
        return np.array([_numpy_time(value) for value in values]).reshape(array.shape)
    typed = np.array(values) if all(issubclass(kind, (numbers.Number, np.generic)) for kind in kinds) else array
    if typed.dtype.kind not in "biufcmM" or (typed.dtype.kind == "f" and not _are_equal(typed, values)):
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"{name} holds values of the types {names}, which fit no one dtype. Convert it first.")
    return typed.reshape(array.shape)


def _are_equal(array: np.ndarray, values: list[Any]) -> bool:
    """Returns whether converting the values to the array changed none of them."""
    return all(new == old or old != old for new, old in zip(array.tolist(), values, strict=True))


def _from_rows(rows: list[np.ndarray], name: str) -> np.ndarray:
    """Stacks arrays of one shape. Vectors of different lengths become an array of objects."""
    filled = [row for row in rows if row.size]
    if len({row.dtype.kind in "OSU" for row in filled}) > 1 or any(
        row.dtype == object and isinstance(row.flat[0], np.ndarray) for row in filled
    ):
        raise TypeError(f"{name} holds arrays that fit no one dtype and rank. Pass a tf.data.Dataset instead.")
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    if any(row.ndim != 1 for row in rows):
        raise ValueError(
            f"{name} holds arrays of different shapes that are not vectors. Pass a tf.data.Dataset instead."
        )
    return np.fromiter(rows, object, len(rows))


def _numpy_time(value: Any) -> Any:
    """Returns a date or a duration as NumPy's own type, in UTC."""
    if hasattr(value, "to_numpy"):  # pandas has nanoseconds, and gives them in UTC.
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value)
    if getattr(value, "tzinfo", None) is not None:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return np.datetime64(value)


def _is_missing(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT)):
        return True
    return isinstance(value, (float, np.floating)) and bool(np.isnan(value))


def _refuse_missing(missing: np.ndarray, name: str, dtype: Any) -> None:
    """Raises `ValueError` if a value is missing from a column that cannot hold NaN."""
    if dtype.kind not in "fc" and missing.any():
        raise ValueError(
            f"{name} has a missing value in row {np.argwhere(missing)[0][0]}, and only a column of floats can hold "
            "one. Fill it, or drop those rows."
        )
