"""Opens each kind of table that users have as a stream of Arrow batches of a few megabytes."""

import collections
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dataset_serialization import _misuse
from dataset_serialization._arrow import frames, layout, parquet, refusals, values
from dataset_serialization._arrow.layout import Notes
from dataset_serialization._io import file_io

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # What pandas calls an index with no name when it writes one.
_FIRST_BATCH_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Source:
    """The chosen columns of a table, ready to be read once.

    Attributes:
        names: those of the columns.
        batches: at least one, which may be empty. All have the same schema.
        count: the number of rows, if it is known.
        notes: what the table's metadata says.
        labels: a DataFrame's own label for each column's name. It need not be text.
    """

    names: Sequence[str]
    batches: Generator[pa.RecordBatch, None, None]
    count: int | None
    notes: Notes = dataclasses.field(default_factory=Notes)
    labels: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def open_table(table: Any, columns: Iterable[Any] | None = None) -> Source:
    """Opens a DataFrame, a Hugging Face dataset, an Arrow stream, or the path of a Parquet file or folder."""
    if isinstance(table, (str, os.PathLike)):
        files = parquet.Files(file_io.as_text(table))
        return _with_metadata(files.names, files.metadata, files.batches, files.count, columns)
    if _misuse.is_a(table, "pandas", "DataFrame"):
        return _of_frame(table, columns)
    if _misuse.is_a(table, "datasets", "Dataset"):
        return _of_hugging_face(table, columns)
    if _misuse.is_table(table):
        return _of_stream(table, columns)
    kinds = "a pandas DataFrame, an object with __arrow_c_stream__, a Hugging Face Dataset or a path to Parquet"
    raise _misuse.wrong_type(f"A table is {kinds}", table)


def open_column(column: Any, name: str) -> Source:
    """Opens a Series, an array or a list as a table of one column."""
    table = pa.table({name: frames.to_arrow(column, name)})
    return Source([name], _resized(table.schema, table.to_batches()), len(table))


def _chosen(names: Sequence[str], columns: Iterable[Any] | None) -> list[str]:
    """Returns the names of the columns to read, after checking that each means just one of the table's `names`."""
    if isinstance(columns, (str, bytes)) or not isinstance(columns, Iterable | None):
        raise TypeError(f"columns must be a list of names, not {columns!r:.100}.")
    chosen = list(names if columns is None else map(layout.name_of, columns))
    if not chosen:
        raise ValueError("The table has no columns." if columns is None else "columns must name at least one column.")
    in_table, in_chosen = collections.Counter(names), collections.Counter(chosen)
    for name in chosen:
        if not in_table[name]:
            raise ValueError(f"columns has {name!r}, but the table's columns are {list(names)!r:.500}.")
        if in_table[name] > 1:
            raise _ambiguous(name)
        if in_chosen[name] > 1:
            raise ValueError(f"columns has {name!r} more than once.")
    return chosen


def _ambiguous(name: str) -> ValueError:
    return ValueError(
        f"The table has two columns named {name!r}, or a column and an index with other values. Rename one, or "
        f"{refusals.LEAVE_OUT}."
    )


def _of_frame(frame: Any, columns: Iterable[Any] | None) -> Source:
    """Opens a DataFrame. Numbers are not copied, but a column of Python objects is converted whole."""
    pairs = frames.columns_of(frame)
    by_name = {layout.name_of(label): (label, column) for label, column in pairs}
    names = _chosen([layout.name_of(label) for label, _ in pairs], columns)
    labels = {name: by_name[name][0] for name in names}
    if len({isinstance(label, str) for label in labels.values()}) > 1:
        raise ValueError(f"Only some of the DataFrame's columns are named with text: {list(labels.values())!r:.200}.")
    table = pa.table({name: frames.to_arrow(by_name[name][1], name) for name in names})
    other_labels = {name: label for name, label in labels.items() if not isinstance(label, str)}
    return Source(names, _resized(table.schema, table.to_batches()), len(frame), labels=other_labels)


def _of_stream(table: Any, columns: Iterable[Any] | None) -> Source:
    """Opens a table of pyarrow, polars, DuckDB or any other library with Arrow's stream interface."""
    reader = table if isinstance(table, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(table)

    def read(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for name in names if _misuse.is_a(table, "polars", "DataFrame") else ():
            if "Object" in str(table.schema[name].base_type()):  # Its stream has their addresses in memory.
                raise refusals.unknown_type("a Python object").in_row(name, 0)
        schema = pa.schema(map(reader.schema.field, names))
        return _resized(schema, (batch.select(names) for batch in reader))

    count = len(table) if isinstance(table, pa.Table) or _misuse.is_a(table, "polars", "DataFrame") else None
    return _with_metadata(reader.schema.names, reader.schema.metadata or {}, read, count, columns)


def _of_hugging_face(dataset: Any, columns: Iterable[Any] | None) -> Source:
    """Opens a Hugging Face dataset. It is read by indexing, as its own Arrow table ignores a selection or shuffle."""
    if dataset.format["type"] == "custom":
        raise ValueError(
            "The Hugging Face dataset has a transform, which would be lost. Apply it with map(), or remove it with "
            "with_format(None)."
        )
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    all_names = [name for name in dataset.column_names if shown is None or name in shown]
    schema = dataset.features.arrow_schema
    media = {path[0] for path in Notes.of_metadata(schema.metadata).media}

    def slices(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        chosen, start, rows = dataset.select_columns(list(names)).with_format("arrow"), 0, _FIRST_BATCH_ROWS
        while start < len(chosen):
            table = chosen[start : start + rows]
            if not media.isdisjoint(names):  # An image may be only the name of its file.
                table = sys.modules["datasets"].table.embed_table_storage(table)
            yield from table.select(names).combine_chunks().to_batches()
            start, rows = start + rows, min(8 * rows, values.rows_in_a_batch(table))

    def read(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return _resized(pa.schema(map(schema.field, names)), slices(names))

    return _with_metadata(all_names, schema.metadata, read, len(dataset), columns)


def _with_metadata(
    names: Sequence[str],
    metadata: dict[bytes, bytes],
    read: Callable[[Sequence[str]], Iterator[pa.RecordBatch]],
    count: int | None,
    columns: Iterable[Any] | None,
) -> Source:
    """Opens a table whose columns `read` yields. An index that pandas left in it counts as a DataFrame's would."""
    notes = Notes.of_metadata(metadata)
    if columns is None:
        own = notes.spec.children if notes.spec else {}
        chosen = _chosen([name for name in names if name in own or not _UNNAMED_INDEX.fullmatch(name)], None)
    else:
        chosen = _chosen(names, columns)
    copies = {name: copy for name, copy in parquet.index_copies(metadata).items() if name in chosen and copy in names}

    def batches() -> Generator[pa.RecordBatch, None, None]:
        for batch in read(list(dict.fromkeys([*chosen, *copies.values()]))):
            for name, copy in copies.items():
                if copy not in chosen and not batch.column(name).equals(batch.column(copy)):
                    raise _ambiguous(name)
            yield batch.select(chosen)

    return Source(chosen, batches(), count, notes)


def _resized(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Generator[pa.RecordBatch, None, None]:
    """Yields an empty batch that has the columns' types, and then the rows. A large batch is cut into slices."""
    yield pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
    for batch in batches:
        rows = values.rows_in_a_batch(batch)
        for start in range(0, len(batch), rows):
            yield batch[start : start + rows]
