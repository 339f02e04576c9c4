"""Replaces the handle of each table and variable with nodes that build one copy of it."""

import dataclasses

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph import isolation, ops, tensors, whole_graph
from dataset_serialization._graph.pipeline import Node, Pipeline, constant, make
from dataset_serialization._graph.tables import Table
from dataset_serialization._tensorflow import protos


@dataclasses.dataclass
class Variable:
    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape
    is_mutable = True

    def to_nodes(self) -> Node:
        try:
            value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        except tf.errors.OpError as error:
            raise SerializationError(f"A variable of the pipeline cannot be read: {error.message}") from error
        variable = make("VarHandleOp", dtype=self.dtype, shape=self.shape)
        isolation.make_anonymous(variable)
        ready = make("Identity", [variable], T=tf.resource)
        ready.controls = [make("AssignVariableOp", [variable, constant(value)], dtype=self.dtype)]
        return ready


# By node. None is a resource that cannot be copied, such as an iterator.
Resources = dict[Node, Variable | Table | None]


def find(pipeline: Pipeline) -> Resources:
    """Returns the resources that stages use, and makes those that use the same one share its node."""
    found: Resources = {}
    by_name: dict[tuple[str, str, str], Node] = {}
    for stage in pipeline.nodes():
        for position, source in enumerate(stage.inputs):
            if source.op != "Const" or source.dtype != ops.RESOURCE or source is isolation.own_state_input(stage):
                continue
            handle = source.tensor()
            described = protos.ResourceHandleProto.FromString(tensors.message_in(handle))
            node = by_name.setdefault((described.device, described.container, described.name), source)
            stage.inputs[position] = node
            if node in found:
                continue
            if "Var" in described.maybe_type_name and described.dtypes_and_shapes:
                [held] = described.dtypes_and_shapes
                found[node] = Variable(handle, tf.as_dtype(held.dtype), tf.TensorShape(held.shape))
            else:
                found[node] = Table.behind(handle) if "Lookup" in described.maybe_type_name else None
    return found


def copy_in(pipeline: Pipeline, resources: Resources) -> None:
    nodes = pipeline.nodes()
    isolation.renew_own_state(nodes)
    built = {node: resource.to_nodes() for node in nodes if (resource := resources.get(node))}
    copies = [node for node in built if node.definition.name == whole_graph.COPY_MARK]
    if copies and pipeline.op_names() & ops.MUTATIONS:
        _refuse_look_alikes(copies, {node: built[node] for node in built if resources[node].is_mutable})  # type: ignore[union-attr]
    for node, replacement in built.items():
        node.become(replacement)


def _refuse_look_alikes(copies: list[Node], mutable: dict[Node, Node]) -> None:
    """TensorFlow copies a resource for each use, so equal copies may have been one resource or several."""
    contents = {
        node: [tensors.to_proto(source.tensor()) for source in ready.controls[0].inputs[1:]]
        for node, ready in mutable.items()
    }
    if any(copy in contents and list(contents.values()).count(contents[copy]) > 1 for copy in copies):
        raise SerializationError(
            "The pipeline changes a table or a variable, and hides whether two of its stages share it: they are "
            "behind from_variant, a custom dataset class, a nested dataset or a tf.compat.v1 graph. "
            'Pass the dataset that they were applied to, or store the elements with record="all".'
        )
