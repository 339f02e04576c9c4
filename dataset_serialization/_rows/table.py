"""Defines `Table`, which holds elements as columns. docs/formats/blob.md describes how a blob stores one.

There are three kinds of column: `Stacked`, `Varying` and `Nested`. Indexing a column or a table selects rows, and a
column's `row` returns the value of one row.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dataset_serialization._errors import CorruptDataError
from dataset_serialization._io import memory
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Array, Strings

Selection = slice | np.ndarray  # A start and a stop, or int64 row numbers. Both must be in range.
_MAX_RANK = 254


@dataclasses.dataclass(slots=True)
class Stacked:
    """A column of tensors that all have one shape. Row `i` is `values[i]`."""

    values: Array

    def __getitem__(self, rows: Selection) -> "Stacked":
        values = self.values
        # `take` is several times faster than indexing for short rows, but first copies an array of any other layout.
        if type(rows) is np.ndarray and type(values) is np.ndarray and _is_plain(values):
            return Stacked(values.take(rows, axis=0))
        return Stacked(values[rows])

    def row(self, index: int) -> Any:
        values = self.values
        if type(values) is not Strings:
            return values[index]  # type: ignore[index]
        return values.item(index) if len(values.shape) == 1 else values[index : index + 1].to_numpy()[0]


@dataclasses.dataclass(slots=True)
class Varying:
    """A column of tensors whose shapes differ.

    Row `i` is `values[offsets[i] : offsets[i + 1]]`, in the shape `shapes.row(i)`.

    Attributes:
        shapes: None where every tensor is a vector.
    """

    values: Array
    offsets: np.ndarray
    shapes: "Stacked | Varying | None" = None

    def __getitem__(self, rows: Selection) -> "Varying":
        shapes = None if self.shapes is None else self.shapes[rows]
        if isinstance(rows, slice):
            offsets, part = _cut(self.offsets, rows, len(self.values))
            return Varying(self.values[part], offsets, shapes)
        starts, stops = strings.spans(self.offsets, rows, len(self.values))
        return Varying(strings.take_spans(self.values, starts, stops), strings.offsets_of(stops - starts), shapes)

    def row(self, index: int) -> Any:
        values: Any = self.values[strings.span(self.offsets, index, len(self.values))]
        if isinstance(values, Strings):
            values = values.to_numpy()
        if self.shapes is None:
            return values
        shape = self.shapes.row(index).tolist()
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) != len(values):
            raise strings.bad_offsets()
        try:
            return values.reshape(shape)[()]
        except ValueError as error:  # An empty array whose other sizes are too large for NumPy.
            raise strings.bad_offsets() from error


@dataclasses.dataclass(slots=True)
class Nested:
    """A column of datasets. Row `i` is the rows of `table` from `offsets[i]` to `offsets[i + 1]`."""

    table: "Table"
    offsets: np.ndarray

    def __getitem__(self, rows: Selection) -> "Nested":
        if isinstance(rows, slice):
            offsets, part = _cut(self.offsets, rows, self.table.count)
            return Nested(self.table[part], offsets)
        starts, stops = strings.spans(self.offsets, rows, self.table.count)
        return Nested(self.table[strings.positions_in(starts, stops)], strings.offsets_of(stops - starts))

    def row(self, index: int) -> "Table":
        return self.table[strings.span(self.offsets, index, self.table.count)]


Column = Stacked | Varying | Nested


def _is_plain(array: np.ndarray) -> bool:
    """Returns whether an array's values are aligned, and lie in row-major order with no gaps."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def _cut(offsets: np.ndarray, rows: slice, limit: int) -> tuple[np.ndarray, slice]:
    """Returns the offsets of a slice of rows, moved to start at 0, and the slice of the values that they cover."""
    part = offsets[rows.start : rows.stop + 1]
    strings.check_offsets(part, limit)
    return part - part[0], slice(int(part[0]), int(part[-1]))


