"""Compares the nodes that were read from a stage's attributes with the graph that TensorFlow writes for it."""

import hashlib
from collections.abc import Mapping

import tensorflow as tf

from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import Library, Node
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._tensorflow import protos, stages, tensors

# The declared shapes, which TensorFlow may give more exactly; names; hints about speed and devices; the hash that a
# snapshot computes where it is missing; and the options, which TensorFlow itself was asked for.
_NOT_COMPARED = frozenset(
    {
        *("output_shapes", "metadata", "legacy_autotune", "parallel_copy", "slack_period", "use_default_device"),
        *("hash", "hash_valid", "serialized_options"),
    }
)
_CHOSEN_BY_TENSORFLOW = ("cycle_length", "buffer_output_elements", "prefetch_input_elements")


def differing(root: Node, calls: Mapping[Node, stages.Call]) -> list[Node] | None:
    """Returns the stages up to `root` that are not as in TensorFlow's graph; None if it cannot write one.

    The others take from it the attributes that their Python objects do not keep.
    """
    graph = whole_graph.message_of(root.built)
    if graph is None:
        return None
    theirs = {definition.name: definition for definition in graph.node}
    found, seen, pending = [], {root}, [(root, whole_graph.last_node(theirs))]
    while pending:
        node, definition = pending.pop()
        sources = [theirs[name.partition(":")[0]] for name in definition.input]
        if not (_same_op(node, definition, calls[node]) and _same_inputs(node, sources)):
            found.append(node)
            continue
        for source, written in zip(node.inputs, sources, strict=True):
            if source in calls and source not in seen:
                seen.add(source)
                pending.append((source, written))
    return found


def _same_op(node: Node, theirs: protos.NodeDef, call: stages.Call) -> bool:
    if node.op != theirs.op.removeprefix("Experimental"):
        return False
    for name in call.forgotten:
        node.definition.attr[name].CopyFrom(ops.attr(theirs, name))
    for name in {*node.definition.attr, *theirs.attr} - _NOT_COMPARED:
        one, other = node.attr(name), ops.attr(theirs, name)
        if one != other and not (one.HasField("func") and one.func.name == other.func.name):
            return False
    return True


def _same_inputs(node: Node, theirs: list[protos.NodeDef]) -> bool:
    if len(node.inputs) != len(theirs):
        return False
    for source, written in zip(node.inputs, theirs, strict=True):
        if source.op != "Const" or _same_constant(source, written):
            continue
        name = next((name for name in _CHOSEN_BY_TENSORFLOW if node.input(name) is source), None)
        if name is None or node.scalar(name) != tf.data.AUTOTUNE:
            return False
        if name == "cycle_length":
            node.set_input(name, Node("Const", definition=written))
    return True


def _same_constant(node: Node, theirs: protos.NodeDef) -> bool:
    if theirs.op != "Const":
        return False
    written = theirs.attr["value"].tensor
    ours = node.attr("value").tensor if node.value is None else tensors.to_proto(node.value)
    # A tensor has more than one encoding.
    return ours == written or tensors.to_proto(node.tensor()) == tensors.to_proto(tensors.from_proto(written))


def is_as_built(stage: Node, library: Library) -> bool | None:
    """Whether building the stage again gives the very same inputs; None if TensorFlow cannot write them."""
    try:
        rebuilt = built_again(stage, library)
    except (tf.errors.OpError, ValueError):
        return False
    digest = _digest(stage.built)
    return None if digest is None else digest == _digest(rebuilt)


def built_again(stage: Node, library: Library) -> tf.Tensor:
    twin = stage.copy()
    twin.built = None
    return evaluation.variant_of(twin, library)


def _digest(variant: tf.Tensor) -> bytes | None:
    """TensorFlow numbers each stage in its metadata, so this tells apart two inputs that were built alike."""
    graph = whole_graph.message_of(variant)
    if graph is None:
        return None
    last = whole_graph.last_node({definition.name: definition for definition in graph.node})
    digest, numbers = hashlib.sha256(), {definition.name: index for index, definition in enumerate(graph.node)}
    # After the last stage come only the options that the write added, which TensorFlow numbers anew each time.
    for definition in graph.node[: numbers[last.name] + 1]:
        digest.update(
            f"{definition.op} {[numbers[name.strip('^').partition(':')[0]] for name in definition.input]}".encode()
        )
        # Each write names a table or a variable afresh.
        for name in sorted(set(definition.attr) - (_NOT_COMPARED if definition.name == last.name else {"shared_name"})):
            digest.update(definition.attr[name].SerializeToString(deterministic=True))
    return digest.digest()
