"""One pass over a dataset, as tables of a few megabytes. Python does no work for each small element."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.write.recording import columns, fetch_loop, string_batches
from dataset_serialization._graph.write.recording.fetch_loop import STRING_BYTES, TABLE_BYTES
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Column, Nested, Table
from dataset_serialization._rows.writing import TableWriter
from dataset_serialization._tensorflow import variants

Count = Callable[[int, int], None]  # Is told of the elements and the bytes of nested datasets as they come.

_MOST_ROWS = 4096
_MOST_LOOPED = 256  # Each turn of the loop copies the list of the elements before it.
_MOST_SLOTTED_BYTES = 2 * TABLE_BYTES  # Few strings fill their slots.
_TABLE_SECONDS = 0.2  # Python sees Ctrl-C only between two tables.
_FETCHED_SINGLY = 200  # So many take less time than tracing the loop.
_LARGE_BYTES = 2**18  # Beside such an element, Python's work does not count.


def tables(
    variant: tf.Tensor, leaves: Sequence[Leaf], may_batch: bool = False, count: Count = lambda elements, size: None
) -> Iterator[Table]:
    """Yields the elements. A table may share memory with the dataset, so copy it before asking for the next.

    Args:
        variant: the dataset.
        leaves: from `arrays.leaves_of`.
        may_batch: whether a `batch` may follow the dataset, which is fastest. That holds on to arrays that Python
            stages may reuse, and lets tf.data run random ops in another order.
        count: may raise, to end a nested dataset that is too large.
    """
    flat = list(map(arrays.flat_spec, leaves))
    if may_batch and all(leaf.is_fixed for leaf in leaves):
        size = sum(spec.shape.num_elements() * _value_bytes(spec.dtype) for spec in flat)
        has_strings = any(spec.dtype == tf.string for spec in flat)
        if size < _LARGE_BYTES and not has_strings:
            return _batches(variant, flat, min(TABLE_BYTES // max(size, 1), _MOST_ROWS))
        if (
            size < _LARGE_BYTES
            and string_batches.takes(flat)
            and not 0 <= variants.cardinality(variant) <= _FETCHED_SINGLY
        ):
            return _batches_with_strings(variant, flat, _MOST_SLOTTED_BYTES // (size + string_batches.SLOT_BYTES))
    return _pulled(variants.new_iterator(variant, flat), tuple(leaves), count)


def _value_bytes(dtype: tf.DType) -> int:
    return STRING_BYTES if dtype == tf.string else dtype.size


def _batches(variant: tf.Tensor, flat: list[tf.TensorSpec], size: int) -> Iterator[Table]:
    stacked = variants.batched(flat)
    declared = variants.structure(stacked)
    batches = tf.raw_ops.BatchDatasetV2(input_dataset=variant, batch_size=size, drop_remainder=False, **declared)
    for batch in variants.elements(
        tf.raw_ops.PrefetchDataset(input_dataset=batches, buffer_size=1, **declared), stacked
    ):
        yield Table.of_arrays(list(map(arrays.to_array, batch)))


def _batches_with_strings(variant: tf.Tensor, flat: list[tf.TensorSpec], slots: int) -> Iterator[Table]:
    filled = string_batches.with_fillers(variant, flat, slots)
    for slotted in _batches(filled, [*flat, string_batches.IS_ELEMENT], slots):
        is_element: Any = slotted.columns[-1]
        table = Table(slotted.count, slotted.columns[:-1])
        yield table if is_element.values.all() else table[np.flatnonzero(is_element.values)]


def table_of_one(leaves: Sequence[Leaf], flat: Sequence[tf.Tensor], count: Count) -> Table:
    found: list[Column] = []
    for leaf, tensor in zip(leaves, flat, strict=True):
        if leaf.kind == leaf_kinds.DATASET:
            found.append(_nested(leaf, tensor, count))
        else:
            found += map(columns.of_one, columns.parts_of(leaf, tensor))
    return Table(1, found)


def _nested(leaf: Leaf, variant: tf.Tensor, count: Count) -> Nested:
    if variants.cardinality(variant) == tf.data.INFINITE_CARDINALITY:
        raise SerializationError("A nested dataset that has to be recorded never ends. Bound it with take().")
    writer, size = TableWriter(leaf.parts), 0
    for table in tables(variant, leaf.parts, count=count):
        count(table.count, table.nbytes)
        size += table.nbytes
        writer.append(table)
    count(0, -size)  # The caller counts the bytes of the whole element.
    return Nested(writer.finish(), np.array([0, writer.count], np.int64))


def _pulled(iterator: tf.Tensor, leaves: tuple[Leaf, ...], count: Count) -> Iterator[Table]:
    """Takes large or slow elements one by one, and runs of others through a loop of ops."""
    declared = variants.structure(list(map(arrays.flat_spec, leaves)))
    can_loop = all(leaf.kind not in (leaf_kinds.DATASET, leaf_kinds.ENCODED) for leaf in leaves)
    fetched, rows, loop = 0, 1, None
    while True:
        started = time.monotonic()
        if rows == 1:
            try:
                table = table_of_one(leaves, tf.raw_ops.IteratorGetNext(iterator=iterator, **declared), count)
            except tf.errors.OutOfRangeError:
                return
            has_ended = False
        else:
            loop = loop or fetch_loop.Loop(iterator, leaves)
            table, has_ended = loop.fetch(rows)
        seconds = time.monotonic() - started
        if table.count:
            yield table
        if has_ended:
            return
        fetched += table.count
        if can_loop and fetched >= _FETCHED_SINGLY:
            is_large = table.nbytes > table.count * _LARGE_BYTES
            in_time = int(table.count * _TABLE_SECONDS / max(seconds, 1e-6))
            rows = 1 if is_large else max(1, min(4 * table.count, in_time, _MOST_LOOPED))
