"""A pipeline's `tf.data.Options`, which do not reach the last stage from inside a `flat_map`."""

from dataset_serialization._graph.model import build, stage_table
from dataset_serialization._graph.model.pipeline import Node, in_order
from dataset_serialization._tensorflow import protos


def of(root: Node) -> protos.DatasetOptions:
    """Merges the options as tf.data does: later inputs and later stages win."""
    merged: dict[Node, bytes] = {}
    for node in in_order([root]):
        parts = [merged[source] for source in build.dataset_inputs(node)] + [node.attr("serialized_options").s]
        merged[node] = protos.DatasetOptions.FromString(b"".join(parts)).SerializeToString() if any(parts) else b""
    return protos.DatasetOptions.FromString(merged[root])


def added(source: Node, settings: protos.DatasetOptions) -> Node:
    return build.after(
        source, stage_table.OPTIONS.op, serialized_options=settings.SerializeToString(deterministic=True)
    )
