"""Checks all the offsets and shapes of a table at once, and measures its rows.

Without this check, a wrong offset is found only when its row is read.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import SHAPE, Column, Nested, Stacked, Table, Varying

_ROWS_AT_ONCE = 2**16


def check(leaves: Sequence[Leaf], table: Table) -> None:
    """Raises `CorruptDataError` unless every offset, shape and row split of the table fits its values."""
    columns = iter(table.columns)
    for leaf in leaves:
        fields = leaf_kinds.fields([leaf])
        own: list[Any] = [next(columns) for _ in fields]
        for field, column in zip(fields, own, strict=True):
            _check_column(field, column)
        for rows in _blocks(table.count) if leaf.kind in (leaf_kinds.RAGGED, leaf_kinds.SPARSE) else ():
            parts = [column[rows] for column in own]
            if leaf.kind == leaf_kinds.RAGGED:
                _check_splits(parts[0], parts[1:])
            else:
                _require((lengths(parts[0]) == lengths(parts[1])).all())
            if rows.start:
                table.forget_pages()


def _blocks(count: int) -> Iterator[slice]:
    """Divides `count` rows into slices, so that a check needs little memory."""
    return (slice(start, min(count, start + _ROWS_AT_ONCE)) for start in range(0, count, _ROWS_AT_ONCE))


def _check_column(field: Leaf, column: Column) -> None:
    if isinstance(column, Nested):
        strings.check_offsets(column.offsets, column.table.count)
        check(field.parts, column.table)
        return
    if isinstance(column.values, Strings):
        strings.check_offsets(column.values.offsets, len(column.values.data))
    if isinstance(column, Stacked):
        return
    strings.check_offsets(column.offsets, len(column.values))
    if column.shapes is not None:
        _check_column(SHAPE, column.shapes)
        for rows in _blocks(len(column.offsets) - 1):
            _check_shapes(field, column[rows])


def _check_shapes(field: Leaf, column: Varying) -> None:
    """Checks that each row's shape fits the field, and has as many values as the row's offsets give it."""
    sizes, offsets = as_vectors(column.shapes)
    ranks = np.diff(offsets)
    # In floats, which do not wrap around.
    products = np.where(ranks > 0, np.multiply.reduceat(np.append(sizes, 1).astype(float), offsets[:-1]), 1)
    _require((sizes >= 0).all() and (products == np.diff(column.offsets)).all())
    if field.shape is not None:
        _require((ranks == len(field.shape)).all())
        shapes = sizes.reshape(len(ranks), len(field.shape))
        _require(all(size is None or (shapes[:, axis] == size).all() for axis, size in enumerate(field.shape)))


def _check_splits(values: Column, nested_splits: Sequence[Column]) -> None:
    """Checks the row splits of a ragged leaf: in each row, they rise from 0 to the length of the next level."""
    rows = lengths(values)
    for column in reversed(nested_splits):
        splits, offsets = as_vectors(column)
        _require((np.diff(offsets) > 0).all())
        falls = splits[1:] < splits[:-1]
        falls[offsets[1:-1] - 1] = False  # Where the next element starts.
        _require(not falls.any() and not splits[offsets[:-1]].any() and (splits[offsets[1:] - 1] == rows).all())
        rows = np.diff(offsets) - 1


def as_vectors(column: Any) -> tuple[Any, np.ndarray]:
    """Returns the values of a column of vectors, end to end, and their offsets."""
    if isinstance(column, Varying):
        return column.values, column.offsets
    count, length = column.values.shape
    return column.values.reshape((count * length,)), np.arange(count + 1) * length


def lengths(column: Any) -> np.ndarray:
    """Returns the size of the first axis of the tensor in each row of a column."""
    if isinstance(column, Stacked):
        return np.full(*column.values.shape[:2])
    if column.shapes is None:
        return np.diff(column.offsets)
    sizes, offsets = as_vectors(column.shapes)
    return sizes[offsets[:-1]]


def leading_sizes(leaves: Sequence[Leaf], table: Table) -> Iterator[np.ndarray]:
    """Yields, for each leaf, the size of its first axis in each row. The leaves must be dense, ragged or sparse."""
    columns = iter(table.columns)
    for leaf in leaves:
        own = [next(columns) for _ in leaf_kinds.fields([leaf])]
        if leaf.kind == leaf_kinds.SPARSE:
            sizes, offsets = as_vectors(own[2])
            yield sizes[offsets[:-1]]
        else:
            yield lengths(own[0]) if len(own) == 1 else lengths(own[1]) - 1


def _require(condition: Any) -> None:
    if not condition:
        raise strings.bad_offsets()
