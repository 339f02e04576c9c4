"""Evaluating nodes in this process, and reading the datasets that come out."""

import functools
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph import emitting, ops
from dataset_serialization._graph.pipeline import Library, Node, make
from dataset_serialization._tensorflow import protos, runtime, specs

# `DatasetFromGraph` takes no arguments, so tensors reach the graph through a variable, for the length of one call.
_BOX_NAME = f"dataset_serialization_{secrets.token_hex(8)}"
_box_lock = threading.RLock()


@functools.cache
def _builder(boxed: bool) -> Any:
    """`DatasetFromGraph` in a function. Called eagerly it has no cached kernel, and takes several times as long."""

    def build(graph: tf.Tensor, contents: tf.Tensor | None = None) -> tf.Tensor:
        if contents is None:
            return tf.raw_ops.DatasetFromGraph(graph_def=graph)
        box = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=_BOX_NAME)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=box, value=contents)]):
            result = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        with tf.control_dependencies([result]):
            emptied = tf.raw_ops.DestroyResourceOp(resource=box)
        with tf.control_dependencies([emptied]):
            return tf.identity(result)

    signature = [tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.variant)]
    return tf.function(build, autograph=False).get_concrete_function(*signature[: 1 + boxed])


def evaluate(root: Node, library: Library, others: Sequence[tuple[Node, tf.DType]] = ()) -> list[tf.Tensor]:
    """Returns the variant `root`, then the `others`. A node that has a value is not run, and is not copied."""
    if others:
        types = [tf.variant, *(dtype for _, dtype in others)]
        bundle = make("OptionalFromValue", [root, *(node for node, _ in others)], Toutput_types=types)
        [packed] = evaluate(bundle, library)
        return tf.raw_ops.OptionalGetValue(optional=packed, output_types=types, output_shapes=[None] * len(types))
    if root.value is not None:
        return [root.value]
    if _is_plain_slices(root):
        return [_plain_slices(root)]
    values: list[tf.Tensor] = []

    def box(tensors: list[tf.Tensor]) -> bytes:
        values.extend(tensors)
        return _opening_box(tuple(tensor.dtype for tensor in tensors))

    graph = tf.constant(emitting.serialize_message(emitting.to_graph(root, library, box), "The graph"))
    if not values:
        return [runtime.call(_builder(False), graph)]
    with _box_lock:
        return [runtime.call(_builder(True), graph, tf.raw_ops.OptionalFromValue(components=values))]


def _is_plain_slices(node: Node) -> bool:
    if node.op != "TensorSliceDataset" or node.controls or not node.inputs:
        return False
    if any(source.op != "Const" or source.controls for source in node.inputs):
        return False
    return [source.dtype for source in node.inputs] == [dtype for dtype, _ in flat_layout(node)]


def _plain_slices(stage: Node) -> tf.Tensor:
    """Most clients of a store are this one op, and a graph around it takes several times as long."""
    return tf.raw_ops.TensorSliceDataset(
        components=[source.tensor() for source in stage.inputs],
        output_shapes=[tf.TensorShape(shape) for shape in stage.attr("output_shapes").list.shape],
        is_files=stage.attr("is_files").b,
        metadata=stage.attr("metadata").s,
        replicate_on_split=stage.attr("replicate_on_split").b,
    )


@functools.lru_cache(maxsize=64)
def _opening_box(types: tuple[tf.DType, ...]) -> bytes:
    steps = {
        "box": make("VarHandleOp", dtype=tf.variant, shape=tf.TensorShape([]), shared_name=_BOX_NAME),
        "box_value": make("ReadVariableOp", dtype=tf.variant),
        emitting.BOX_CONTENTS: make("OptionalGetValue", **structure([tf.TensorSpec(None, dtype) for dtype in types])),
    }
    graph = protos.GraphDef()
    for name, node in steps.items():
        previous = [definition.name for definition in graph.node[-1:]]
        graph.node.add(name=name, op=node.op, input=previous, attr=node.definition.attr)
    return graph.SerializeToString()


def variant_of(stage: Node, library: Library) -> tf.Tensor:
    return evaluate(stage, library)[0]


def cardinality(variant: tf.Tensor) -> int:
    return int(tf.raw_ops.DatasetCardinality(input_dataset=variant))


def flat_layout(stage: Node) -> specs.Layout:
    """Returns the tensors of a stage's elements, as its attributes declare them; none if they do not."""
    if stage.op.startswith(("TextLine", "TFRecord", "FixedLengthRecord", "MatchingFiles")):
        return ((ops.STRING, ()),)
    types = stage.attr("output_types").list.type or stage.attr("Toutput_types").list.type
    shapes = [
        None if shape.unknown_rank else tuple([None if dim.size == -1 else dim.size for dim in shape.dim])
        for shape in stage.attr("output_shapes").list.shape
    ]
    return tuple(zip(types, shapes, strict=True)) if len(types) == len(shapes) else ()


def flat_specs(stage: Node) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, dtype) for dtype, shape in flat_layout(stage)]


def structure(flat: Sequence[tf.TensorSpec]) -> dict[str, list[Any]]:
    return {"output_types": [spec.dtype for spec in flat], "output_shapes": [spec.shape for spec in flat]}


def with_options(variant: tf.Tensor, options: protos.DatasetOptions) -> tf.Tensor:
    # The op does not use its declared structure.
    declared = structure([tf.TensorSpec([], tf.int64)])
    return tf.raw_ops.OptionsDataset(input_dataset=variant, serialized_options=options.SerializeToString(), **declared)


def without_lookahead(variant: tf.Tensor) -> tf.Tensor:
    """Stops tf.data from adding stages that would run ahead of the consumer."""
    options = protos.DatasetOptions()
    # TensorFlow 2.14 has it among the optimizations.
    (options if hasattr(options, "warm_start") else options.optimization_options).warm_start = False
    options.autotune_options.enabled = False
    options.optimization_options.apply_default_optimizations = False
    options.optimization_options.inject_prefetch = False
    return with_options(variant, options)


def new_iterator(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> tf.Tensor:
    iterator = tf.raw_ops.AnonymousIteratorV3(**structure(flat))
    tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
    return iterator


def elements(variant: tf.Tensor, flat: Sequence[tf.TensorSpec]) -> Iterator[list[tf.Tensor]]:
    """Yields each element as its flat tensors."""
    iterator, declared = new_iterator(variant, flat), structure(flat)
    while True:
        try:
            yield tf.raw_ops.IteratorGetNext(iterator=iterator, **declared)
        except tf.errors.OutOfRangeError:
            return
