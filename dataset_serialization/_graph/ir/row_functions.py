"""The function that takes the number of a row and the arrays of a table, and returns that element."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.ir.pipeline import Library
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import SHAPE
from dataset_serialization._tensorflow import variants

# Returns the tensor once the condition holds. Only for mapped rows does it check: the reader has checked all others.
Require = Callable[[Callable[[], tf.Tensor], tf.Tensor], tf.Tensor]


class Values(Protocol):
    """One array of a table, inside a function."""

    def gather(self, rows: tf.Tensor) -> tf.Tensor: ...

    def slice(self, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        """Only for a vector."""


class TensorValues:
    """The `Values` of an array in memory."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self._tensor = tensor

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.GatherV2(params=self._tensor, indices=rows, axis=0)

    def slice(self, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        if self._tensor.dtype.is_quantized:  # `Slice` has no kernel for them.
            return self.gather(tf.range(start, stop))
        return tf.slice(self._tensor, [start], [stop - start])


def fields_by_array(leaves: Sequence[Leaf], layout: Sequence[Any]) -> dict[int, Leaf]:
    """Returns what each array of the layout belongs to, which gives its dtype."""
    found: dict[int, Leaf] = {}
    for field, node in zip(leaf_kinds.fields(leaves), layout, strict=True):
        if "offsets" in node:
            found[node["offsets"]] = SHAPE
        if "columns" in node:
            found |= fields_by_array(field.parts, node["columns"])
        else:
            found[node["values"]] = field
            found |= fields_by_array([SHAPE], [node["shapes"]]) if "shapes" in node else {}
    return found


def trace(function: Callable[..., Any], signature: Sequence[tf.TensorSpec]) -> Library:
    """Returns the function, first, and those that it calls."""
    traced = tf.function(function, autograph=False).get_concrete_function(*signature)
    library = Library()
    library.add_traced([tf.compat.as_str(traced.name)])
    return library


class RowReader:
    """Adds the ops that read one row. If every column is stacked and dense, `row` may be a vector of rows."""

    def __init__(self, values: Sequence[Values], require: Require = lambda condition, tensor: tensor) -> None:
        self._values, self._require = values, require

    def element(
        self, leaves: Sequence[Leaf], layout: Sequence[Any], row: tf.Tensor, split: bool = False
    ) -> list[tf.Tensor]:
        """Returns the flat tensors of one row.

        With `split`, a ragged or sparse leaf is one variant for each of its rows, as `unbatch` takes it.
        """
        nodes = iter(layout)
        return [self._leaf(leaf, [next(nodes) for _ in leaf_kinds.fields([leaf])], row, split) for leaf in leaves]

    def _leaf(self, leaf: Leaf, nodes: list[Any], row: tf.Tensor, split: bool) -> tf.Tensor:
        if leaf.kind == leaf_kinds.DATASET:
            return self._dataset(leaf, nodes[0], row)
        parts = [self._tensor(field, node, row) for field, node in zip(leaf_kinds.fields([leaf]), nodes, strict=True)]
        if leaf.kind == leaf_kinds.RAGGED:
            return self._ragged(parts[0], parts[1:], split)
        if leaf.kind == leaf_kinds.SPARSE:
            values = self._require(lambda: tf.equal(_length(parts[0]), _length(parts[1])), parts[1])
            serialize = tf.raw_ops.SerializeManySparse if split else tf.raw_ops.SerializeSparse
            return serialize(sparse_indices=parts[0], sparse_values=values, sparse_shape=parts[2], out_type=tf.variant)
        return tf.io.parse_tensor(parts[0], leaf.dtype) if leaf.kind == leaf_kinds.ENCODED else parts[0]

    def _span(self, node: Any, row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        start, stop = tf.unstack(self._values[node["offsets"]].gather(row + [0, 1]), 2)  # noqa: RUF005
        return self._require(lambda: (start >= 0) & (start <= stop), start), stop

    def _tensor(self, field: Leaf, node: Any, row: tf.Tensor) -> tf.Tensor:
        values = self._values[node["values"]]
        if "offsets" not in node:
            return values.gather(row)
        flat = values.slice(*self._span(node, row))
        if "shapes" not in node:
            return flat
        shape = self._tensor(SHAPE, node["shapes"], row)
        shape = self._require(lambda: tf.reduce_all(shape >= 0, 0), shape)
        return tf.ensure_shape(tf.reshape(flat, shape), field.shape)

    def _ragged(self, values: tf.Tensor, nested_splits: list[tf.Tensor], split: bool) -> tf.Tensor:
        rows = _length(values)
        for splits in reversed(nested_splits):
            values = self._require(lambda: _are_splits(splits, rows), values)  # noqa: B023
            rows = _length(splits) - 1
        return tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=nested_splits, rt_dense_values=values, batched_input=split
        )

    def _dataset(self, leaf: Leaf, node: Any, row: tf.Tensor) -> tf.Tensor:
        """Returns a nested dataset, as a stage over its own rows of the inner table."""

        def recorded_row(inner: tf.Tensor) -> list[tf.Tensor]:
            return self.element(leaf.parts, node["columns"], inner)

        number = tf.TensorSpec([], tf.int64)
        function = tf.function(recorded_row, autograph=False).get_concrete_function(number)
        start, stop = self._span(node, row)
        return tf.raw_ops.MapDataset(
            input_dataset=tf.raw_ops.RangeDataset(start=start, stop=stop, step=1, **variants.structure([number])),
            other_arguments=function.captured_inputs,
            f=function,
            preserve_cardinality=True,
            use_inter_op_parallelism=False,
            **variants.structure(list(map(arrays.flat_spec, leaf.parts))),
        )


def _length(tensor: tf.Tensor) -> tf.Tensor:
    return tf.shape(tensor, tf.int64)[0]


def _are_splits(splits: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    rising = tf.reduce_all(splits[1:] >= splits[:-1], 0)
    return rising & tf.equal(splits[0], 0) & tf.equal(tf.cast(splits[-1], tf.int64), rows)
