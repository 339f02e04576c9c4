"""Reads the flat tensors that a stage declares for its elements."""

import tensorflow as tf

from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._tensorflow import specs

# A `tf.cond` that returns a dataset may declare its elements in attributes that start so. TensorFlow ignores those.
BRANCH_PREFIX = "_dataset_"
_SOURCES_OF_STRINGS = stage_table.having(stage_table.Fact.GIVES_STRINGS)


def flat_layout(stage: Node) -> specs.Layout:
    """Returns the tensors of a stage's elements, as its attributes declare them; none if they do not."""
    if stage.op in _SOURCES_OF_STRINGS:
        return ((ops.STRING, ()),)
    if stage.op in stage_table.FROM_SPARSE_SLICES:
        int64 = tf.int64.as_datatype_enum
        return (int64, (None, None)), (stage.attr("Tvalues").type, (None,)), (int64, (None,))
    prefix = BRANCH_PREFIX if stage.op in ops.BRANCHES else ""
    types = stage.attr(f"{prefix}output_types").list.type or stage.attr("Toutput_types").list.type
    shapes = [
        None if shape.unknown_rank else tuple([None if dim.size == -1 else dim.size for dim in shape.dim])
        for shape in stage.attr(f"{prefix}output_shapes").list.shape
    ]
    return tuple(zip(types, shapes, strict=True)) if len(types) == len(shapes) else ()


def flat_specs(stage: Node) -> list[tf.TensorSpec]:
    """Returns `flat_layout` as specs."""
    return [tf.TensorSpec(shape, dtype) for dtype, shape in flat_layout(stage)]
