"""Turns the tensors of elements, and those that `from_tensor_slices` holds, into the columns of a table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import arrays, ops, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Column, Stacked, Table, Varying
from dataset_serialization._rows.writing import TableWriter


def store_as_columns(pipeline: Pipeline) -> None:
    """Turns the ragged and sparse values of each `from_tensor_slices`, which are variants, into offsets and values."""
    last = row_sources.without_options(pipeline.root)
    for stage in pipeline.nodes():
        if stage.op in stage_table.FROM_SLICES and any(
            n.op == "Const" and n.dtype == ops.VARIANT for n in stage.inputs
        ):
            spec = pipeline.element_spec if stage is last else stage.spec
            leaves = () if spec is None else arrays.leaves_of(spec)
            if (table := table_of_slices(stage, leaves)) is not None:
                replacement = RowSource.of_table(leaves, table).to_stage(pipeline.library)
                replacement.spec, replacement.built = stage.spec, stage.built
                stage.become(replacement)


def table_of_slices(stage: Node, leaves: tuple[leaf_kinds.Leaf, ...]) -> Table | None:
    """Returns the rows of a `from_tensor_slices` without running it, or None if they are not plain constants."""
    if stage.controls or len(leaves) != len(stage.inputs) or any(n.op != "Const" or n.controls for n in stage.inputs):
        return None
    if not leaves or any(leaf.kind in (leaf_kinds.DATASET, leaf_kinds.ENCODED) for leaf in leaves):
        return None
    values = [node.constant_value() for node in stage.inputs]
    count = values[0].shape[0]
    if not count:
        return TableWriter(leaves).finish()
    found: list[Column] = []
    for leaf, value in zip(leaves, values, strict=True):
        found += [Stacked(arrays.to_array(value))] if leaf.kind == leaf_kinds.DENSE else _columns_of_slices(leaf, value)
    return Table(count, found)


def parts_of(leaf: Leaf, tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns the dense tensors that one element's leaf is stored as. It works inside a function too."""
    if leaf.kind == leaf_kinds.RAGGED:
        splits, values = _decode_ragged(leaf, tensor, batched=False)
        return [values, *splits]
    if leaf.kind == leaf_kinds.SPARSE:
        return list(tf.raw_ops.DeserializeSparse(serialized_sparse=tensor, dtype=leaf.dtype))
    return [_encode(tensor) if leaf.kind == leaf_kinds.ENCODED else tensor]


def _decode_ragged(leaf: Leaf, tensor: tf.Tensor, batched: bool) -> Any:
    """Returns the row splits and the values in a variant that holds one ragged tensor, or a batch of them."""
    rank = len(leaf.parts) - 1
    return tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=tensor,
        input_ragged_rank=-1,  # After a `batch`, one element is a vector of variants.
        output_ragged_rank=rank + batched,
        Tvalues=leaf.dtype,
        Tsplits=leaf.parts[-1].dtype if rank else tf.int64,
    )


def _encode(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a tensor as one string, after checking that it can be read back."""
    if tensor.dtype == tf.resource:
        raise SerializationError("The elements hold resource handles, which mean nothing in another process.")
    encoded = tf.io.serialize_tensor(tensor)
    try:
        tf.io.parse_tensor(encoded, tensor.dtype)
    except tf.errors.OpError as error:
        raise SerializationError(
            "The elements hold a value that TensorFlow cannot encode, such as a dataset inside an Optional or a "
            "batch of datasets. Flatten it before the stage that is recorded."
        ) from error
    return encoded


def column_of_one(tensor: tf.Tensor) -> Stacked:
    """Returns a column whose one row is the tensor."""
    array = arrays.to_array(tensor)
    return Stacked(array.reshape((1, *array.shape)))


def _columns_of_slices(leaf: Leaf, tensor: tf.Tensor) -> list[Stacked | Varying]:
    """Returns the columns of a ragged or sparse leaf of `from_tensor_slices`, which has at least one element."""
    if leaf.kind == leaf_kinds.SPARSE:
        indices, values, shape = map(arrays.to_array, parts_of(leaf, tensor))
        rows = np.searchsorted(indices[:, 0], np.arange(len(tensor) + 1))  # type: ignore[index,arg-type]
        shapes = np.tile(shape[1:], (len(tensor), 1))  # type: ignore[arg-type]
        return [_cut(np.ascontiguousarray(indices[:, 1:]), rows), _cut(values, rows), Stacked(shapes)]  # type: ignore[index]
    nested_splits, values = _decode_ragged(leaf, tensor, batched=True)
    rows, *inner = (np.asarray(splits).astype(np.int64) for splits in nested_splits)
    found = []
    for splits, field in zip(inner, leaf.parts[1:], strict=True):
        # Each element has splits of its own, which start at 0.
        sizes = np.diff(rows) + 1
        own = splits[strings.positions_in(rows[:-1], rows[1:] + 1)] - np.repeat(splits[rows[:-1]], sizes)
        found.append(Varying(own.astype(field.dtype), strings.offsets_of(sizes)))
        rows = splits[rows]
    return [_cut(arrays.to_array(values), rows), *found]


def _cut(values: strings.Array, rows: np.ndarray) -> Varying:
    """Returns the column whose element `i` is `values[rows[i] : rows[i + 1]]`."""
    inner: Sequence[int] = values.shape[1:]
    if not inner:
        return Varying(values, rows)
    shapes = np.column_stack([np.diff(rows), np.tile(np.array(inner, np.int64), (len(rows) - 1, 1))])
    return Varying(values.reshape((values.size,)), rows * math.prod(inner), Stacked(shapes))
