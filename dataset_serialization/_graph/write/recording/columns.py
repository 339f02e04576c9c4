"""The flat tensors of elements, as the columns of a table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import arrays
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Stacked, Varying


def parts_of(leaf: Leaf, tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns the dense tensors that one element's leaf is stored as. It works inside a function too."""
    if leaf.kind == leaf_kinds.RAGGED:
        splits, values = _decode_ragged(leaf, tensor, batched=False)
        return [values, *splits]
    if leaf.kind == leaf_kinds.SPARSE:
        return list(tf.raw_ops.DeserializeSparse(serialized_sparse=tensor, dtype=leaf.dtype))
    return [_encode(tensor) if leaf.kind == leaf_kinds.ENCODED else tensor]


def _decode_ragged(leaf: Leaf, tensor: tf.Tensor, batched: bool) -> Any:
    rank = len(leaf.parts) - 1
    return tf.raw_ops.RaggedTensorFromVariant(
        encoded_ragged=tensor,
        input_ragged_rank=-1,  # After a `batch`, one element is a vector of variants.
        output_ragged_rank=rank + batched,
        Tvalues=leaf.dtype,
        Tsplits=leaf.parts[-1].dtype if rank else tf.int64,
    )


def _encode(tensor: tf.Tensor) -> tf.Tensor:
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


def of_one(tensor: tf.Tensor) -> Stacked:
    array = arrays.to_array(tensor)
    return Stacked(array.reshape((1, *array.shape)))


def of_slices(leaf: Leaf, tensor: tf.Tensor) -> list[Stacked | Varying]:
    """Takes what `from_tensor_slices` holds for a ragged or sparse leaf, with at least one element."""
    if leaf.kind == leaf_kinds.SPARSE:
        indices, values, shape = map(arrays.to_array, parts_of(leaf, tensor))
        rows = np.searchsorted(indices[:, 0], np.arange(len(tensor) + 1))  # type: ignore[index,arg-type]
        shapes = np.tile(shape[1:], (len(tensor), 1))  # type: ignore[arg-type]
        return [_cut(np.ascontiguousarray(indices[:, 1:]), rows), _cut(values, rows), Stacked(shapes)]  # type: ignore[index]
    nested_splits, values = _decode_ragged(leaf, tensor, batched=True)
    rows, *inner = (np.asarray(splits).astype(np.int64) for splits in nested_splits)
    columns = []
    for splits, field in zip(inner, leaf.parts[1:], strict=True):
        # Each element has splits of its own, which start at 0.
        sizes = np.diff(rows) + 1
        own = splits[strings.positions_in(rows[:-1], rows[1:] + 1)] - np.repeat(splits[rows[:-1]], sizes)
        columns.append(Varying(own.astype(field.dtype), strings.offsets_of(sizes)))
        rows = splits[rows]
    return [_cut(arrays.to_array(values), rows), *columns]


def _cut(values: strings.Array, rows: np.ndarray) -> Varying:
    """Returns the column whose element `i` is `values[rows[i] : rows[i + 1]]`."""
    inner: Sequence[int] = values.shape[1:]
    if not inner:
        return Varying(values, rows)
    shapes = np.column_stack([np.diff(rows), np.tile(np.array(inner, np.int64), (len(rows) - 1, 1))])
    return Varying(values.reshape((values.size,)), rows * math.prod(inner), Stacked(shapes))
