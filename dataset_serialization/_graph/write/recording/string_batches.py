"""Batches of elements with strings, whose size in memory is bounded though `batch` counts only elements.

Each element takes one slot of a batch, and one more for every `SLOT_BYTES` of its strings. Those hold fillers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._tensorflow import runtime, variants

SLOT_BYTES = 2**16
IS_ELEMENT = tf.TensorSpec([], tf.bool)
_MOST_PADDED_RANK = 8


def takes(flat: Sequence[tf.TensorSpec]) -> bool:
    """`Pad`, which adds the fillers, lacks some kernels. For `unbatch`, see `model/unbatching.py`."""
    can_pad = all(len(spec.shape) < _MOST_PADDED_RANK and spec.dtype not in (tf.qint16, tf.quint16) for spec in flat)
    return can_pad and variants.are_never_empty(flat)


def with_fillers(variant: tf.Tensor, flat: Sequence[tf.TensorSpec], slots: int) -> tf.Tensor:
    """Returns the elements and their fillers, each with one more tensor that tells which it is."""
    return runtime.call(_traced(tuple(flat), slots), variant)


@functools.lru_cache(maxsize=64)
def _traced(flat: tuple[tf.TensorSpec, ...], slots: int) -> Any:
    def spread(*tensors: tf.Tensor) -> list[tf.Tensor]:
        tf.timestamp()  # tf.data leaves a stateful function in sequence, and threads would cost more than this one.
        sizes = [_slots_filled(tensor) for tensor in tensors if tensor.dtype == tf.string]
        count = tf.minimum(functools.reduce(tf.add, sizes), slots - 1)
        ranks = {len(spec.shape) for spec in (*flat, IS_ELEMENT)}
        paddings = {rank: count * [[0, 1], *[[0, 0]] * rank] for rank in ranks}
        runs = [*(tf.expand_dims(tensor, 0) for tensor in tensors), tf.constant([True])]
        return [tf.raw_ops.Pad(input=run, paddings=paddings[len(run.shape) - 1]) for run in runs]

    function = tf.function(spread, autograph=False).get_concrete_function(*flat)

    def build(variant: tf.Tensor) -> tf.Tensor:
        runs = tf.raw_ops.MapDataset(
            input_dataset=variant,
            other_arguments=[],
            f=function,
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            **variants.structure(variants.batched([*flat, IS_ELEMENT])),
        )
        return tf.raw_ops.UnbatchDataset(input_dataset=runs, **variants.structure([*flat, IS_ELEMENT]))

    return tf.function(build, autograph=False).get_concrete_function(tf.TensorSpec([], tf.variant))


def _slots_filled(strings: tf.Tensor) -> tf.Tensor:
    lengths = tf.strings.length(strings)
    if not strings.shape.rank:
        return lengths // SLOT_BYTES
    return tf.cast(tf.reduce_sum(tf.cast(lengths, tf.int64)) // SLOT_BYTES, tf.int32)
