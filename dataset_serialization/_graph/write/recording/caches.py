"""Finds the caches and snapshots that have to be recorded, by looking into them without changing them.

The receiver's cache starts empty and fills from its input. That gives the sender's values only if the input is not
random, and has not changed since the sender's cache was filled.
"""

import itertools
import os
from collections.abc import Iterator

import tensorflow as tf

from dataset_serialization._graph.analysis import effects, file_names, randomness
from dataset_serialization._graph.ir import layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Origin, Pipeline, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._graph.write.capture.resources import Resources
from dataset_serialization._graph.write.recording import bounds
from dataset_serialization._options import READ_FILES, WRITE_FILES
from dataset_serialization._tensorflow import datasets, protos, specs, variants
from dataset_serialization._tensorflow.variants import IteratorState

RANDOM_CACHE = "keeps random values"


def to_record(
    stages: list[Node], pipeline: Pipeline, resources: Resources, reasons: dict[Node, str]
) -> dict[Node, str]:
    """Returns a reason for each cache or snapshot to record. `reasons` has the stages that are recorded anyway."""
    library, racing = pipeline.library, randomness.races_by_default(stages)
    random: set[Node] = set()
    changeable = {node for node, resource in resources.items() if resource and resource.is_mutable}
    if changeable and not pipeline.op_names() & ops.MUTATIONS:
        changeable = {node for node in changeable if node.origin is not Origin.RESTORED}
    caches = {}
    for stage in stages:
        is_random = randomness.varies(stage, library) or randomness.is_unseeded_source(stage)
        if is_random or randomness.races(stage, library, racing) or random & {*stage.inputs}:
            random.add(stage)
        if stage in reasons or changeable & {*stage.inputs}:
            changeable.add(stage)
        if stage.op not in stage_table.STORING:
            continue
        if not (stage in random or stage in changeable or _may_be_stale(stage, library)):
            continue
        if variants.cardinality(evaluation.variant_of(stage, library)) == tf.data.INFINITE_CARDINALITY:
            continue  # It never fills.
        why = RANDOM_CACHE if stage in random else _why_stale(stage, stage in changeable, library)
        if why:
            caches[stage] = why
            random.discard(stage)
            changeable.discard(stage)
    return caches


def _may_be_stale(cache: Node, library: Library) -> bool:
    """Whether a cache may hold something else than its input would give now, as when that input reads files.

    A snapshot can also give its elements in another order. A cache in a file travels by name, so it is never stale.
    """
    if not file_names.is_memory_cache(cache):
        return cache.op in stage_table.SNAPSHOT
    nodes = topological_order([cache])
    # The options of another dataset that read this cache may have let its parallel stages race as they filled it.
    if any(randomness.races(node, library, by_default=True) for node in nodes):
        return True
    in_attributes = map(effects.file_in_attribute, library.inside(nodes))
    return bool(library.op_names(nodes) & ops.BY_EFFECT[READ_FILES]) or any(in_attributes)


def _why_stale(cache: Node, is_changeable: bool, library: Library) -> str | None:
    """Returns why a cache that may be stale has to be recorded, or None if it is empty or up to date."""
    filled = is_filled(cache, library)
    if filled is False:
        return None
    # Where the state is unknown, recording is exact in either case.
    if is_changeable or filled is None:
        return "holds values that its input may not give again"
    return None if _is_current(cache, library) else "holds values that its input or its files may no longer give"


_COMPARABLE = (tf.TensorSpec, tf.SparseTensorSpec, tf.RaggedTensorSpec)
_MOST_GRAPH_BYTES = 2**26
_BATCH_BYTES = 2**22
_LARGEST_BATCH = 256


def is_filled(cache: Node, library: Library) -> bool | None:
    """Whether a cache or a snapshot holds a whole pass, or None where TensorFlow cannot show that."""
    if cache.op in stage_table.SNAPSHOT:
        return _is_snapshot_finished(cache)
    if not file_names.is_memory_cache(cache):
        name = cache.scalar("filename")
        return None if name is None else tf.io.gfile.exists(name + b".index")
    flat = layouts.flat_specs(cache)
    if (
        probe := whole_graph.over_another_input(cache, bounds.raising_stage(flat, library), _MOST_GRAPH_BYTES)
    ) is not None:
        try:  # Only an empty cache asks its input.
            next(variants.elements(variants.without_lookahead(evaluation.variant_of(probe, library)), flat), None)
        except tf.errors.InvalidArgumentError:
            return False
        return True
    try:
        return IteratorState(variants.without_lookahead(evaluation.variant_of(cache, library)), flat).is_filled_cache()
    except tf.errors.OpError:
        return None


def _is_snapshot_finished(snapshot: Node) -> bool | None:
    """Whether a snapshot is on the disk. Its place in the folder is named by the hash of its graph."""
    folder = snapshot.scalar("path")
    if folder is not None and not tf.io.gfile.exists(folder):
        return False
    written: Node | None = snapshot
    if not snapshot.attr("hash_valid").b:
        written = None if snapshot.built is None else whole_graph.written_stage(snapshot.built)
    if folder is None or written is None:
        return None
    path = tf.io.gfile.join(os.fsdecode(folder), str(written.attr("hash").i % 2**64), "snapshot.metadata")
    return tf.io.gfile.exists(path) and protos.SnapshotMetadata.FromString(tf.io.read_file(path).numpy()).finalized


def _is_current(cache: Node, library: Library) -> bool:
    """Whether a filled cache holds what its input gives now. Nothing tells when it was filled, so this reads both."""
    writing = ops.BY_EFFECT[WRITE_FILES] - stage_table.CACHE - stage_table.SQL
    if any(definition.op in writing for definition in library.inside(topological_order([cache]))):
        return False
    flat = layouts.flat_specs(cache)
    leaves = flat if cache.spec is None else specs.flatten(cache.spec)
    # A nested dataset has no bytes to compare.
    if not flat or not all(isinstance(leaf, _COMPARABLE) and leaf.dtype != tf.variant for leaf in leaves):
        return False
    held, fresh = (_digests(evaluation.variant_of(stage, library), flat) for stage in (cache, cache.inputs[0]))
    try:
        return all(one == other for one, other in itertools.zip_longest(held, fresh))
    except tf.errors.OpError:
        return False


def _digests(variant: tf.Tensor, flat: list[tf.TensorSpec]) -> Iterator[bytes]:
    """Yields digests of a dataset's elements, many to each, so that two passes can be compared quickly."""

    @tf.autograph.experimental.do_not_convert
    def digest(*values: tf.Tensor) -> tf.Tensor:
        return tf.fingerprint(tf.stack([tf.io.serialize_tensor(tensor) for tensor in values]))

    elements = datasets.VariantDataset(variant, tuple(flat))
    if all(spec.shape.is_fully_defined() and spec.dtype != tf.variant for spec in flat):
        size = sum(spec.shape.num_elements() * spec.dtype.size for spec in flat)
        elements = elements.batch(min(_BATCH_BYTES // (size + 1) + 1, _LARGEST_BATCH))
    with datasets.without_debug_mode():
        digests = elements.map(digest).batch(_LARGEST_BATCH)
    return (batch.numpy().tobytes() for batch in digests)
