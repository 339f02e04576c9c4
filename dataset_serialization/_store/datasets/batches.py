"""Describes the batches of a client whose rows are recorded batches.

Keras and `tf.distribute` find a batch size only where a `batch` stage makes the elements. So the reader takes such rows
apart and batches them again, by the field `batches` of their header: the size, and then how far each shorter batch is
from the end. That gives the stored batches only if the field is true of the rows.
"""

from collections.abc import Sequence

import numpy as np

from dataset_serialization._errors import parsing
from dataset_serialization._graph.ir.row_sources import Batches
from dataset_serialization._rows import checking
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core.stored_rows import RowsFormat

FIELD = "batches"
_MOST_SHORT_BATCHES = 1000  # Each costs the reader four stages.


def to_field(batches: Batches, count: int) -> list[int]:
    """Returns the header's field. It counts from the end, so that clients of different lengths share one graph."""
    return [batches.size, *(count - row for row in batches.short)]


def stated(rows_format: RowsFormat, count: int) -> Batches | None:
    """Returns the batches that the header states for a client of `count` rows, or None if its rows are no batches."""
    if FIELD not in rows_format.header:
        return None
    with parsing("the client's batches"):
        size, *from_the_end = map(int, rows_format.header[FIELD])
        if size <= 0 or not all(0 < row <= count for row in from_the_end):
            raise ValueError("they do not fit its rows")
    return Batches(size, tuple(count - row for row in from_the_end))


def measured(size: int, leaves: Sequence[Leaf], table: Table) -> Batches | None:
    """Returns the rows as batches of `size`, or None if batching them again would not give the same rows."""
    try:
        first, *others = checking.leading_sizes(leaves, table)
    except (TypeError, IndexError):  # A leaf of unknown rank holds a scalar.
        return None
    short = np.flatnonzero(first != size)
    are_batches = ((first > 0) & (first <= size)).all() and all((sizes == first).all() for sizes in others)
    return Batches(size, tuple(short.tolist())) if are_batches and len(short) <= _MOST_SHORT_BATCHES else None


def are_misstated(rows_format: RowsFormat, table: Table) -> bool:
    """Returns whether the header is untrue of the rows. Release 2 did not update it when it appended rows."""
    batches = stated(rows_format, table.count)
    return batches is not None and batches != measured(batches.size, rows_format.leaves, table)
