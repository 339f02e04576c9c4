"""Runs nodes in this process."""

import functools
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import graph_defs, layouts, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, make
from dataset_serialization._graph.runtime import defer
from dataset_serialization._tensorflow import protos, runtime, tensors, variants

# `DatasetFromGraph` takes no arguments, so tensors reach the graph through a variable, for the length of one call.
_ARGUMENTS_VARIABLE = f"dataset_serialization_{secrets.token_hex(8)}"
_arguments_lock = threading.RLock()


@functools.cache
def _builder(takes_tensors: bool) -> Any:
    """Returns `DatasetFromGraph` in a function.

    Called eagerly it has no cached kernel, and takes several times as long.
    """

    def build(graph: tf.Tensor, contents: tf.Tensor | None = None) -> tf.Tensor:
        if contents is None:
            return tf.raw_ops.DatasetFromGraph(graph_def=graph)
        variable = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=_ARGUMENTS_VARIABLE)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=variable, value=contents)]):
            result = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        with tf.control_dependencies([result]):
            emptied = tf.raw_ops.DestroyResourceOp(resource=variable)
        with tf.control_dependencies([emptied]):
            return tf.identity(result)

    signature = [tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.variant)]
    return tf.function(build, autograph=False).get_concrete_function(*signature[: 1 + takes_tensors])


def evaluate(root: Node, library: Library, others: Sequence[tuple[Node, tf.DType]] = ()) -> list[tf.Tensor]:
    """Returns the variant `root`, then the `others`. A node whose output is at hand is not run, and is not copied."""
    if others:
        types = [tf.variant, *(dtype for _, dtype in others)]
        bundle = make("OptionalFromValue", [root, *(node for node, _ in others)], Toutput_types=types)
        [packed] = evaluate(bundle, library)
        return tf.raw_ops.OptionalGetValue(optional=packed, output_types=types, output_shapes=[None] * len(types))
    if root.output is not None:
        return [tensors.resolved(root.output)]
    if defer.has_rows_to_read([root]):
        rewritten = defer.RowsLast(root, library)
        root, library = rewritten.nodes[root], rewritten.library
    if _is_plain_slices(root):
        return [_plain_slices(root)]
    values: list[tf.Tensor] = []

    def pass_tensors(passed: list[tf.Tensor]) -> bytes:
        values.extend(map(tensors.resolved, passed))
        return _reading_arguments(tuple(tensor.dtype for tensor in passed))

    graph = tf.constant(graph_defs.serialize_message(graph_defs.to_graph(root, library, pass_tensors), "The graph"))
    if not values:
        return [runtime.call(_builder(False), graph)]
    with _arguments_lock:
        return [runtime.call(_builder(True), graph, tf.raw_ops.OptionalFromValue(components=values))]


def _is_plain_slices(node: Node) -> bool:
    if node.op not in stage_table.FROM_SLICES or node.controls or not node.inputs:
        return False
    if any(source.op != "Const" or source.controls for source in node.inputs):
        return False
    return [source.dtype for source in node.inputs] == [dtype for dtype, _ in layouts.flat_layout(node)]


def _plain_slices(stage: Node) -> tf.Tensor:
    """Builds a `from_tensor_slices` directly. Most clients are only that, and a graph takes several times as long."""
    return tf.raw_ops.TensorSliceDataset(
        components=[source.tensor() for source in stage.inputs],
        output_shapes=[tf.TensorShape(shape) for shape in stage.attr("output_shapes").list.shape],
        is_files=stage.attr("is_files").b,
        metadata=stage.attr("metadata").s,
        replicate_on_split=stage.attr("replicate_on_split").b,
    )


@functools.lru_cache(maxsize=64)
def _reading_arguments(types: tuple[tf.DType, ...]) -> bytes:
    """Returns the nodes through which a graph reads the tensors that are passed to it."""
    steps = {
        "arguments_variable": make(
            "VarHandleOp", dtype=tf.variant, shape=tf.TensorShape([]), shared_name=_ARGUMENTS_VARIABLE
        ),
        "arguments": make("ReadVariableOp", dtype=tf.variant),
        graph_defs.PASSED_TENSORS: make(
            "OptionalGetValue", **variants.structure([tf.TensorSpec(None, dtype) for dtype in types])
        ),
    }
    graph = protos.GraphDef()
    for name, node in steps.items():
        previous = [definition.name for definition in graph.node[-1:]]
        graph.node.add(name=name, op=node.op, input=previous, attr=node.definition.attr)
    return graph.SerializeToString()


def variant_of(stage: Node, library: Library) -> tf.Tensor:
    """Returns the stage as a dataset's variant tensor."""
    return evaluate(stage, library)[0]
