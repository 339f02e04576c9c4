"""The datasets that the reader returns."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import (
    Library,
    Node,
    Pipeline,
    constant,
    make,
    set_attr,
    topological_order,
)
from dataset_serialization._graph.ir.row_sources import NUMBER
from dataset_serialization._graph.runtime import defer, evaluation
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._tensorflow import datasets, runtime, stages


class RestoredDataset(datasets.VariantDataset):
    """A dataset that remembers its parts, so that writing it again copies no tensor through protobuf."""

    def __init__(self, variant: tf.Tensor, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        super().__init__(variant, pipeline.element_spec)


def pipeline_of(dataset: RestoredDataset) -> Pipeline:
    """Returns the dataset's `Pipeline`. An attribute could collide with one of the user's, like `class_names`."""
    return dataset._pipeline


def _on_numbers(name: str) -> Callable[..., tf.data.Dataset]:
    """Returns a version of the `Dataset` method `name` that defers the reading of the rows until after its stage."""
    plain = getattr(datasets.Dataset, name)

    @functools.wraps(plain)
    def method(self: "_MappedRows", *arguments: Any, **keywords: Any) -> tf.data.Dataset:
        if not tf.executing_eagerly():
            return plain(self, *arguments, **keywords)
        before = self._lookup
        stage = plain(datasets.VariantDataset(before.numbers.built, NUMBER), *arguments, **keywords)
        if (call := stages.call_of(stage)) is None:
            return plain(self, *arguments, **keywords)
        with runtime.on_host():
            lookup, library = defer.moved_past(_node_of(call, before.numbers), before), Library()
            lookup.numbers.built = evaluation.variant_of(lookup.numbers, library)
            # A `repeat` has to stay beside its shuffle: tf.data fuses the two, which changes a seeded order.
            is_shuffled = any(node.op in stage_table.SHUFFLING for node in topological_order([lookup.numbers]))
            if lookup.hides_batch_size and not is_shuffled:
                variant = datasets.variant_of(plain(self, *arguments, **keywords))
            else:
                variant = evaluation.variant_of(lookup.stage(library), library)
        call.inputs[0] = self
        return MappedStage(variant, lookup, call, type(stage))

    return method


def _node_of(call: stages.Call, source: Node) -> Node:
    """Returns the stage of an op call. Seeds that it would draw once are drawn here, where the writer finds them."""
    inputs = [make(value) if isinstance(value, str) else constant(value) for value in call.inputs[1:]]
    stage = make(call.op, [source, *inputs])
    for name, value in call.attrs.items():
        set_attr(stage.definition.attr[name], bool(value) if stage.attr(name).HasField("b") else value)
    if defer.is_unseeded_fixed_shuffle(stage):
        [position] = ops.input_positions(stage.definition, "seed")
        call.inputs[position] = tf.constant(1 + secrets.randbits(62), tf.int64)
        stage.inputs[position] = constant(call.inputs[position])
    return stage


class _MappedRows(datasets.VariantDataset):
    """Rows of a mapped file. The stages that only choose and order them work on their numbers."""

    _lookup: Lookup


for _name in ("shuffle", "global_shuffle", "shard", "skip", "take", "repeat"):
    if hasattr(datasets.Dataset, _name):
        setattr(_MappedRows, _name, _on_numbers(_name))


class MappedDataset(_MappedRows, RestoredDataset):
    """A loaded dataset whose elements are mapped rows. The numbers of its `lookup` are built."""

    def __init__(self, variant: tf.Tensor, pipeline: Pipeline, lookup: Lookup) -> None:
        self._lookup = lookup
        super().__init__(variant, pipeline)


class MappedStage(_MappedRows):
    """What a call such as `shuffle` on mapped rows returns."""

    def __init__(self, variant: tf.Tensor, lookup: Lookup, call: stages.Call, described_by: type) -> None:
        self._lookup, self._call, self._described_by = lookup, call, described_by
        super().__init__(variant, call.inputs[0].element_spec, call.inputs[0])


def call_over_rows(stage: MappedStage) -> tuple[stages.Call, type]:
    """Returns the op call that gives the same elements from the rows themselves, and the class it was read from."""
    return stage._call, stage._described_by


def seen_as(dataset: tf.data.Dataset, coerced: tf.data.Dataset) -> tf.data.Dataset:
    """Keeps the row numbers of a mapped dataset whose elements are only put into other containers."""
    if not isinstance(dataset, _MappedRows) or datasets.variant_of(coerced) is not datasets.variant_of(dataset):
        return coerced
    twin = _MappedRows(datasets.variant_of(dataset), coerced.element_spec, dataset)
    twin._lookup = dataset._lookup
    return twin
