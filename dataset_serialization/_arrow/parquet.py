"""Reads a Parquet file, or a folder of them, as batches of a few megabytes, and writes batches as one file."""

import contextlib
import datetime
import errno
import io
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataset_serialization import _misuse
from dataset_serialization._arrow import layout, refusals, values
from dataset_serialization._errors import CorruptDataError, SerializationError
from dataset_serialization._io import file_io, urls

_FIRST_BATCH_ROWS = 64
_READ_BUFFER_BYTES = 2**16  # For each column. Without a buffer, Arrow reads a whole row group at once.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT96": 12}  # The others take about 8.
_LEVEL_BYTES = 4  # Decoding a value in a list takes so much more.
_PANDAS_TYPES = {"datetime": "timestamp[ns]", "date": "date32"}  # Its names for the others are Arrow's too.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\b.*")
# These keep files whose rows were deleted or replaced, and only their log says which.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class Files:
    """The Parquet files at a path, as one table. Making it reads only their footers.

    Attributes:
        names: those of the columns, with the keys of `key=value` folders and an index that pandas only described.
        metadata: that of the schema.
        count: the number of rows.
    """

    def __init__(self, path: str) -> None:
        is_folder = not urls.is_url(path) and os.path.isdir(path)
        parts = [_Part(*found) for found in _files_in(path)] if is_folder else [_Part(path, {})]
        # Spark and pandas write empty parts, whose columns may lack their types.
        self._parts = [part for part in parts if part.count] or parts[:1]
        first = self._parts[0]
        for part in self._parts:
            if sorted(part.names) != sorted(first.names):
                raise ValueError(
                    f"The files are not parts of one table: {first.shown!r} has the columns {first.names!r:.300}, and "
                    f"{part.shown!r} has {part.names!r:.300}. Give one file, or the folder of one table."
                )
        self.names, self.metadata = first.names, first.schema.metadata or {}
        self.count = sum(part.count for part in self._parts)

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yields those columns of all the rows, after an empty batch that has their types."""
        key_values = {name: self._values_of_key(name) for name in names if name in self._parts[0].folder_keys}
        schema = pa.schema(
            pa.field(name, key_values[name].type) if name in key_values else self._common_field(name) for name in names
        )
        yield pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
        pace = _Pace()
        for index, part in enumerate(self._parts):
            first_row = 0
            for batch in part.batches(names, pace):
                columns = [
                    pa.repeat(key_values[field.name][index], len(batch))
                    if field.name in key_values
                    else part.column(batch, field, first_row)
                    for field in schema
                ]
                yield pa.record_batch(columns, schema=schema)
                first_row += len(batch)

    def _common_field(self, name: str) -> pa.Field:
        """Returns a column's field in a type that holds it in every file, as one may have only nulls, say."""
        fields = {part.field(name).type: part.field(name) for part in self._parts}
        if len(fields) == 1:
            return next(iter(fields.values())).with_nullable(True)
        plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in fields]
        with contextlib.suppress(pa.ArrowException):
            if not any("decimal" in str(kind) for kind in plain):  # Arrow would round them to floats.
                return pa.unify_schemas([pa.schema({name: kind}) for kind in plain], promote_options="permissive")[0]
        examples = {part.field(name).type: part.shown for part in self._parts}
        found = ", ".join(f"{kind} in {shown!r}" for kind, shown in examples.items())
        raise TypeError(f"The column {name!r} has several types: {found:.600}. Cast it, or {refusals.LEAVE_OUT}.")

    def _values_of_key(self, name: str) -> pa.Array:
        """Returns each file's value for the key of `key=value` folders. `007` stays text, since 7 would change it."""
        texts = [part.folder_keys.get(name) for part in self._parts]
        described = (column for column in _pandas_notes(self.metadata).get("columns", ()) if column["name"] == name)
        pandas_type = next((column["pandas_type"] for column in described), "")
        if pandas_type == "unicode" or (pandas_type == "object" and not _is_spelt_as(texts, _date)):
            return pa.array(texts, pa.string())
        with contextlib.suppress(ValueError):  # No such type, or no such values.
            return pa.array(texts, pa.string()).cast(pa.type_for_alias(_PANDAS_TYPES.get(pandas_type, pandas_type)))
        for parse in (_int64, _date, _boolean):
            if _is_spelt_as(texts, parse):
                return pa.array([None if text is None else parse(text) for text in texts])
        return pa.array(texts, pa.string())


def _date(text: str) -> datetime.date:
    return datetime.date.fromisoformat(text)


def _int64(text: str) -> int:
    return int(np.int64(int(text)))


def _boolean(text: str) -> bool:
    return text == "true"


def _is_spelt_as(texts: Iterable[str | None], parse: Callable[[str], Any]) -> bool:
    """Returns whether each text is just how the value that `parse` finds in it is written."""
    try:
        return all(text is None or str(parse(text)).lower() == text for text in texts)
    except (ValueError, OverflowError):
        return False


