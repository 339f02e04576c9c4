"""Packs a table into bytes, for a reader that already knows its leaves. docs/formats/store.md describes them."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._io.file_io import Buffer
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Array, Strings, bytes_of
from dataset_serialization._rows.table import SHAPE, Column, Nested, Stacked, Table, Varying

_WORD = struct.Struct("<q")
# Written in place of the rank for a `Varying` column: one of vectors, or one with a column of shapes.
_VECTORS, _SHAPED = -1, -2


class Packer:
    """Packs and unpacks the tables of one element spec."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._fields = leaf_kinds.fields(leaves)
        is_plain = all(field.is_fixed and field.dtype != leaf_kinds.STRING for field in self._fields)
        # The shape and dtype of each column, if all are numeric with fixed shapes. Otherwise it is empty.
        self._plain = [(field.shape, leaf_kinds.numpy_dtype(field.dtype)) for field in self._fields if is_plain]

    def chunks(self, table: Table) -> list[Buffer]:
        """Returns the bytes of `pack` as views of the table's arrays."""
        out: list[Buffer] = []
        _put_table(out, self._fields, table)
        return out

    def chunks_of_runs(self, table: Table, bounds: Sequence[int]) -> Iterator[list[Buffer]]:
        """Yields the `chunks` of each run of rows between two neighbouring `bounds`.

        For short runs, this is several times faster than calling `chunks` on each slice of the table.
        """
        runs = itertools.pairwise(bounds)
        if not (self._plain and table.count and all(isinstance(column, Stacked) for column in table.columns)):
            yield from (self.chunks(table[start:stop]) for start, stop in runs)
            return
        self.chunks(table[0:0])  # Checks the dtypes and the shapes.
        views = [bytes_of(column.values) for column in table.columns]  # type: ignore[arg-type,union-attr]
        columns = [(view, len(view) // table.count) for view in views]
        for start, stop in runs:
            out: list[Buffer] = [_WORD.pack(stop - start)]
            for view, width in columns:
                out += view[start * width : stop * width], bytes(-(stop - start) * width % 8)
            yield out

    def pack(self, table: Table) -> bytes:
        return b"".join(self.chunks(table))

    def unpack(self, data: Buffer) -> Table:
        """Returns the table that was packed into `data`. Its arrays are views of `data`, and read-only if that is."""
        try:
            table, end = self._unpack_plain(data) if self._plain else _Cursor(data).whole(self._fields)
            if end == len(data) and table.count >= 0:
                return table
        except (ValueError, TypeError, OverflowError, struct.error):
            pass
        raise CorruptDataError("The rows are damaged: their bytes do not fit the element spec.")

    def _unpack_plain(self, data: Buffer) -> tuple[Table, int]:
        """Unpacks a table of only numeric columns with fixed shapes, and returns it with the position of its end.

        This is the usual client of a store, and is several times faster than `_Cursor`.
        """
        [count], position, columns = _WORD.unpack_from(data), 8, []
        for shape, dtype in self._plain:
            values = np.ndarray((count, *shape), dtype, data, position)  # type: ignore[misc]
            position += (values.nbytes + 7) & -8
            columns.append(Stacked(values))
        return Table(count, columns), position


def _put_table(out: list[Buffer], fields: Sequence[Leaf], table: Table) -> None:
    out.append(_WORD.pack(table.count))
    for field, column in zip(fields, table.columns, strict=True):
        _put_column(out, field, column)


def _put_column(out: list[Buffer], field: Leaf, column: Column) -> None:
    """Appends a column's chunks to `out`. Unless the field's shape is fixed, a header says how the rows are shaped."""
    if isinstance(column, Nested):
        _put_array(out, SHAPE, column.offsets)
        _put_table(out, leaf_kinds.fields(field.parts), column.table)
    elif isinstance(column, Stacked):
        shape = column.values.shape[1:]
        if shape != field.shape and not field.fits(shape):
            raise ValueError(f"A column has rows of the shape {shape}, and its spec has {field.shape}.")
        if not field.is_fixed:
            out.append(struct.pack(f"<{len(shape) + 1}q", len(shape), *shape))
        _put_array(out, field, column.values)
    else:
        out.append(struct.pack("<2q", _VECTORS if column.shapes is None else _SHAPED, len(column.values)))
        _put_array(out, field, column.values)
        _put_array(out, SHAPE, column.offsets)
        if column.shapes is not None:
            _put_column(out, SHAPE, column.shapes)


def _put_array(out: list[Buffer], field: Leaf, array: Array) -> None:
    """Appends an array's chunks to `out`, padded to a multiple of 8 bytes, after checking its dtype."""
    if isinstance(array, Strings) and field.dtype == leaf_kinds.STRING:
        array = array.trimmed()
        out.append(bytes_of(array.offsets))
        array = array.data
    elif isinstance(array, Strings) or field.dtype == leaf_kinds.STRING:
        raise ValueError(f"Only one of a column and its spec, of {field.dtype}, has strings.")
    elif array.dtype != leaf_kinds.numpy_dtype(field.dtype):
        raise ValueError(f"A column has the dtype {array.dtype}, and its spec has {field.dtype}.")
    out.append(bytes_of(array))
    if array.nbytes % 8:
        out.append(bytes(-array.nbytes % 8))


class _Cursor:
    """Reads a packed table from start to end. `Packer.unpack` turns its exceptions into `CorruptDataError`."""

    def __init__(self, data: Buffer) -> None:
        self._data, self._position = data, 0

    def whole(self, fields: Sequence[Leaf]) -> tuple[Table, int]:
        """Returns the table, and the position at which it ends."""
        return self._table(fields), self._position

    def _table(self, fields: Sequence[Leaf]) -> Table:
        count = self._size()
        return Table(count, [self._column(field, count) for field in fields])

    def _column(self, field: Leaf, count: int) -> Any:
        if field.kind == leaf_kinds.DATASET:
            offsets = self._array("int64", [count + 1])
            return Nested(self._table(leaf_kinds.fields(field.parts)), offsets)
        if field.is_fixed:
            return Stacked(self._array(field.dtype, [count, *field.shape]))  # type: ignore[misc]
        rank = self._word()
        if rank >= 0:
            shape = [self._size() for _ in range(rank)]
            if not field.fits(shape):
                raise ValueError
            return Stacked(self._array(field.dtype, [count, *shape]))
        if rank != _SHAPED and (rank != _VECTORS or field.shape not in (None, (None,))):
            raise ValueError
        values, offsets = self._array(field.dtype, [self._size()]), self._array("int64", [count + 1])
        if rank == _SHAPED and field is SHAPE:
            raise ValueError
        return Varying(values, offsets, self._column(SHAPE, count) if rank == _SHAPED else None)

    def _array(self, dtype: str, shape: Sequence[int]) -> Any:
        if dtype == leaf_kinds.STRING:
            offsets = self._array("int64", [math.prod(shape) + 1])
            return Strings(shape, offsets, self._array("uint8", [max(0, int(offsets[-1]))]))
        array = np.ndarray(shape, leaf_kinds.numpy_dtype(dtype), self._data, self._position)
        self._position += (array.nbytes + 7) & -8
        return array

    def _word(self) -> int:
        """Reads one signed 64-bit integer."""
        self._position += 8
        return _WORD.unpack_from(self._data, self._position - 8)[0]

    def _size(self) -> int:
        """Reads one 64-bit integer that must not be negative."""
        size = self._word()
        if size < 0:
            raise ValueError
        return size
