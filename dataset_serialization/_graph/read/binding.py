"""From an audited `Pipeline` to a dataset."""

import dataclasses

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, graph_defs, handles, layouts, ops, pseudo_stages, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Origin, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.read import checkpoints, lowering
from dataset_serialization._graph.runtime import defer, evaluation, mapped_arrays
from dataset_serialization._graph.runtime.lookups import Lookup
from dataset_serialization._graph.runtime.restored import MappedDataset, RestoredDataset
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
    with runtime.on_host():
        guarded = _keeping_alive(guarded)
        created = [(node, tf.resource) for node in _created_resources(guarded)]
        stateful = [(node, tf.variant) for node in _stages_with_state(guarded)]
        variant, values, lookup = _evaluate(guarded, created + stateful)
        if values:
            # From now on the caches, tables and variables are what has to be written, not their first contents.
            for node, value in zip(_stages_with_state(pipeline), values[len(created) :], strict=True):
                node.built = value
            for node, value in zip(_created_resources(pipeline), values[: len(created)], strict=True):
                node.become(Node("Const", value=value, origin=Origin.RESTORED))
        pipeline = lowering.lowered_pipeline(pipeline)
    return RestoredDataset(variant, pipeline) if lookup is None else MappedDataset(variant, pipeline, lookup)


def _evaluate(
    pipeline: Pipeline, others: list[tuple[Node, tf.DType]]
) -> tuple[tf.Tensor, list[tf.Tensor], Lookup | None]:
    """Returns the dataset, the values of the `others` and, if its elements are mapped rows, their built numbers."""
    root, library, lookup = pipeline.root, pipeline.library, None
    if defer.is_needed([root]):
        rewritten = defer.Deferred([root], library)
        root, library, lookup = rewritten.nodes[root], rewritten.library, rewritten.lookups.get(root)
        others = [(rewritten.nodes[node], dtype) for node, dtype in others]
    if lookup:
        others = [*others, (lookup.numbers, tf.variant)]
    root, *nodes = lowering.lowered([root, *(node for node, _ in others)], library)
    if pipeline.loaded_with:
        root = checkpoints.tied_to(pipeline.loaded_with, root, library)
        if lookup:
            nodes[-1] = checkpoints.tied_to(pipeline.loaded_with, nodes[-1], library)
    variant, *values = evaluation.evaluate(root, library, list(zip(nodes, (dtype for _, dtype in others), strict=True)))
    if lookup:
        lookup = Lookup(lookup.source, nodes[-1])
        lookup.numbers.built = values.pop()
    return variant, values, lookup


def _created_resources(pipeline: Pipeline) -> list[Node]:
    return [node for node in handles.created_resources(pipeline.root) if not pseudo_stages.is_in_scope(node)]


def _stages_with_state(pipeline: Pipeline) -> list[Node]:
    """Returns the stages that keep something from one pass to the next: elements, or seeds that they drew."""
    return [
        node
        for node in pipeline.nodes()
        if node.op in stage_table.STORING
        or (node.op in stage_table.SHUFFLE and randomness.is_unseeded(node) and not randomness.draws_anew(node))
    ]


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
