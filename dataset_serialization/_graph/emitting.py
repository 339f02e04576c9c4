"""From nodes to TensorFlow's graph and function messages."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SizeLimitError
from dataset_serialization._graph import ops, parsing, tensors
from dataset_serialization._graph.pipeline import ARGUMENT, OUTPUT, Library, Node, in_order
from dataset_serialization._tensorflow import protos

MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's limit.


def to_graph(root: Node, library: Library) -> protos.GraphDef:
    """Returns a graph in the form that `DatasetFromGraph` takes."""
    graph = protos.GraphDef()
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    nodes = in_order([root])
    references = _add_nodes(graph.node, nodes, {}, lambda name, node, index: f"{name}:{index}" if index else name)
    result = graph.node.add(name="dataset", op="_Retval", input=[references[root]])
    result.attr["T"].type = ops.VARIANT
    result.attr["index"].i = 0
    graph.library.function.extend([library[name] for name in library.reachable(nodes)])
    return graph


def fill_function(
    function: protos.FunctionDef, name: str, root: Node, arguments: Sequence[tuple[Node, int]], library: Library
) -> None:
    """Makes `function` return the dataset `root`. `arguments` are the nodes to be passed in, with their types."""

    def reference(name: str, node: Node, index: int) -> str:
        outputs = parsing.output_arguments(node.op, library) or []
        if index == 0 and not (outputs[0].number_attr or outputs[0].type_list_attr):
            return f"{name}:{outputs[0].name}:0"
        output, span = next(item for item in ops.argument_spans(outputs, node.definition) if index in item[1])
        return f"{name}:{output}:{index - span.start}"

    function.signature.name = name
    function.signature.is_stateful = True
    bound = {node: f"argument_{index}" for index, (node, _) in enumerate(arguments)}
    for node, dtype in arguments:
        function.signature.input_arg.add(name=bound[node], type=dtype)
    function.signature.output_arg.add(name="dataset", type=ops.VARIANT)
    function.ret["dataset"] = _add_nodes(function.node_def, in_order([root]), bound, reference)[root]


class _References(dict[Node, str]):
    """How to name each node as an input. Made on first use, as some nodes have no output."""

    def __init__(self, reference: Callable[[str, Node, int], str]) -> None:
        self.names: dict[Node, str] = {}
        self._reference = reference

    def __missing__(self, node: Node) -> str:
        source = node.inputs[0] if node.op == OUTPUT else node
        return self._reference(self.names[source], source, node.index)


def _add_nodes(
    definitions: Any, nodes: list[Node], bound: dict[Node, str], reference: Callable[[str, Node, int], str]
) -> dict[Node, str]:
    references = _References(reference)
    references.update(bound)
    names = references.names
    for node in nodes:
        if node in bound or node.op in (OUTPUT, ARGUMENT):
            continue
        definition = definitions.add()
        if node.op == "Const" and node.value is not None:
            definition.attr["dtype"].type = node.dtype
            tensors.fill_proto(definition.attr["value"].tensor, node.value)
        else:
            definition.CopyFrom(node.definition)
            del definition.input[:]
        definition.op = node.op
        definition.name = names[node] = f"node_{len(names)}"
        if node.inputs or node.controls:
            definition.input.extend([references[source] for source in node.inputs])
            definition.input.extend([f"^{names[source]}" for source in node.controls if source in names])
    return references


def serialize_message(message: Any, what: str) -> bytes:
    try:
        data = message.SerializeToString(deterministic=True)
        if len(data) <= MAX_MESSAGE_BYTES:
            return data
    except protos.EncodeError:
        pass
    raise too_large_for_protobuf(what)


def too_large_for_protobuf(what: str) -> SizeLimitError:
    return SizeLimitError(
        f"{what} takes more than {MAX_MESSAGE_BYTES:,} bytes, which is protobuf's limit, and no option lifts it. "
        "Give large data to from_tensor_slices as dense tensors, or let functions capture it as a tf.Tensor."
    )
