"""Asks TensorFlow to write a dataset's graph, with `DatasetToGraphV2`, and estimates how much that would copy.

This captures the stages whose objects do not show their op call, and the datasets of `tf.compat.v1` graphs.
"""

import functools
import math
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import graph_defs, handles, ops, stage_table
from dataset_serialization._graph.ir.pipeline import OPAQUE, Node, Origin, Pipeline, topological_order
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._tensorflow import protos, runtime, tensors, variants

_IGNORE_EXTERNAL_STATE = 1
_MUTABLE_TABLES = frozenset(
    f"Mutable{kind}{version}"
    for kind in ("HashTable", "HashTableOfTensors", "DenseHashTable")
    for version in ("", "V2")
)


def _write(variant: tf.Tensor) -> tf.Tensor:
    """Runs the op that writes the graph, so that it takes stateful functions whatever the options say."""
    # The dataset's own options override the op's policy, so a last stage overrides them in turn.
    lenient = variants.with_options(variant, protos.DatasetOptions(external_state_policy=_IGNORE_EXTERNAL_STATE))
    return tf.raw_ops.DatasetToGraphV2(input_dataset=lenient, external_state_policy=_IGNORE_EXTERNAL_STATE)


@functools.cache
def _traced_write() -> Any:
    """Returns `_write` as a function. Called eagerly, its options stage would take as long as a small write."""
    return tf.function(_write, autograph=False).get_concrete_function(tf.TensorSpec([], tf.variant))


def _without_added_options(data: bytes) -> protos.GraphDef:
    """Parses what `_write` gave, and takes out the stage that it added."""
    graph = protos.GraphDef.FromString(data)
    if graph.node:
        added = last_node(graph)
        _result(graph).input[0] = added.input[0]
        del graph.node[[definition.name for definition in graph.node].index(added.name)]
    return graph


def _written(variant: tf.Tensor) -> protos.GraphDef:
    """Returns the graph of an eager dataset. TensorFlow leaves it empty, with no error, if it passes 2 GiB."""
    if tf.raw_ops.GetOptions(input_dataset=variant).numpy():
        return _without_added_options(runtime.call(_traced_write(), variant).numpy())
    # With no options to override, the op alone does it, and unlike a function it runs in this thread.
    written = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE)
    return protos.GraphDef.FromString(written.numpy())


def _parse(graph: protos.GraphDef, name: str) -> Pipeline:
    """Returns the pipeline in the written graph of the stage called `name`."""
    if not graph.node:
        raise graph_defs.too_large_for_protobuf(f"The stage {name}, with all that comes before it,")
    return graph_defs.parse_graph(graph)


def message_of(variant: tf.Tensor) -> protos.GraphDef | None:
    """Returns a dataset's graph as a message, or None if TensorFlow cannot write it."""
    try:
        graph = _written(variant)
    except tf.errors.OpError:
        return None
    return graph if graph.node else None


def _result(graph: protos.GraphDef) -> protos.NodeDef:
    return next(definition for definition in reversed(graph.node) if definition.op == "_Retval")


def last_node(graph: protos.GraphDef) -> protos.NodeDef:
    """Returns the node of the dataset's last stage in a written graph."""
    name = _result(graph).input[0]
    return next(definition for definition in reversed(graph.node) if definition.name == name)


def written_stage(variant: tf.Tensor) -> Node | None:
    """Returns a dataset's last stage as TensorFlow writes it, with the handle of its own seeds or cache."""
    graph = message_of(variant)
    return graph and graph_defs.parse_graph(graph).root


def over_another_input(stage: Node, source: Node, most_bytes: float) -> Node | None:
    """Returns a shuffle or a cache that shares the state of `stage`, and reads `source`.

    It is None if finding that state would copy more than `most_bytes`.
    """
    state = handles.own_state_input(stage)
    if state is not None and state.op != "Const":
        is_cheap = stage.built is not None and known_graph_size(stage) <= most_bytes
        written = written_stage(stage.built) if is_cheap else None
        state = written and handles.own_state_input(written)
    if state is None:
        return None
    twin = stage.copy()
    twin.built, twin.inputs[0], twin.inputs[-1] = None, source, state
    return twin


def _write_in_session(variant: tf.Tensor) -> protos.GraphDef:
    """Returns the graph of a dataset of a `tf.compat.v1` graph, by running it in a session."""
    graph = variant.graph
    if graph.building_function:
        raise SerializationError(
            "The dataset was made inside a tf.function, so it has no value yet. Return it and serialize the result."
        )
    if graph.finalized:
        raise SerializationError("The dataset's tf.Graph is finalized. Serialize the dataset before finalize().")
    current = tf.compat.v1.get_default_session()
    with graph.as_default():
        written = _write(variant)
        try:
            if current is not None and current.graph is graph:
                return _without_added_options(current.run(written))
            with tf.compat.v1.Session(graph=graph) as session:
                session.run(graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS))
                message = _without_added_options(session.run(written))
        except tf.errors.OpError as error:
            raise SerializationError(f"{_NEEDS_SESSION} TensorFlow says: {error.message}") from error
    if any(node.op in _MUTABLE_TABLES for node in message.node):
        raise SerializationError(_NEEDS_SESSION)
    return message


