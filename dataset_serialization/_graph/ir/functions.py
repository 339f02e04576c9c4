"""Makes functions out of nodes, and nodes out of functions."""

import secrets
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import graph_defs, ops
from dataset_serialization._graph.ir.pipeline import ARGUMENT, OUTPUT, Library, Node, make, topological_order
from dataset_serialization._tensorflow import protos, stages
from dataset_serialization._tensorflow.runtime import skip_optimizer

_WITHOUT_EFFECT = ("NoOp", stages.NEW_SEED_GENERATOR, stages.NEW_MEMORY_CACHE)


def argument(dtype: int, op: str = ARGUMENT) -> Node:
    """Returns a new argument that knows its type, which is a `DataType` number. It has no position yet."""
    return Node(op, definition=protos.NodeDef(attr={"dtype": protos.AttrValue(type=dtype)}), index=-1)


def parse(function: protos.FunctionDef, library: Library) -> graph_defs.Body:
    """Returns a function as nodes, with arguments that know their types."""
    arguments = [argument(declared.type) for declared in function.signature.input_arg]
    for index, node in enumerate(arguments):
        node.index = index
    return graph_defs.parse_function(function, library, arguments)


def effects_of(function: protos.FunctionDef, body: graph_defs.Body) -> list[Node]:
    """Returns the nodes that run although no result needs them."""
    names = set(function.control_ret.values())
    return real_effects(body.nodes, [node for node in body.nodes if node.definition.name in names])


def real_effects(roots: Sequence[Node], effects: Sequence[Node], passing: tuple[str, ...] = ()) -> list[Node]:
    """Drops the controls that order nothing, among `effects` too. The ops `passing` count as having no effect.

    `tf.function` orders every op that is marked as stateful, and that includes building a stage.
    """
    real: dict[Node, list[Node]] = {}
    for node in topological_order(roots):
        if node.controls:
            node.controls = list(dict.fromkeys(found for control in node.controls for found in real[control]))
        real[node] = list(node.controls) if node.is_stage or node.op in (*_WITHOUT_EFFECT, *passing) else [node]
    return list(dict.fromkeys(found for effect in effects for found in real[effect]))


def output_type(node: Node, library: Library) -> int:
    """Returns the type of a node's output, as a `DataType` number."""
    if node.op == "Const":
        return node.dtype
    if "output_types" in node.definition.attr and ops.signature(node.op) is None:  # A pseudo-stage.
        return ops.VARIANT
    source = node.inputs[0] if node.op == OUTPUT else node
    if not source.is_op:
        return source.attr("dtype").type
    outputs = graph_defs.output_arguments(source.op, library) or []
    index = node.index if node.op == OUTPUT else 0
    spans = zip(outputs, ops.argument_spans(outputs, source.definition), strict=True)
    output, span = next((output, span) for output, (_, span) in spans if index in span)
    if output.type_list_attr:
        return source.attr(output.type_list_attr).list.type[index - span.start]
    return source.attr(output.type_attr).type if output.type_attr else output.type


def add(
    library: Library,
    stem: str,
    arguments: Sequence[Node],
    results: Sequence[Node],
    effects: Sequence[Node] = (),
    like: protos.FunctionDef | None = None,
) -> str:
    """Adds a function and returns its name. It keeps the outputs and attributes of `like`, which it replaces."""
    function = protos.FunctionDef()
    signature = function.signature
    # Two datasets in one pipeline must not share a name. The writer drops the digits.
    signature.name = f"{stem}_{secrets.randbits(64)}"
    if like is None:
        function.attr["_tf_data_function"].b = True  # tf.data optimizes the stages in such a function too.
        for index, result in enumerate(results):
            signature.output_arg.add(name=f"output_{index}", type=output_type(result, library))
    else:
        signature.output_arg.extend(like.signature.output_arg[: len(results)])
        for index in range(len(signature.output_arg), len(results)):
            name = f"added_output_{len(results)}_{index}"  # `like` may have got some outputs this way too.
            signature.output_arg.add(name=name, type=output_type(results[index], library))
        for name in set(like.attr) - {"_input_shapes"}:
            function.attr[name].CopyFrom(like.attr[name])
    signature.is_stateful = like is not None and like.signature.is_stateful
    typed = [(node, output_type(node, library)) for node in arguments]
    # A function cannot return one tensor twice, or an argument that a caller may then change in place.
    outputs = [
        result if result.op == "Identity" else make("Identity", [result], T=tf.as_dtype(declared.type))
        for result, declared in zip(results, signature.output_arg, strict=True)
    ]
    graph_defs.fill_body(function, typed, outputs, effects, library)
    for definition in function.node_def:
        if "_class" in definition.attr:
            del definition.attr["_class"]  # It names nodes, and they have new names.
    if like is not None:
        _keep_argument_attrs(function, arguments, like)
    elif tf.int32 not in {tf.as_dtype(output.type) for output in signature.output_arg}:
        skip_optimizer(function)  # With this mark, tf.data's optimizer takes an int32 output for a dataset, and fails.
    library[signature.name] = function
    return signature.name


def _keep_argument_attrs(function: protos.FunctionDef, arguments: Sequence[Node], like: protos.FunctionDef) -> None:
    """Copies the attributes of the arguments that `like` had too. Their shapes let TensorFlow simplify a function."""
    for position, node in enumerate(arguments):
        if node.op == ARGUMENT and node.index >= 0 and node.index in like.arg_attr:
            function.arg_attr[position].CopyFrom(like.arg_attr[node.index])


def is_literal(node: Node) -> bool:
    """Whether a function can hold the node itself. A constant with a value of its own may be large, or be swapped."""
    if node.op == "Const":
        return node.value is None and node.dtype not in (ops.RESOURCE, ops.VARIANT) and not node.controls
    return node.op in (stages.NEW_SEED_GENERATOR, stages.NEW_MEMORY_CACHE) and not node.controls


def dependents(roots: Sequence[Node], *sources: Node) -> set[Node]:
    """Returns `sources` and the nodes between them and `roots`."""
    found = set(sources)
    for node in topological_order(roots):
        if not (found.isdisjoint(node.inputs) and found.isdisjoint(node.controls)):
            found.add(node)
    return found


def without_identity(node: Node) -> Node:
    """Returns the node whose output a chain of plain `Identity` nodes passes on."""
    while node.op == "Identity" and not node.controls:
        node = node.inputs[0]
    return node