@dataclasses.dataclass(slots=True)
class Table:
    """Holds `count` elements, as one column for each field that `leaves.fields` returns."""

    count: int
    columns: Sequence[Column]

    @classmethod
    def of_arrays(cls, arrays: Sequence[Array]) -> "Table":
        """Makes a table from arrays whose first axis counts the elements. Objects and text become `Strings`."""
        if len({len(array) for array in arrays}) != 1:
            raise ValueError(f"The arrays must have one length, but have {[len(array) for array in arrays]}.")
        return cls(len(arrays[0]), [Stacked(_stored_form(array)) for array in arrays])

    def __getitem__(self, rows: Selection) -> "Table":
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return Table(count, [column[rows] for column in self.columns])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in describe(self)[1])

    def pieces(self, most_bytes: int) -> Iterator["Table"]:
        """Yields the rows in slices of at most `most_bytes`, or of one row, however uneven the rows are."""
        size = self.nbytes
        if size <= most_bytes or self.count <= 1:
            yield self
            return
        rows = max(1, self.count * (most_bytes * 3 // 4) // size)
        for start in range(0, self.count, rows):
            yield from self[start : min(self.count, start + rows)].pieces(most_bytes)

    def mapped_files(self) -> list[memory.FileMap]:
        """Returns the memory maps that its arrays are views of."""
        arrays = describe(self)[1]
        buffers = [part for a in arrays for part in ((a.offsets, a.data) if isinstance(a, Strings) else (a,))]
        return list(dict.fromkeys(filter(None, map(memory.map_behind, buffers))))

    def forget_pages(self) -> None:
        """Drops the mapped files from the process's resident memory, so that a pass over them does not add up."""
        for mapped in self.mapped_files():
            mapped.forget(0, len(mapped))


def _stored_form(array: Array) -> Array:
    """Returns an array as a table holds it: strings as `Strings`, and numbers in native byte order."""
    if isinstance(array, Strings):
        return array
    if array.dtype.kind in "OSUT":
        return Strings.of(array)
    return array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array


def describe(table: Table) -> tuple[list[Any], list[Array]]:
    """Splits a table into its layout and a list of its arrays.

    The layout is JSON that describes the columns, and names each array by its index in the list.
    """
    arrays: list[Array] = []
    return [_described(column, arrays) for column in table.columns], arrays


def _described(column: Column, arrays: list[Array]) -> dict[str, Any]:
    """Returns the layout of one column, and appends its arrays to `arrays`."""
    # Not nested in `describe`: a recursive closure would keep the arrays alive until Python collects garbage.

    def number(array: Array) -> int:
        arrays.append(array)
        return len(arrays) - 1

    if isinstance(column, Stacked):
        return {"values": number(column.values)}
    if isinstance(column, Nested):
        return {"offsets": number(column.offsets), "columns": [_described(c, arrays) for c in column.table.columns]}
    described: dict[str, Any] = {"values": number(column.values), "offsets": number(column.offsets)}
    return described if column.shapes is None else {**described, "shapes": _described(column.shapes, arrays)}


def renumbered(layout: Any, number: Callable[[int], int]) -> Any:
    """Returns a layout in which the index `i` of each array is replaced by `number(i)`."""
    if isinstance(layout, list):
        return [renumbered(node, number) for node in layout]
    if isinstance(layout, dict):
        return {key: renumbered(node, number) for key, node in layout.items()}
    return number(layout)


SHAPE = Leaf(leaf_kinds.DENSE, "int64", (None,))  # The field of a column of shapes, and of offsets.


def assemble(leaves: Sequence[Leaf], count: int, layout: list[Any], arrays: Sequence[Array]) -> Table:
    """Builds a table from a layout and its arrays, which undoes `describe`. It checks types and sizes, but no value."""

    def array(number: int, field: Leaf, shape: leaf_kinds.Shape) -> Any:
        found = arrays[number]
        if field.dtype == leaf_kinds.STRING:
            is_typed = isinstance(found, Strings)
        else:
            is_typed = isinstance(found, np.ndarray) and found.dtype == leaf_kinds.numpy_dtype(field.dtype)
        _require(number >= 0 and is_typed and Leaf(field.kind, shape=shape).fits(found.shape))
        return found

    def column(field: Leaf, count: int, node: dict[str, Any]) -> Any:
        if field.kind == leaf_kinds.DATASET:
            offsets = array(node["offsets"], SHAPE, (count + 1,))
            return Nested(
                assemble(field.parts, row_count(node["columns"][0], arrays), node["columns"], arrays), offsets
            )
        if "offsets" not in node:
            values = array(node["values"], field, None)
            _require(values.shape[:1] == (count,) and field.fits(values.shape[1:]))
            return Stacked(values)
        shapes = column(SHAPE, count, node["shapes"]) if "shapes" in node else None
        _require(not field.is_fixed and (shapes is not None or field.shape in (None, (None,))))
        return Varying(array(node["values"], field, (None,)), array(node["offsets"], SHAPE, (count + 1,)), shapes)

    fields = leaf_kinds.fields(leaves)
    _require(len(fields) == len(layout) and count >= 0)
    return Table(count, [column(field, count, node) for field, node in zip(fields, layout, strict=True)])


def row_count(node: dict[str, Any], arrays: Sequence[Array]) -> int:
    """Returns the number of rows in one column of a layout."""
    return len(arrays[node["offsets"]]) - 1 if "offsets" in node else len(arrays[node["values"]])


def _require(condition: bool) -> None:
    if not condition:
        raise CorruptDataError("The rows are damaged: their columns do not fit the element spec.")
