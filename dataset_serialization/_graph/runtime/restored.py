"""The datasets that the reader returns."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import build, ops, stage_table
from dataset_serialization._graph.ir.build import NUMBER
from dataset_serialization._graph.ir.pipeline import (
    Library,
    Node,
    Pipeline,
    constant,
    make,
    set_attr,
    topological_order,
)
from dataset_serialization._graph.runtime import defer, evaluation
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._structure import coercion
from dataset_serialization._tensorflow import datasets, runtime, stages


class RestoredDataset(datasets.VariantDataset):
    """A dataset that remembers its parts, so that writing it again copies no tensor through protobuf."""

    def __init__(self, variant: tf.Tensor, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        super().__init__(variant, pipeline.element_spec)


def pipeline_of(dataset: RestoredDataset) -> Pipeline:
    """Returns the dataset's `Pipeline`. An attribute could collide with one of the user's, like `class_names`."""
    return dataset._pipeline


class TwoWayDataset(datasets.VariantDataset):
    """A dataset whose graph shows its batch size, and whose own iterators take a quicker way to the same elements.

    `tf.distribute` and Keras find a batch size only where a real `batch` stage makes the elements, row by row. They
    read the graph of `slow`, and so does the writer.
    """

    def __init__(self, slow: tf.data.Dataset, quick: tf.data.Dataset) -> None:
        self._quick = quick
        super().__init__(datasets.variant_of(slow), slow.element_spec, slow)

    def __iter__(self) -> Any:
        return iter(self._quick)


def _on_both_ways(name: str) -> Callable[..., tf.data.Dataset]:
    """Returns a version of the `Dataset` method `name` for a stage that keeps the batch size in sight."""

    @functools.wraps(getattr(datasets.Dataset, name))
    def method(self: TwoWayDataset, *arguments: Any, **keywords: Any) -> tf.data.Dataset:
        slow, quick = (getattr(way, name)(*arguments, **keywords) for way in (self._source, self._quick))
        return TwoWayDataset(slow, quick) if tf.executing_eagerly() else slow

    return method


def _on_quick_way(name: str) -> Callable[..., Any]:
    """Returns a version of the `Dataset` method `name` for a stage that hides the batch size anyway."""

    @functools.wraps(getattr(datasets.Dataset, name))
    def method(self: TwoWayDataset, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._quick, name)(*arguments, **keywords)

    return method


for _name in ("prefetch", "repeat", "shard", "skip", "take", "with_options"):
    setattr(TwoWayDataset, _name, _on_both_ways(_name))
for _name in ("flat_map", "interleave", "map", "reduce", "scan", "take_while", "unbatch"):
    setattr(TwoWayDataset, _name, _on_quick_way(_name))


def _on_numbers(name: str) -> Callable[..., tf.data.Dataset]:
    """Returns a version of the `Dataset` method `name` that defers the reading of the rows until after its stage."""
    plain = getattr(datasets.Dataset, name)

    @functools.wraps(plain)
    def method(self: "_MappedRows", *arguments: Any, **keywords: Any) -> tf.data.Dataset:
        before = self._lookup
        if before is None or not tf.executing_eagerly():
            return plain(self, *arguments, **keywords)
        stage = plain(datasets.VariantDataset(before.numbers.built, NUMBER), *arguments, **keywords)
        if (call := stages.call_of(stage)) is None:
            return plain(self, *arguments, **keywords)
        with runtime.on_host():
            lookup, library = (
                Lookup(before.source, build.over(_node_of(call, before.numbers), before.numbers)),
                Library(),
            )
            lookup.numbers.built = evaluation.variant_of(lookup.numbers, library)
            # A `repeat` has to stay beside its shuffle: tf.data fuses the two, which changes a seeded order.
            is_shuffled = any(node.op in stage_table.SHUFFLING for node in topological_order([lookup.numbers]))
            if lookup.hides_batch_size and not is_shuffled:
                variant = datasets.variant_of(plain(self, *arguments, **keywords))
            else:
                variant = evaluation.variant_of(lookup.stage(library), library)
        call.inputs[0] = self
        return MappedStage(variant, self.element_spec, lookup, call, type(stage))

    return method


def _node_of(call: stages.Call, source: Node) -> Node:
    """Returns the stage of an op call. Seeds that it would draw once are drawn here, where the writer finds them."""
    inputs = [make(value) if isinstance(value, str) else constant(value) for value in call.inputs[1:]]
    stage = make(call.op, [source, *inputs])
    for name, value in call.attrs.items():
        if value is not None:
            set_attr(stage.definition.attr[name], bool(value) if stage.attr(name).HasField("b") else value)
    if defer.is_unseeded_fixed_shuffle(stage):
        [position] = ops.input_positions(stage.definition, "seed")
        call.inputs[position] = tf.constant(1 + secrets.randbits(62), tf.int64)
        stage.inputs[position] = constant(call.inputs[position])
    return stage


class _MappedRows(datasets.VariantDataset):
    """Rows of a mapped file. The stages that only choose and order them work on their numbers."""

    _lookup: Lookup | None

    @functools.wraps(datasets.Dataset.batch)
    def batch(self, *arguments: Any, **keywords: Any) -> tf.data.Dataset:
        slow = datasets.Dataset.batch(self, *arguments, **keywords)
        call = stages.call_of(slow) if self._lookup and tf.executing_eagerly() else None
        if call is None or self._lookup is None:
            return slow
        with runtime.on_host():
            batch, library = _node_of(call, self._lookup.numbers), Library()
            if (gathering := self._lookup.batches(batch, library)) is None:
                return slow
            quick = MappedStage(evaluation.variant_of(gathering, library), slow.element_spec, None, call, type(slow))
        result = quick if build.drops_remainder(batch) else TwoWayDataset(slow, quick)
        datasets.set_batch_size(result, datasets.batch_size_of(slow))
        return result


for _name in ("shuffle", "global_shuffle", "shard", "skip", "take", "repeat", "with_options"):
    if hasattr(datasets.Dataset, _name):
        setattr(_MappedRows, _name, _on_numbers(_name))


class MappedDataset(_MappedRows, RestoredDataset):
    """A loaded dataset whose elements are mapped rows. The numbers of its `lookup` are built."""

    def __init__(self, variant: tf.Tensor, pipeline: Pipeline, lookup: Lookup) -> None:
        self._lookup = lookup
        super().__init__(variant, pipeline)


class MappedStage(_MappedRows):
    """What a call such as `shuffle` on mapped rows returns. After a `batch` it has no `lookup`."""

    def __init__(
        self, variant: tf.Tensor, element_spec: Any, lookup: Lookup | None, call: stages.Call, described_by: type
    ) -> None:
        self._lookup, self._call, self._described_by = lookup, call, described_by
        super().__init__(variant, element_spec, call.inputs[0])


def call_over_rows(stage: MappedStage) -> tuple[stages.Call, type]:
    """Returns the op call that gives the same elements from the rows themselves, and the class it was read from."""
    return stage._call, stage._described_by


def in_containers(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Does what `coerce_dataset_elements` does, and keeps a loaded dataset's row numbers and its quick way."""
    if isinstance(dataset, TwoWayDataset):
        return TwoWayDataset(*(in_containers(way, element_spec) for way in (dataset._source, dataset._quick)))
    coerced = coercion.coerce_dataset_elements(dataset, element_spec)
    if not isinstance(dataset, _MappedRows) or datasets.variant_of(coerced) is not datasets.variant_of(dataset):
        return coerced
    rows = _MappedRows(datasets.variant_of(dataset), coerced.element_spec, dataset)
    rows._lookup = dataset._lookup
    return rows