def _pandas_notes(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Returns what pandas wrote about the DataFrame that the table came from, if anything."""
    try:
        return dict(json.loads(metadata.get(b"pandas", "{}")))
    except (ValueError, TypeError):
        return {}


def index_copies(metadata: dict[bytes, bytes]) -> dict[str, str]:
    """Returns the columns that hold a pandas index which has another column's name, by that name."""
    notes = _pandas_notes(metadata)
    stored = [column for column in notes.get("columns", ()) if column.get("field_name") in notes["index_columns"]]
    return {c["name"]: c["field_name"] for c in stored if c["name"] not in (None, c["field_name"])}


def _files_in(folder: str) -> list[tuple[str, dict[str, str | None]]]:
    """Returns a folder's Parquet files in natural order, each with the values of the `key=value` folders around it."""
    paths = list(_walk(folder, frozenset()))
    if not paths:
        raise _misuse.wrong_file(folder, ValueError) or ValueError(f"The folder {folder!r} holds no Parquet file.")
    splits = sorted({match[1] for path in paths if (match := _HUB_SHARD.fullmatch(os.path.basename(path)))})
    if len(splits) > 1:
        raise ValueError(
            f"The folder {folder!r} holds several splits ({', '.join(splits):.200}), which would be mixed. Give one "
            "file, a folder with one split, or what datasets.load_dataset(folder, split=...) returns."
        )
    found = []
    for path in paths:
        pairs = (name.partition("=") for name in os.path.relpath(path, folder).split(os.sep)[:-1])
        keys = {urllib.parse.unquote(key): text for key, equals, text in pairs if equals}
        found.append((path, {key: None if v == _HIVE_NULL else urllib.parse.unquote(v) for key, v in keys.items()}))
    return found


def _walk(folder: str, around: frozenset[str]) -> Iterator[str]:
    """Yields the Parquet files under a folder. `around` are the folders above it, to which a link may lead back."""
    if (real := os.path.realpath(folder)) in around:
        return
    names = sorted(os.listdir(folder), key=_natural_order)
    formats = [_TABLE_FORMATS[name] for name in names if name in _TABLE_FORMATS]
    for table_format in formats + ["Iceberg" for name in names if name.endswith(".metadata.json")]:
        raise ValueError(
            f"{folder!r} belongs to a {table_format} table, whose files may hold rows that were deleted. Read it with "
            "that format's library, and pass the result."
        )
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue
        if os.path.isdir(path):
            yield from _walk(path, around | {real})
        elif _misuse.has_parquet_name(name) or _misuse.start_of(path).startswith(_misuse.PARQUET_START):
            yield path


def _natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts `part.2` before `part.10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


class _Pace:
    """Chooses the number of rows to read next. A footer does not say how large repeated strings are once decoded."""

    def __init__(self) -> None:
        self.rows = _FIRST_BATCH_ROWS

    def note(self, batch: pa.RecordBatch) -> None:
        """Lets the next batch grow toward the usual size, judging by this one."""
        self.rows = min(max(self.rows, 8 * len(batch)), values.rows_in_a_batch(batch))


class _Part:
    """One Parquet file.

    Attributes:
        shown: its name, for messages.
        schema: that of the columns that it stores.
        count: its number of rows.
        folder_keys: the values of the `key=value` folders around it, but for those that it stores as columns too.
        names: those of all its columns.
    """

    def __init__(self, path: str, folder_keys: dict[str, str | None]) -> None:
        self._path, self.shown = path, urls.shown(path)
        with self._opened() as file:
            self.schema, self.count = file.schema_arrow, file.metadata.num_rows
            self._has_old_timestamps = any(column.physical_type == "INT96" for column in file.schema)
        self._stored_names = frozenset(self.schema.names)
        self.folder_keys = {key: text for key, text in folder_keys.items() if key not in self._stored_names}
        # pandas stores no values for an index that is a range, but only its bounds.
        self._ranges: dict[str, range] = {}
        for index in _pandas_notes(self.schema.metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *self.schema.names):
                numbers = range(index["start"], index["stop"], index["step"])
                self._ranges |= {str(index["name"]): numbers} if len(numbers) == self.count else {}
        self.names = [*self._ranges, *self.schema.names, *self.folder_keys]

    def field(self, name: str) -> pa.Field:
        return pa.field(name, pa.int64()) if name in self._ranges else self.schema.field(name)

    def column(self, batch: pa.RecordBatch, field: pa.Field, first_row: int) -> pa.Array:
        """Returns a column of one of this file's batches, in the type that all the files share."""
        if field.name in self._ranges:
            numbers = self._ranges[field.name][first_row : first_row + len(batch)]
            return pa.array(np.arange(numbers.start, numbers.stop, numbers.step))
        array = batch.column(field.name)
        try:
            return array if array.type == field.type else array.cast(field.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"The column {field.name!r} is {array.type} in {self.shown!r}, and does not fit the {field.type} that "
                f"the other files need ({error}). Cast it, or {refusals.LEAVE_OUT}."
            ) from error

    def batches(self, names: Sequence[str], pace: _Pace) -> Iterator[pa.RecordBatch]:
        """Yields those of the columns that it stores."""
        stored = [name for name in names if name in self._stored_names]
        if self._has_old_timestamps:
            self._check_old_timestamps(stored)
        with self._opened() as file:
            yield from self._read(file, stored, pace)

    def _read(self, file: pq.ParquetFile, names: Sequence[str], pace: _Pace) -> Iterator[pa.RecordBatch]:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            most_rows, rows_read = _most_rows_in_a_batch(group), 0
            # Threads would not help: the caller's work on each batch takes as long, and they hold more memory.
            for batch in file.iter_batches(min(pace.rows, most_rows), [index], names, use_threads=False):
                pace.note(batch)
                file.reader.set_batch_size(min(pace.rows, most_rows))
                rows_read += len(batch)
                yield batch
            if rows_read != group.num_rows:
                raise pa.ArrowInvalid(f"row group {index} has {rows_read} of its {group.num_rows} rows")

    def _check_old_timestamps(self, names: Sequence[str]) -> None:
        """Refuses a date that is out of range in Spark's INT96 columns. Read as nanoseconds, it would wrap around."""
        with self._opened(coerce_int96_timestamp_unit="ms") as file:
            coarse = [name for name in names if file.schema_arrow.field(name).type != self.schema.field(name).type]
            first_row = 0
            for batch in self._read(file, coarse, _Pace()) if coarse else ():
                for name in coarse:
                    _check_times(batch.column(name), name, first_row, self.shown)
                first_row += len(batch)

    @contextlib.contextmanager
    def _opened(self, **options: Any) -> Iterator[pq.ParquetFile]:
        """Opens the file, and reports whatever Arrow finds wrong with it, then or later, as `CorruptDataError`."""
        with contextlib.ExitStack() as stack:
            if urls.is_url(self._path):
                file = pa.PythonFile(_RawFile(stack.enter_context(file_io.open_for_reading(self._path))), "r")
            elif os.path.exists(self._path):
                file = stack.enter_context(pa.OSFile(os.fsencode(self._path)))
            else:
                missing = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._path)
                raise _misuse.wrong_file(self._path, ValueError) or missing
            try:
                yield pq.ParquetFile(
                    file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True, **options
                )
            except pa.ArrowNotImplementedError as error:
                raise SerializationError(f"pyarrow cannot read {self.shown!r}: {error}") from error
            except (pa.ArrowException, OSError, UnicodeError) as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                raise self._unreadable(file, error) from error

    def _unreadable(self, file: pa.NativeFile, error: Exception) -> Exception:
        file.seek(0)
        if _misuse.PARQUET_START.startswith(file.read(len(_misuse.PARQUET_START))):
            return CorruptDataError(f"The Parquet file {self.shown!r} is cut short or damaged: {error!s:.300}")
        return _misuse.wrong_file(self._path, CorruptDataError) or CorruptDataError(
            f"{self.shown!r} is not a Parquet file. Read CSV and other formats with pandas, and pass the DataFrame."
        )


def _check_times(column: pa.Array, name: str, first_row: int, shown: str) -> None:
    """Raises `ValueError` for a timestamp, at any depth of a column, that nanoseconds cannot hold."""

    def check(array: pa.Array) -> None:
        inner = values.without_lists(array)[1]
        if pa.types.is_struct(inner.type):
            for child in inner.flatten():
                check(child)
        elif pa.types.is_timestamp(inner.type):
            values.nanoseconds(inner.drop_null())

    try:
        refusals.converted(lambda count: check(column[:count]), len(column), name, first_row)
    except ValueError as error:
        raise ValueError(f"In {shown!r}: {error}") from None


def _most_rows_in_a_batch(group: pq.RowGroupMetaData) -> int:
    """Returns how many of a row group's rows make a batch of the usual size, as far as the footer tells."""
    size = 0
    for column in map(group.column, range(group.num_columns)):
        decoded = column.num_values * (_VALUE_BYTES.get(column.physical_type, 8) + _LEVEL_BYTES)
        size += max(decoded, column.total_uncompressed_size)
    return max(1, layout.BATCH_BYTES * group.num_rows // max(1, size))


class _RawFile(io.RawIOBase):
    """Gives the reader of a URL the rest of a file's methods, which Arrow asks for."""

    def __init__(self, reader: Any) -> None:
        self.read, self.seek, self.tell = reader.read, reader.seek, reader.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def chunks_of(reader: pa.RecordBatchReader, compression: str) -> Iterator[bytes]:
    """Yields the bytes of a Parquet file, with a row group for each batch."""
    sink = _Sink()
    # Trying a dictionary for floats or a tensor's values takes longer than all the rest, and seldom pays.
    repetitive = [f.name for f in reader.schema if not (pa.types.is_floating(f.type) or pa.types.is_nested(f.type))]
    options = {"compression": compression, "use_dictionary": repetitive, "write_page_checksum": True}
    with pq.ParquetWriter(sink, reader.schema, **options) as writer:
        for batch in reader:
            writer.write_batch(batch)
            yield from sink.taken()
    yield from sink.taken()


class _Sink(io.RawIOBase):
    """A file that keeps what is written until it is taken."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def taken(self) -> list[bytes]:
        pieces, self._pieces = self._pieces, []
        return pieces
