"""Builds the dataset of an audited `Pipeline`."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, graph_defs, handles, layouts, ops, pseudo_stages, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Origin, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.read import checkpoints, lowering
from dataset_serialization._graph.runtime import defer, evaluation, mapped_arrays
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._graph.runtime.restored import MappedDataset, RestoredDataset, TwoWayDataset
from dataset_serialization._tensorflow import datasets, runtime, specs, tensors


def bind(pipeline: Pipeline, guarded: Pipeline) -> tf.data.Dataset:
    """Builds `guarded`, which is `pipeline` with the load policy's checks added, or is `pipeline` itself."""
    if tf.executing_eagerly():
        return _bind_eagerly(pipeline, guarded)
    with tf.init_scope():
        if tf.executing_eagerly():
            return _bind_eagerly(pipeline, guarded)
    with runtime.on_host():
        pipeline, guarded = lowering.lowered_pipeline(pipeline), lowering.lowered_pipeline(guarded)
    return _bind_in_graph(pipeline, guarded)


def _bind_eagerly(pipeline: Pipeline, guarded: Pipeline) -> tf.data.Dataset:
    """Builds the dataset in this process, and notes in `pipeline` the state that it now has."""
    with runtime.on_host():
        guarded = _keeping_alive(guarded)
        created = [(node, tf.resource) for node in _created_resources(guarded)]
        stateful = [(node, tf.variant) for node in _stages_with_state(guarded)]
        built = _evaluate(guarded, created + stateful)
        if built.others:
            # From now on the caches, tables and variables are what has to be written, not their first contents.
            for node, value in zip(_stages_with_state(pipeline), built.others[len(created) :], strict=True):
                node.built = value
            for node, value in zip(_created_resources(pipeline), built.others[: len(created)], strict=True):
                node.become(Node("Const", value=value, origin=Origin.RESTORED))
        pipeline = lowering.lowered_pipeline(pipeline)
    if built.lookup:
        return MappedDataset(built.variant, pipeline, built.lookup)
    dataset = RestoredDataset(built.variant, pipeline)
    return dataset if built.quick is None else TwoWayDataset(dataset, RestoredDataset(built.quick, pipeline))


class _Built(NamedTuple):
    """A pipeline, built in this process.

    Attributes:
        variant: the dataset.
        quick: a quicker one with the same elements, if the first goes a slow way to show its batch size.
        lookup: if the elements are mapped rows, their numbers, built.
        others: the values of the other nodes that were asked for.
    """

    variant: tf.Tensor
    quick: tf.Tensor | None
    lookup: Lookup | None
    others: list[tf.Tensor]


def _evaluate(pipeline: Pipeline, others: list[tuple[Node, tf.DType]]) -> _Built:
    """Builds the pipeline and the `others` in one graph, so that they share their caches, seeds and tables."""
    root, library, lookup = pipeline.root, pipeline.library, None
    nodes, types = [node for node, _ in others], [dtype for _, dtype in others]
    is_mapped = defer.has_rows_to_read([root])
    if is_mapped:
        rewritten = defer.RowsLast(root, library, two_ways=True)
        root, library, lookup = rewritten.nodes[root], rewritten.library, rewritten.lookups.get(root)
        nodes = [rewritten.nodes[node] for node in nodes]
    quick = pseudo_stages.the_quick_way(root) if is_mapped or pipeline.loaded_with else root
    ways = [root, lookup.numbers] if lookup else [root, quick] if quick is not root else [root]
    lowered = lowering.lowered([*ways, *nodes], library)
    ways, nodes = lowered[: len(ways)], lowered[len(ways) :]
    if pipeline.loaded_with:
        ways = [checkpoints.tied_to(pipeline.loaded_with, way, library) for way in ways]
    wanted = [*zip(nodes, types, strict=True), *((way, tf.variant) for way in ways[1:])]
    variant, *values = evaluation.evaluate(ways[0], library, wanted)
    second = values.pop() if len(ways) > 1 else None
    if lookup is None:
        return _Built(variant, second, None, values)
    ways[1].built = second
    return _Built(variant, None, Lookup(lookup.source, ways[1]), values)


