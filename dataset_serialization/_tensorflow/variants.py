"""Asks about, iterates over and sets options on a dataset that is only a variant tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._tensorflow import protos


def cardinality(variant: tf.Tensor) -> int:
    return int(tf.raw_ops.DatasetCardinality(input_dataset=variant))


def batch_size(variant: tf.Tensor) -> int:
    """Returns the size of the last `batch`, or -1 if a later stage hides it."""
    try:
        return int(tf.raw_ops.ComputeBatchSize(input_dataset=variant))
    except tf.errors.OpError:  # Some stage has no graph.
        return -1


def structure(flat: Sequence[tf.TensorSpec]) -> dict[str, list[Any]]:
    """Returns the attributes with which a dataset's op declares these tensors."""
    return {"output_types": [spec.dtype for spec in flat], "output_shapes": [spec.shape for spec in flat]}


def batched(flat: Sequence[tf.TensorSpec]) -> list[tf.TensorSpec]:
    """Returns the specs of a batch of such tensors, of any length."""
    return [tf.TensorSpec(tf.TensorShape([None]).concatenate(spec.shape), spec.dtype) for spec in flat]


def are_never_empty(flat: Sequence[tf.TensorSpec]) -> bool:
    """Whether each tensor is sure to hold a value."""
    return all(spec.dtype == tf.variant or spec.shape.num_elements() for spec in flat)


def with_options(variant: tf.Tensor, options: protos.DatasetOptions) -> tf.Tensor:
    """Returns the dataset with these options on top of its own."""
    # The op does not use its declared structure.
    declared = structure([tf.TensorSpec([], tf.int64)])
    return tf.raw_ops.OptionsDataset(input_dataset=variant, serialized_options=options.SerializeToString(), **declared)


def without_lookahead(variant: tf.Tensor) -> tf.Tensor:
    """Returns the dataset with options that keep tf.data from adding stages which run ahead of the consumer."""
    options = unoptimized()
    # TensorFlow 2.14 has it among the optimizations.
    (options if hasattr(options, "warm_start") else options.optimization_options).warm_start = False
    return with_options(variant, options)


def for_one_pass(variant: tf.Tensor, tunes: bool) -> tf.Tensor:
    """Leaves out the last `prefetch` that tf.data would add and keep enlarging, and without `tunes` its tuner too.

    Freeing an iterator can wait for the tuner's next turn, which may be as far off as the pass was long.
    """
    options = protos.DatasetOptions()
    options.optimization_options.inject_prefetch = False
    if not tunes:
        options.autotune_options.enabled = False
    return with_options(variant, options)


def unoptimized() -> protos.DatasetOptions:
    """Returns the options under which an iterator starts soonest."""
    options = protos.DatasetOptions()
    options.autotune_options.enabled = False
    options.optimization_options.apply_default_optimizations = False
    options.optimization_options.inject_prefetch = False
    return options


def new_iterator(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> tf.Tensor:
    """Starts a pass over a dataset, and returns the handle of its iterator."""
    iterator = tf.raw_ops.AnonymousIteratorV3(**structure(flat))
    tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
    return iterator


def elements(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> Iterator[list[tf.Tensor]]:
    """Yields each element as its flat tensors."""
    iterator, declared = new_iterator(variant, flat), structure(flat)
    while True:
        try:
            yield tf.raw_ops.IteratorGetNext(iterator=iterator, **declared)
        except tf.errors.OutOfRangeError:
            return


def starts_warm(variant: tf.Tensor) -> bool:
    """Whether a new iterator computes elements before any is asked for."""
    options = protos.DatasetOptions.FromString(tf.raw_ops.GetOptions(input_dataset=variant).numpy())
    return (options if hasattr(options, "warm_start") else options.optimization_options).warm_start
