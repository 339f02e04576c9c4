"""Joins a series of tables into one, in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.spooling import Spooler
from dataset_serialization._rows.strings import Array, Strings, bytes_of
from dataset_serialization._rows.table import SHAPE, Nested, Stacked, Table, Varying

_FILLED_AT_ONCE = 2**16


class TableWriter:
    """Collects rows into one table.

    A column of the result is `Stacked` if all its rows have one shape, even if they arrived as `Varying`.

    Args:
        leaves: the leaves of the elements.
        spooler: holds the bytes. By default they stay in memory.
    """

    def __init__(self, leaves: Sequence[Leaf], spooler: Spooler | None = None) -> None:
        spooler = spooler or Spooler(None)
        self.count = 0
        self._writers: list[Any] = [
            _DatasetWriter(field, spooler) if field.kind == leaf_kinds.DATASET else _TensorWriter(field, spooler)
            for field in leaf_kinds.fields(leaves)
        ]

    def append(self, table: Table) -> None:
        """Copies the table's rows."""
        if table.count:
            for writer, column in zip(self._writers, table.columns, strict=True):
                writer.append(column)
            self.count += table.count

    def finish(self) -> Table:
        """Returns the rows. Columns that went to disk are mapped. Nothing is appended afterwards."""
        return Table(self.count, [writer.finish() for writer in self._writers])


def concatenate(leaves: Sequence[Leaf], tables: Iterable[Table]) -> Table:
    """Returns the rows of all the tables as one table, in memory."""
    writer = TableWriter(leaves)
    for table in tables:
        writer.append(table)
    return writer.finish()


class _OffsetWriter:
    """Joins arrays of offsets into one, by shifting each to start where the one before ended."""

    def __init__(self, spooler: Spooler) -> None:
        self._spool = spooler.new_spool()
        self._spool.append(bytes(8))
        self._end = 0

    def append(self, offsets: np.ndarray) -> None:
        """Appends offsets, which must start at 0."""
        self._spool.append(bytes_of(offsets[1:] + self._end))
        self._end += int(offsets[-1])

    def finish(self) -> np.ndarray:
        return self._spool.finish().view(np.int64)


class _ValueWriter:
    """Joins arrays of one dtype end to end. `finish` gives the result its shape."""

    def __init__(self, dtype: str, spooler: Spooler) -> None:
        self._dtype, self._data = dtype, spooler.new_spool()
        self._offsets = _OffsetWriter(spooler) if dtype == leaf_kinds.STRING else None
        self._longest = self.size = 0

    def append(self, values: Any) -> None:
        self.size += values.size
        if self._offsets is not None:
            values = values.trimmed()
            self._longest = max(self._longest, int(np.diff(values.offsets).max(initial=0)))
            self._offsets.append(values.offsets)
            values = values.data
        elif values.dtype != leaf_kinds.numpy_dtype(self._dtype):
            raise ValueError(f"A column has the dtype {values.dtype}, and its spec has {self._dtype}.")
        self._data.append(bytes_of(values))

    def finish(self, shape: Sequence[int]) -> Array:
        if self._offsets is not None:
            return Strings(shape, self._offsets.finish(), self._data.finish(), self._longest)
        return self._data.finish().view(leaf_kinds.numpy_dtype(self._dtype)).reshape(shape)


class _TensorWriter:
    """Collects a column of dense tensors. It writes offsets and shapes only once two rows differ in shape."""

    def __init__(self, field: Leaf, spooler: Spooler) -> None:
        self._field, self._spooler = field, spooler
        self._values = _ValueWriter(field.dtype, spooler)
        self._count = 0
        self._shape: tuple[int, ...] | None = None  # Of the first row.
        self._offsets: _OffsetWriter | None = None
        self._shapes: _TensorWriter | None = None

    def append(self, column: Stacked | Varying) -> None:
        if isinstance(column, Varying):
            count = len(column.offsets) - 1
            column = column[0:count]
        else:
            count = len(column.values)
        shape = _common_shape(column)
        if not self._count:
            self._shape = shape
        if self._offsets is None and (shape is None or shape != self._shape):
            self._offsets = _OffsetWriter(self._spooler)
            self._shapes = None if self._field.shape == (None,) else _TensorWriter(SHAPE, self._spooler)
            self._repeat_shape(self._shape or (), self._count)
        if self._offsets is not None and shape is not None:
            self._repeat_shape(shape, count)
        elif self._offsets is not None and isinstance(column, Varying):
            self._write_offsets_and_shapes(column.offsets, column.shapes or Stacked(np.diff(column.offsets)[:, None]))
        self._values.append(column.values)
        self._count += count

    def _repeat_shape(self, shape: tuple[int, ...], count: int) -> None:
        """Writes the offsets and the shapes of `count` rows that all have this shape."""
        for start in range(0, count, _FILLED_AT_ONCE):
            rows = min(_FILLED_AT_ONCE, count - start)
            shapes = np.broadcast_to(np.array(shape, np.int64), (rows, len(shape)))
            self._write_offsets_and_shapes(np.arange(rows + 1) * math.prod(shape), Stacked(shapes))

    def _write_offsets_and_shapes(self, offsets: np.ndarray, shapes: Stacked | Varying) -> None:
        self._offsets.append(offsets)  # type: ignore[union-attr]
        if self._shapes is not None:
            self._shapes.append(shapes)

    def finish(self) -> Stacked | Varying:
        if self._offsets is not None:
            shapes = None if self._shapes is None else self._shapes.finish()
            return Varying(self._values.finish([self._values.size]), self._offsets.finish(), shapes)
        shape = self._shape if self._count else [size or 0 for size in self._field.shape or ()]
        return Stacked(self._values.finish([self._count, *shape]))  # type: ignore[misc]


def _common_shape(column: Stacked | Varying) -> tuple[int, ...] | None:
    """Returns the shape that all rows of a column have, or None if they differ."""
    if isinstance(column, Stacked):
        return column.values.shape[1:]
    shapes: Any = np.diff(column.offsets)[:, None] if column.shapes is None else column.shapes.values
    if isinstance(column.shapes, Varying):
        rank = _common_shape(column.shapes)
        if rank is None:
            return None
        shapes = shapes.reshape(len(column.offsets) - 1, *rank)
    return tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else None


class _DatasetWriter:
    """Collects a column of nested datasets."""

    def __init__(self, field: Leaf, spooler: Spooler) -> None:
        self._rows, self._offsets = TableWriter(field.parts, spooler), _OffsetWriter(spooler)

    def append(self, column: Nested) -> None:
        column = column[0 : len(column.offsets) - 1]
        self._rows.append(column.table)
        self._offsets.append(column.offsets)

    def finish(self) -> Nested:
        return Nested(self._rows.finish(), self._offsets.finish())