def _created_resources(pipeline: Pipeline) -> list[Node]:
    return _built_once(handles.created_resources(pipeline.root), pipeline)


def _built_once(nodes: list[Node], pipeline: Pipeline) -> list[Node]:
    """Returns those of the nodes that are not made anew for each pass or epoch."""
    scoped = pseudo_stages.in_scope(pipeline.nodes()) if nodes else set()
    return [node for node in nodes if node not in scoped]


def _stages_with_state(pipeline: Pipeline) -> list[Node]:
    """Returns the stages that keep something from one pass to the next: elements, or seeds that they drew."""
    stages = [
        node
        for node in pipeline.nodes()
        if node.op in stage_table.STORING
        or (node.op in stage_table.SHUFFLE and randomness.is_unseeded(node) and not randomness.draws_anew(node))
    ]
    return _built_once(stages, pipeline)


def _keeping_alive(pipeline: Pipeline) -> Pipeline:
    """Adds a stage that holds the owners of embedded files and Python code. Iterators outlive the Python object."""
    if not pipeline.keep_alive:
        return pipeline
    pipeline = pipeline.clone()
    path = [pipeline.root]
    while path[-1].built is None and path[-1].inputs and pseudo_stages.is_stage(path[-1].inputs[0]):
        path.append(path[-1].inputs[0])
    if any(map(mapped_arrays.is_mapped, path[-1].inputs)) or path[-1].op in stage_table.RANGE:
        while len(path) > 1 and (path[-2].op in defer.CHOOSING or RowSource.read_by(path[-2])):
            path.pop()
    # After a `batch` it would hide the batch size, so there it follows the source.
    if any(stage.op in stage_table.BATCHING for stage in path[:-1]) and (flat := layouts.flat_specs(path[-1])):
        path[-2].inputs[0] = build.holding(path[-1], flat, pipeline.keep_alive, pipeline.library)
    else:
        flat = specs.flat_tensor_specs(pipeline.element_spec)
        pipeline.root = build.holding(pipeline.root, flat, pipeline.keep_alive, pipeline.library)
    return pipeline


def _bind_in_graph(pipeline: Pipeline, guarded: Pipeline) -> tf.data.Dataset:
    """Builds the dataset as a node of a `tf.compat.v1` graph."""
    with runtime.on_host():
        if guarded.loaded_with:
            root = checkpoints.tied_to(guarded.loaded_with, guarded.root, guarded.library)
            guarded = dataclasses.replace(guarded, root=root)
        graph = self_contained(guarded)
    with tf.device("/device:CPU:0"):
        # Constant folding fails on `DatasetFromGraph`. An index that is known only at run time keeps it away.
        serialized = tf.gather([graph], datasets.Dataset.range(0).cardinality())
        dataset = RestoredDataset(tf.raw_ops.DatasetFromGraph(graph_def=serialized), pipeline)
    stages = [node for node in pipeline.nodes() if node.op in stage_table.OPTIONS]
    # Concatenated messages merge, as the options of successive stages do.
    datasets.set_graph_options(dataset, b"".join(node.attr("serialized_options").s for node in stages))
    tf.compat.v1.add_to_collection(("dataset_serialization", "keep_alive"), pipeline.keep_alive)
    return datasets.as_v1(dataset)


def self_contained(pipeline: Pipeline) -> bytes:
    """Returns the graph with every tensor in it, as `DatasetFromGraph` takes it."""
    constants = [node for node in pipeline.nodes() if node.op == "Const" and node.value is not None]
    size = sum(tensors.byte_size(node.value) for node in constants if node.dtype != ops.VARIANT)
    if size > graph_defs.MAX_MESSAGE_BYTES:
        raise graph_defs.too_large_for_protobuf("The pipeline as one graph")
    return graph_defs.serialize_message(
        graph_defs.to_graph(pipeline.root, pipeline.library), "The pipeline as one graph"
    )
