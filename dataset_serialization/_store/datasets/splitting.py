"""Adds one side of a split to any pipeline, as stages.

before:  client
after:   zip(client, marks).filter(mark).map(element).assert_cardinality(size)
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.analysis import order, sizes
from dataset_serialization._graph.ir import handles, stage_table
from dataset_serialization._graph.ir.pipeline import ARGUMENT, Node, Pipeline, constant
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._options import DEFAULT_MAX_ELEMENTS
from dataset_serialization._store.datasets import preprocessing
from dataset_serialization._tensorflow import datasets, specs

_REMEDY = "Split first, and shuffle or repeat in a preprocess() that follows."


def check_order_is_fixed(pipeline: Pipeline) -> None:
    """Raises `ValueError` if a position could hold another example on another pass."""
    if reason := order.why_order_varies(ProgramIndex(pipeline), order.Between.PASSES):
        raise ValueError(f"It may give other examples on each pass, as {reason}, so its sides would mix. {_REMEDY}")


def count(pipeline: Pipeline, dataset: tf.data.Dataset) -> int:
    """Returns the number of elements in the pipeline's dataset. It makes a pass only if it has to."""
    size = int(dataset.cardinality())
    if size == tf.data.UNKNOWN_CARDINALITY and not repeats_for_ever(pipeline):
        # A repeat inside a function may hide that it never ends.
        limit = DEFAULT_MAX_ELEMENTS if stage_table.REPEATING.intersection(pipeline.op_names()) else -1
        with datasets.without_debug_mode():
            size = int(dataset.take(limit).reduce(np.int64(0), _one_more))
        size = tf.data.INFINITE_CARDINALITY if size == limit else size
    if size < 0:
        raise ValueError(f"It is endless, so no share of it can be held out. {_REMEDY}")
    return size


@tf.autograph.experimental.do_not_convert
def _one_more(total: tf.Tensor, element: Any) -> tf.Tensor:
    return total + 1


def repeats_for_ever(pipeline: Pipeline) -> bool:
    """Returns whether the pipeline is endless, even where a `filter` hides that from `cardinality`."""
    return sizes.is_endless(pipeline.root, ProgramIndex(pipeline))


def keep(pipeline: Pipeline, is_kept: np.ndarray) -> None:
    """Adds the stages that yield only the marked elements."""
    flat = tuple(specs.flat_tensor_specs(pipeline.element_spec))
    arguments = [Node(ARGUMENT) for _ in range(3)]
    added = preprocessing.to_pipeline(_traced(flat), arguments, flat)
    handles.isolate(added)
    values = pipeline.root, constant(is_kept, tf.bool), constant(int(is_kept.sum()), tf.int64)
    given = dict(zip(arguments, values, strict=True))
    for node in added.nodes():  # The pipeline's nodes stay the same objects, as the audit knows some of them.
        node.inputs = [given.get(source, source) for source in node.inputs]
    pipeline.library.update(added.library)
    pipeline.root = added.root


@functools.lru_cache(maxsize=16)
def _traced(flat: tuple[tf.TensorSpec, ...]) -> Any:
    """Returns the function that adds those stages to a dataset with these flat specs."""
    plain = tf.autograph.experimental.do_not_convert

    def one_side(variant: tf.Tensor, is_kept: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        marks = datasets.Dataset.from_tensor_slices(is_kept)
        marked = datasets.Dataset.zip((datasets.VariantDataset(variant, flat), marks))
        side = marked.filter(plain(lambda element, mark: mark)).map(plain(lambda element, mark: element))
        return datasets.variant_of(side.apply(tf.data.experimental.assert_cardinality(size)))

    signature = tf.TensorSpec([], tf.variant), tf.TensorSpec([None], tf.bool), tf.TensorSpec([], tf.int64)
    with datasets.without_debug_mode():
        return tf.function(one_side, autograph=False).get_concrete_function(*signature)
