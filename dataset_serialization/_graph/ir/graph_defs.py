"""Converts between nodes and TensorFlow's `GraphDef` and `FunctionDef` messages."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._errors import SizeLimitError
from dataset_serialization._graph.ir import graph_defs, ops
from dataset_serialization._graph.ir.pipeline import (
    ARGUMENT,
    OUTPUT,
    Library,
    Node,
    Pipeline,
    copy_nodes,
    topological_order,
)
from dataset_serialization._tensorflow import protos, tensors


@dataclasses.dataclass
class Body:
    """A function as nodes."""

    arguments: Sequence[Node]
    nodes: list[Node]
    results: list[Node]


def library_of(graph: protos.GraphDef) -> Library:
    """Returns the functions of a graph."""
    library = Library({function.signature.name: function for function in graph.library.function})
    if len(library) != len(graph.library.function):
        raise ValueError("two functions have one name")
    return library


def parse_graph(graph: protos.GraphDef) -> Pipeline:
    """Returns the pipeline of a graph in the form that `DatasetToGraphV2` writes."""

    def resolve(nodes: dict[str, Node], reference: str) -> Node:
        name, _, index = reference.partition(":")
        return _output(nodes[name], int(index or 0))

    [result] = [node for node in _link(graph.node, resolve).values() if node.op == "_Retval"]
    return Pipeline(result.inputs[0], library_of(graph))


def parse_function(function: protos.FunctionDef, library: Library, arguments: Sequence[Node] | None = None) -> Body:
    """Returns a function as nodes, with `arguments` in the place of its own."""
    names = [argument.name for argument in function.signature.input_arg]
    if arguments is None:
        arguments = [Node(ARGUMENT, index=index) for index in range(len(names))]
    bound = dict(zip(names, arguments, strict=True))

    def resolve(nodes: dict[str, Node], reference: str) -> Node:
        if reference in bound:
            return bound[reference]
        name, output, index = reference.split(":")
        return _output(nodes[name], _first_position(nodes[name], output, library) + int(index))

    nodes = _link(function.node_def, resolve, bound)
    results = [resolve(nodes, dict(function.ret)[output.name]) for output in function.signature.output_arg]
    return Body(arguments, list(nodes.values()), results)


def _link(
    definitions: Iterable[protos.NodeDef],
    resolve: Callable[[dict[str, Node], str], Node],
    arguments: dict[str, Node] | None = None,
) -> dict[str, Node]:
    """Returns a node for each definition, by name, with its inputs found by `resolve`."""
    nodes: dict[str, Node] = {}
    for definition in definitions:
        if definition.name in nodes or " " in definition.op:
            raise ValueError(f"the node {definition.name!r} is repeated, or is not an op")
        nodes[definition.name] = Node(definition.op, definition=definition)
    for node in nodes.values():
        references = list(node.definition.input)
        node.inputs = [resolve(nodes, reference) for reference in references if reference[0] != "^"]
        if len(node.inputs) < len(references):
            names = [reference[1:] for reference in references if reference[0] == "^"]
            node.controls = [nodes[name] for name in names if name not in (arguments or ())]
    return nodes


def _output(node: Node, index: int) -> Node:
    return Node(OUTPUT, [node], index=index) if index else node


def output_arguments(op: str, library: Library) -> list[protos.OpDef.ArgDef] | None:
    """Returns the outputs that an op or a function declares, or None if it is unknown."""
    if op in library:
        return library[op].signature.output_arg
    known = ops.signature(op)
    return known.definition.output_arg if known else None


def _first_position(node: Node, output: str, library: Library) -> int:
    if (known := ops.signature(node.op)) and known.first_output == output:
        return 0
    outputs = output_arguments(node.op, library)
    # The audit refuses an op that this TensorFlow lacks, with a better message than a parser has.
    return 0 if outputs is None else dict(ops.argument_spans(outputs, node.definition))[output].start


MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's limit.
PASSED_TENSORS = "passed_tensors"
# Takes tensors that are not to be copied, and returns a graph whose node `PASSED_TENSORS` yields them.
PassTensors = Callable[[list[tf.Tensor]], bytes]


def to_graph(root: Node, library: Library, pass_tensors: PassTensors | None = None) -> protos.GraphDef:
    """Returns a graph for `DatasetFromGraph`. `pass_tensors` supplies the outputs that are at hand."""
    nodes = topological_order([root], _is_at_hand if pass_tensors else None)
    if any(node.op in library for node in nodes):
        root = _with_calls_inlined(root, library)
        nodes = topological_order([root], _is_at_hand if pass_tensors else None)
    live = list(filter(_is_at_hand, nodes)) if pass_tensors else []
    graph = (
        protos.GraphDef.FromString(pass_tensors([node.output for node in live]))
        if pass_tensors and live
        else protos.GraphDef()
    )
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    bound = {node: f"{PASSED_TENSORS}:{index}" for index, node in enumerate(live)}
    references = _add_nodes(graph.node, nodes, bound, lambda name, node, index: f"{name}:{index}" if index else name)
    result = graph.node.add(name="dataset", op="_Retval", input=[references[root]])
    result.attr["T"].type = ops.VARIANT
    result.attr["index"].i = 0
    graph.library.function.extend([library[name] for name in library.reachable(n for n in nodes if n not in bound)])
    return graph


def _with_calls_inlined(root: Node, library: Library) -> Node:
    """Returns a copy with each called function's nodes in the place of its call.

    `DatasetFromGraph` cannot call a function. The only such calls are to the package's own path functions.
    """
    root = copy_nodes(root)
    for node in topological_order([root]):
        if node.op in library:
            node.become(graph_defs.parse_function(library[node.op], library, node.inputs).results[0])
    return root


def _is_at_hand(node: Node) -> bool:
    return node.output is not None


def fill_function(
    function: protos.FunctionDef, name: str, root: Node, arguments: Sequence[tuple[Node, int]], library: Library
) -> None:
    """Makes `function` return the dataset `root`. `arguments` are the nodes to be passed in, with their types."""
    function.signature.name = name
    function.signature.is_stateful = True
    function.signature.output_arg.add(name="dataset", type=ops.VARIANT)
    fill_body(function, arguments, [root], (), library)


def fill_body(
    function: protos.FunctionDef,
    arguments: Sequence[tuple[Node, int]],
    results: Sequence[Node],
    effects: Sequence[Node],
    library: Library,
) -> None:
    """Writes nodes into a function that has only its outputs declared. `effects` run although no result needs them."""

    def reference(name: str, node: Node, index: int) -> str:
        if index == 0 and (known := ops.signature(node.op)) and known.first_output:
            return f"{name}:{known.first_output}:0"
        outputs = graph_defs.output_arguments(node.op, library) or []
        output, span = next(item for item in ops.argument_spans(outputs, node.definition) if index in item[1])
        return f"{name}:{output}:{index - span.start}"

    bound = {node: f"argument_{index}" for index, (node, _) in enumerate(arguments)}
    for node, dtype in arguments:
        function.signature.input_arg.add(name=bound[node], type=dtype)
    references = _add_nodes(function.node_def, topological_order([*results, *effects]), bound, reference)
    for output, result in zip(function.signature.output_arg, results, strict=True):
        function.ret[output.name] = references[result]
    for name in dict.fromkeys(references.names[effect] for effect in effects):
        function.signature.control_output.append(name)
        function.control_ret[name] = name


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
) -> _References:
    """Appends a definition for each node that is not `bound` to a name already, and returns all their names."""
    references = _References(reference)
    references.update(bound)
    names = references.names
    for node in nodes:
        if node in bound or node.op in (OUTPUT, ARGUMENT):
            continue
        # TensorFlow names a stage's seed generator after its node and a count for each op. A shuffle and a
        # `Dataset.random` with one name, in any two graphs of the process, could so get the same generator.
        name = names[node] = f"{node.op if node.is_stage else 'node'}_{len(names)}"
        if node.op == "Const" and node.value is not None:
            definition = definitions.add(name=name, op="Const")
            definition.attr["dtype"].type = node.dtype
            tensors.fill_proto(definition.attr["value"].tensor, node.value)
            continue
        definition = definitions.add()
        definition.CopyFrom(node.definition)
        definition.name = name
        definition.ClearField("input")
        if node.inputs or node.controls:
            controls = [f"^{names[source]}" for source in node.controls if source in names]
            definition.input.extend([references[source] for source in node.inputs] + controls)
    return references


def serialize_message(message: Any, what: str) -> bytes:
    """Returns a message as bytes, or raises `SizeLimitError` past protobuf's limit."""
    try:
        data = message.SerializeToString(deterministic=True)
        if len(data) <= MAX_MESSAGE_BYTES:
            return data
    except protos.EncodeError:
        pass
    raise too_large_for_protobuf(what)


def too_large_for_protobuf(what: str) -> SizeLimitError:
    """Returns the error for something that protobuf cannot hold."""
    return SizeLimitError(
        f"{what} takes more than {MAX_MESSAGE_BYTES:,} bytes, which is protobuf's limit, and no option lifts it. "
        "Give large data to from_tensor_slices as dense tensors, or let functions capture it as a tf.Tensor."
    )
