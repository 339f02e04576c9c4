"""Replaces the handle of each table and variable with nodes that build one copy of it."""

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import handles, ops
from dataset_serialization._graph.ir.pipeline import Node, Origin, Pipeline
from dataset_serialization._graph.write.capture.resources import Resources
from dataset_serialization._tensorflow import tensors


def copy_in(pipeline: Pipeline, resources: Resources) -> None:
    nodes = pipeline.nodes()
    handles.renew_own_state(nodes)
    built = {node: resource.to_nodes() for node in nodes if (resource := resources.get(node))}
    copies = [node for node in built if node.origin is Origin.GRAPH_COPY]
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
