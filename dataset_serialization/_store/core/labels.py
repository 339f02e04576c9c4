"""Finds the field that `counts(by=...)` names, and counts its values."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Table
from dataset_serialization._structure import containers

Counts = dict[Any, int]

_SHAPES = (), (1,), (None,), (None, 1)


class Slot(int):
    """Stands for a leaf in an element's containers, and is that leaf's position."""


def slots(count: int) -> list[Slot]:
    """Returns a slot for each of an element's leaves."""
    return list(map(Slot, range(count)))


def find(structure: Any, by: str | int) -> int:
    """Returns the position of the leaf that `by` names, given an element's containers with a `Slot` for each leaf."""
    if isinstance(by, bool) or not isinstance(by, (str, int, np.integer)):
        raise TypeError(f"by must be the name of a field, or its position in a tuple, not {by!r:.100}.")
    named = {".".join(map(str, path)): slot for path, slot in _paths(structure, ())}
    if str(by) not in named:
        raise ValueError(f"The elements have no field {by!r}. They have {', '.join(map(repr, named))}.")
    return named[str(by)]


def _paths(structure: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Slot]]:
    """Yields each slot after the names or positions that lead to it."""
    if isinstance(structure, Slot):
        yield path, structure
    elif is_container(structure):
        names, children = containers.children(structure)
        for name, child in zip(names or range(len(children)), children, strict=True):
            yield from _paths(child, (*path, name))


def is_container(value: Any) -> bool:
    """Returns whether `containers.children` can take the value apart."""
    is_record = containers.attrs_fields(type(value)) is not None or hasattr(value, "__tf_flatten__")
    return is_record or isinstance(value, (Mapping, tuple, list))


def check_is_label(by: str | int, leaves: Sequence[Leaf]) -> None:
    """Raises `ValueError` unless the field, which has these leaves, is one label or a batch of labels."""
    is_dense = len(leaves) == 1 and leaves[0].kind == leaf_kinds.DENSE
    if not is_dense or leaves[0].shape not in _SHAPES or leaves[0].dtype.startswith("complex"):
        raise ValueError(f"{by!r} is no label: it does not hold one number or string for each example.")


def of_table(table: Table, leaves_before: Sequence[Leaf]) -> Counts:
    """Counts the values of the field that comes after those leaves."""
    column: Any = table.columns[len(leaf_kinds.fields(leaves_before))]
    return of_arrays([column.values.to_numpy() if isinstance(column.values, Strings) else column.values])


def of_arrays(arrays: Iterable[np.ndarray]) -> Counts:
    """Counts the values in the arrays, in sorted order. UTF-8 text becomes `str`, and every NaN is one label."""
    counts: collections.Counter[Any] = collections.Counter()
    for array in arrays:
        counts.update(value if value == value else math.nan for value in array.ravel().tolist())
    return {_as_text(value): counts[value] for value in sorted(counts, key=sort_key)}


def sort_key(label: Any) -> tuple[bool, Any]:
    """Orders labels by their values or their bytes, with NaN last."""
    return label != label, label.encode() if isinstance(label, str) else label


def _as_text(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
