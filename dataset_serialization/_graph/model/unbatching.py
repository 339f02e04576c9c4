"""Takes batches apart. The `unbatch` of TensorFlow 2.14 crashes the process on a tensor that holds no values."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.model import row_functions, row_sources, stage_table
from dataset_serialization._graph.model.pipeline import Library, Node, make
from dataset_serialization._tensorflow import variants


def unbatched(batches: Node, rows: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Returns a stage that yields the rows of each batch."""
    if variants.are_never_empty(rows):
        return make(stage_table.UNBATCH.op, [batches], **variants.structure(rows))
    stage = make(stage_table.FLAT_MAP.op, [batches], Targuments=[], **variants.structure(rows))
    stage.definition.attr["f"].func.name = row_sources.add_functions(library, _slicing(tuple(rows)))
    return stage


@functools.lru_cache(maxsize=64)
def _slicing(rows: tuple[tf.TensorSpec, ...]) -> Library:
    def rows_of_batch(*batch: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorSliceDataset(components=batch, output_shapes=[spec.shape for spec in rows])

    return row_functions.trace(rows_of_batch, variants.batched(rows))