_NEEDS_SESSION = (
    "The dataset depends on placeholders, variables or mutable tables of its tf.Graph. Replace placeholders with "
    "values, and serialize inside `with session.as_default():` for a session in which the rest is initialized."
)


class Merger:
    """Adds whole graphs to a pipeline. A stage that TensorFlow wrote more than once becomes one node again."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._stages: dict[Any, Node] = {}

    def add(self, variant: tf.Tensor, name: str) -> Node:
        """Returns the last node of a dataset, or an `OPAQUE` one called `name` if TensorFlow cannot write it."""
        if not runtime.is_eager(variant):
            graph = _parse(_write_in_session(variant), name)
            _refuse_session_handles(graph)
        else:
            try:
                graph = _parse(_written(variant), name)
            except tf.errors.OpError:
                opaque = Node(OPAQUE)
                opaque.label, opaque.built = name, variant
                return opaque
        self._pipeline.library.update(graph.library)
        root = self._merge(graph.root)
        self._copy_resources(root)
        return root

    def _merge(self, root: Node) -> Node:
        """Replaces each stage that has been seen before with its first node, and returns the new root."""
        merged: dict[Node, Node] = {}
        for node in topological_order([root]):
            node.inputs = [merged[source] for source in node.inputs]
            merged[node] = self._stages.setdefault(_identity(node), node) if node.is_stage else node
        return merged[root]

    def _copy_resources(self, root: Node) -> None:
        """Builds the tables and variables that the graph describes, and puts their handles in their place."""
        created = handles.created_resources(root)
        if not created:
            return
        for node in topological_order(created):
            handles.make_anonymous(node)
        nothing = Node("OptionalNone", definition=protos.NodeDef(op="OptionalNone"))
        try:
            _, *values = evaluation.evaluate(nothing, self._pipeline.library, [(node, tf.resource) for node in created])
        except tf.errors.OpError as error:
            raise SerializationError(f"A table of the pipeline cannot be copied: {error.message}") from error
        for node, value in zip(created, values, strict=True):
            node.become(Node("Const", value=value, origin=Origin.GRAPH_COPY))


def _identity(stage: Node) -> Any:
    """Returns a key that is equal for two copies of one stage. TensorFlow numbers each stage that has no name."""
    name = protos.DatasetMetadata.FromString(stage.attr("metadata").s).name
    if b":" in name:
        return name
    attrs = tuple((key, stage.attr(key).SerializeToString(deterministic=True)) for key in sorted(stage.definition.attr))
    inputs = tuple(
        source.attr("value").SerializeToString() if source.op == "Const" else source for source in stage.inputs
    )
    # Two unseeded sources are written alike, and differ.
    return stage if stage.op in stage_table.RANDOM else (stage.op, attrs, inputs)


def _refuse_session_handles(graph: Pipeline) -> None:
    """Raises `SerializationError` if a stage holds a handle that TensorFlow did not write out as ops."""
    for stage in graph.nodes():
        own = handles.own_state_input(stage)
        if any(s.op == "Const" and s.dtype == ops.RESOURCE and s is not own for s in stage.inputs):
            raise SerializationError(
                f"The stage {graph.stage_name(stage)} uses a DenseHashTable or an iterator that exists only in a "
                "session. Use a StaticHashTable or a MutableHashTable, or build the dataset in eager mode."
            )


_STAGE_BYTES = 2**10


def graph_sizes(nodes: list[Node], unknown: float = math.inf) -> dict[Node, float]:
    """Returns about how many bytes the graph of each node would take. The nodes come after their inputs.

    A table, a variable or a variant counts as `unknown`. A shared input counts for each use, as TensorFlow writes it.
    """
    sizes: dict[Node, float] = {}
    for node in nodes:
        if node.op != "Const":
            sizes[node] = math.inf if node.op == OPAQUE else _STAGE_BYTES + sum(map(sizes.__getitem__, node.inputs))
        elif node.value is None:
            sizes[node] = node.definition.ByteSize()
        else:
            size = tensors.byte_size(node.value)
            sizes[node] = unknown if size == math.inf else size
    return sizes


def known_graph_size(stage: Node) -> float:
    """Returns about how many bytes a stage's graph would take, without its tables, variables and variants."""
    return graph_sizes(topological_order([stage]), unknown=0)[stage]
