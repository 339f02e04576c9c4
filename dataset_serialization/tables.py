"""Converts tables to datasets and blobs, and datasets, rows and stores to tables.

A *table* is a pandas `DataFrame`, anything with `__arrow_c_stream__` (pyarrow, polars, DuckDB), a Hugging Face
`Dataset`, or the path of a Parquet file or of a folder of them. A value arrives exactly, or the error names its column
and its row. Importing this module loads neither pyarrow nor TensorFlow.
"""

from __future__ import annotations

import typing as _typing

if _typing.TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

    import pyarrow
    import tensorflow as tf

    from dataset_serialization._io.file_io import Path

__all__ = ["save_table", "to_arrow", "to_dataset"]


def to_dataset(table: Any, *, columns: Iterable[Any] | None = None) -> tf.data.Dataset:
    """Returns a dataset with a dict for each row of a table. It holds a copy of the data in memory.

    A struct becomes a nested dict, and lists become a tensor, with an unknown size where rows differ. A table that came
    from `to_arrow` gives back the elements that it was made from.

    Args:
        table: a DataFrame, an Arrow table or stream, a Hugging Face `Dataset`, or the path of Parquet.
        columns: the names of the columns to read, in place of all.

    Raises:
        TypeError: a column has a type that no dtype holds exactly, such as a decimal.
        ValueError: a value is missing or out of range, or two columns have one name.
        CorruptDataError: a Parquet file is cut short or damaged, or is not one.

    Example:
        >>> import pyarrow as pa
        >>> dataset = ds.tables.to_dataset(pa.table({"tokens": [[1, 2], [3]], "label": ["cat", "dog"]}))
        >>> dataset.element_spec["tokens"].shape, next(iter(dataset))["label"].numpy()
        (TensorShape([None]), b'cat')
    """
    from dataset_serialization._tables import from_tables

    return from_tables.to_dataset(table, columns)


def save_table(
    table: Any, path: Path, *, columns: Iterable[Any] | None = None, metadata: Mapping[str, Any] | None = None
) -> None:
    """Streams a table into a blob of rows, which `load_dataset` and `arrays.load_arrays` read.

    The elements and the errors are those of `to_dataset`. The table may be larger than memory, and the file is replaced
    atomically.

    Args:
        table: as for `to_dataset`.
        path: a file or a URL.
        columns: the names of the columns to read, in place of all.
        metadata: your own notes, as for `save_dataset`.

    Example:
        >>> import pyarrow as pa
        >>> ds.tables.save_table(pa.table({"x": [1, 2, 3], "note": ["a", None, "c"]}), "rows.zip", columns=["x"])
        >>> ds.arrays.load_arrays("rows.zip")[:]["x"].tolist()
        [1, 2, 3]
    """
    from dataset_serialization._tables import from_tables

    from_tables.save_blob(table, path, columns, metadata)


def to_arrow(source: Any, *, text: Iterable[str] = ()) -> pyarrow.RecordBatchReader:
    """Returns elements as a stream of Arrow batches, which reads them as it goes, and can be read once.

    A dict's keys name the columns. A tuple's are named by position, and a bare tensor's is `value`.

    Args:
        source: a finite dataset, `Rows`, or a store or a view, which gains the column `client_id`. A store must stay
            open until the stream has been read.
        text: the string fields that are text, with a nested one as `outer.inner`. The others are Arrow's `binary`,
            unless `save_table` took them from text.

    Raises:
        TypeError: a field has a dtype that Arrow lacks, such as complex or bfloat16.
        ValueError: the dataset is infinite, or a field in `text` is not UTF-8.

    Example:
        >>> dataset = tf.data.Dataset.from_tensor_slices({"name": ["ann", "bo"], "x": [[1, 2], [3, 4]]})
        >>> ds.tables.to_arrow(dataset, text=["name"]).read_all().to_pylist()
        [{'name': 'ann', 'x': [1, 2]}, {'name': 'bo', 'x': [3, 4]}]
    """
    from dataset_serialization._arrow import exporting
    from dataset_serialization._tables import to_tables

    return exporting.reader_of(to_tables.elements_of(source), text)
