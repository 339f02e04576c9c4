"""Reads one pass over a dataset as tables of rows, for `exporting`."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dataset_serialization._arrow.exporting import Elements
from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import arrays, ops, stage_table
from dataset_serialization._graph.write.capture import from_stages
from dataset_serialization._graph.write.recording import fetching
from dataset_serialization._rows.table import Table
from dataset_serialization._store.datasets import encoding, splitting
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import datasets, runtime, variants


def elements_of(dataset: tf.data.Dataset, document: Any = None) -> Elements:
    """Returns a dataset's elements. Pass `document` if its spec has stand-ins for classes that are not loaded."""
    tables, count = tables_of(dataset), int(dataset.cardinality())
    return Elements(
        codec.encode(dataset.element_spec) if document is None else document,
        ((None, table) for table in tables),
        count if count >= 0 else None,
        attributes=vars(dataset),
    )


def tables_of(dataset: tf.data.Dataset) -> Iterator[Table]:
    """Returns the elements of a finite dataset, a few megabytes at a time. The pass starts when the first is taken."""
    with runtime.on_host():
        is_endless, used = _look_at(dataset)
    if is_endless:
        raise ValueError("An infinite dataset cannot become a table. Limit it with take(), or leave out repeat().")

    def one_pass() -> Iterator[Table]:
        if datasets.overrides_iteration(dataset):
            yield encoding.table_of(dataset)
            return
        variant = datasets.variant_of(dataset)
        # tf.data's own prefetch would let a generator refill an array before it is read. But an unseeded
        # `Dataset.random` draws other seeds once a stage is added after it.
        if used is not None and not any(op in stage_table.RANDOM for op in used):
            variant = variants.for_one_pass(variant, True)
        may_batch = used is not None and not any(op in ops.PYTHON or randomness.is_random(op) for op in used)
        yield from fetching.tables(variant, arrays.leaves_of(dataset.element_spec), may_batch)

    return runtime.each_on_host(one_pass())


def _look_at(dataset: tf.data.Dataset) -> tuple[bool, set[str] | None]:
    """Returns whether a dataset is known to be endless, and the names of its ops if those can be found."""
    cardinality = dataset.cardinality()
    try:
        pipeline = from_stages.capture(dataset)
    except SerializationError:  # It cannot travel, but it can be read here.
        return cardinality == tf.data.INFINITE_CARDINALITY, None
    is_unknown = cardinality == tf.data.UNKNOWN_CARDINALITY
    is_endless = cardinality == tf.data.INFINITE_CARDINALITY or (is_unknown and splitting.repeats_for_ever(pipeline))
    return is_endless, pipeline.op_names()
