"""Finds the tables, variables and tokenizers behind a pipeline's handles."""

import dataclasses

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import handles, ops
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, constant, make
from dataset_serialization._graph.write.capture.tables import Table
from dataset_serialization._graph.write.capture.tokenizers import SentencePiece
from dataset_serialization._tensorflow import protos, tensors


@dataclasses.dataclass
class Variable:
    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape
    is_mutable = True

    def read(self) -> tf.Tensor:
        try:
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        except tf.errors.OpError as error:
            raise SerializationError(f"A variable of the pipeline cannot be read: {error.message}") from error

    def to_nodes(self) -> Node:
        variable = make("VarHandleOp", dtype=self.dtype, shape=self.shape)
        handles.make_anonymous(variable)
        ready = make("Identity", [variable], T=tf.resource)
        ready.controls = [make("AssignVariableOp", [variable, constant(self.read())], dtype=self.dtype)]
        return ready


# By node. None is a resource that cannot be copied, such as an iterator.
Resources = dict[Node, Variable | Table | SentencePiece | None]


def find(pipeline: Pipeline) -> Resources:
    """Returns the resources that stages use, and makes those that use the same one share its node."""
    found: Resources = {}
    by_name: dict[tuple[str, str, str], Node] = {}
    for stage in pipeline.nodes():
        for position, source in enumerate(stage.inputs):
            if source.op != "Const" or source.dtype != ops.RESOURCE or source is handles.own_state_input(stage):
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
            elif "SentencepieceResource" in described.maybe_type_name:
                found[node] = SentencePiece(handle)
            else:
                found[node] = Table.behind(handle) if "Lookup" in described.maybe_type_name else None
    return found
