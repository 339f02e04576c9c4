"""The value that every pass works on: a graph of nodes, its functions, its tensors and its files."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._tensorflow import protos, runtime, stages, tensors

# Nodes that are not ops. No op has a space in its name.
ARGUMENT = "function argument"
OUTPUT = "later output"  # Any output but the first of its one input.
OPAQUE = "opaque dataset"  # A dataset that TensorFlow cannot write as a graph.


class Origin(enum.Enum):
    """Where the table or the variable in a constant came from."""

    GRAPH_COPY = enum.auto()  # `DatasetToGraphV2` copied it, once for each use.
    RESTORED = enum.auto()  # The reader made it, so only its own dataset can change it.


class Node:
    """An op and its inputs.

    Attributes:
        definition: holds the attributes. Its name and its inputs mean nothing. Copies of a node share it.
        value: the tensor of a constant, unless `definition` holds it. It may be `Deferred`; `tensor()` never is.
        built: the variant of a stage that exists in this process already. Evaluating the node gives that.
        origin: where the table or the variable in a constant came from, if it is not the sender's own.
        label: the name by which users know an `OPAQUE` dataset.
        spec: the element spec of a stage, where it is known.
        index: the position of an `ARGUMENT` or an `OUTPUT`.
    """

    __slots__ = ("built", "controls", "definition", "index", "inputs", "label", "op", "origin", "spec", "value")

    def __init__(
        self,
        op: str,
        inputs: Sequence["Node"] = (),
        definition: protos.NodeDef | None = None,
        value: tf.Tensor | None = None,
        index: int = 0,
        origin: Origin | None = None,
    ) -> None:
        self.op = op
        self.inputs = list(inputs)
        self.controls: Sequence[Node] = ()
        self.definition = _NO_ATTRIBUTES if definition is None else definition
        self.value = value
        self.built: tf.Tensor | None = None
        self.origin = origin
        self.label = ""
        self.spec: Any = None
        self.index = index

    def __repr__(self) -> str:
        return f"<Node {self.op}, with {len(self.inputs)} inputs>"

    def become(self, other: "Node") -> None:
        """Turns this node into a copy of `other`, so that every consumer of this node sees that."""
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))
        self.inputs = list(other.inputs)

    def copy(self) -> "Node":
        twin = Node(self.op)
        twin.become(self)
        return twin

    @property
    def output(self) -> tf.Tensor | None:
        """What evaluating the node gives, where that is at hand."""
        return self.built if self.value is None else self.value

    @property
    def is_op(self) -> bool:
        """Whether `definition` describes the node."""
        return self.definition.op != ""

    @property
    def is_stage(self) -> bool:
        """Whether the node is one of TensorFlow's stages, which give a dataset."""
        known = ops.signature(self.op)
        return known.is_stage if known else self.op == OPAQUE

    @property
    def dtype(self) -> int:
        """The type of a constant or a placeholder, as a `DataType` number."""
        if self.op == "Placeholder":
            return self.attr("dtype").type
        return self.attr("value").tensor.dtype if self.value is None else self.value.dtype.as_datatype_enum

    def attr(self, name: str) -> protos.AttrValue:
        """Returns an attribute, or its default."""
        return ops.attr(self.definition, name)

    def input(self, name: str) -> "Node | None":
        """Returns the input with this name in the op's signature, or None if the op has none."""
        positions = ops.input_positions(self.definition, name)
        return self.inputs[positions[0]] if positions else None

    def set_input(self, name: str, node: "Node") -> None:
        """Replaces the input with this name in the op's signature."""
        self.inputs[ops.input_positions(self.definition, name)[0]] = node

    def tensor(self) -> tf.Tensor:
        """Returns the value of a constant."""
        return tensors.from_proto(self.attr("value").tensor) if self.value is None else tensors.resolved(self.value)

    def constant_value(self) -> Any:
        """Returns the value of a constant like `tensor`, but leaves a `Deferred` one, as in a mapped file, unread."""
        return self.tensor() if self.value is None else self.value

    def scalar(self, name: str) -> Any:
        """Returns the input `name` as a Python value, or None if it is not a constant."""
        source = self.input(name)
        if source is None or source.op != "Const":
            return None
        numbers = source.attr("value").tensor.int64_val
        return numbers[0] if len(numbers) == 1 else source.tensor().numpy()


_NO_ATTRIBUTES = protos.NodeDef()


def constant(value: Any, dtype: tf.DType | None = None) -> Node:
    """Returns a `Const` node. It shares an eager tensor, and does not copy it."""
    tensor = value if runtime.is_eager(value) else tf.convert_to_tensor(value, dtype)
    if (tensor.dtype is tf.int64 or tensor.dtype is tf.bool) and tensor.ndim == 0:
        return Node("Const", definition=_scalar_definition(tensor.numpy().item()))
    return Node("Const", value=tensor)


@functools.lru_cache(maxsize=1024, typed=True)
def _scalar_definition(number: int) -> protos.NodeDef:
    """Returns the definition of a constant number or flag, made only once.

    Most inputs of most stages are such counts and flags.
    """
    tensor = tf.make_tensor_proto(number, tf.bool if isinstance(number, bool) else tf.int64)
    attrs = {"dtype": protos.AttrValue(type=tensor.dtype), "value": protos.AttrValue(tensor=tensor)}
    return protos.NodeDef(op="Const", attr=attrs)


def make(op: str, inputs: Sequence[Node] = (), **attrs: Any) -> Node:
    """Returns a node of an op, with attributes as `set_attr` takes them."""
    definition = protos.NodeDef(op=op)
    for name, value in attrs.items():
        set_attr(definition.attr[name], value)
    return Node(op, inputs, definition)


def set_attr(attr: protos.AttrValue, value: Any) -> None:
    """Sets an attribute to a scalar, a dtype, a shape, a list of dtypes or of shapes, or an `AttrValue`."""
    if isinstance(value, bool):
        attr.b = value
    elif isinstance(value, int):
        attr.i = value
    elif isinstance(value, (str, bytes)):
        attr.s = tf.compat.as_bytes(value)
    elif isinstance(value, tf.DType):
        attr.type = value.as_datatype_enum
    elif isinstance(value, tf.TensorShape):
        fill_shape(attr.shape, value)
    elif isinstance(value, protos.AttrValue):
        attr.CopyFrom(value)
    elif value and isinstance(value[0], tf.TensorShape):
        for shape in value:
            fill_shape(attr.list.shape.add(), shape)
    else:
        attr.list.SetInParent()
        attr.list.type.extend([dtype.as_datatype_enum for dtype in value])


def fill_shape(proto: Any, shape: tf.TensorShape) -> None:
    """Writes a shape into its message."""
    proto.unknown_rank = shape.rank is None
    for size in shape.as_list() if shape.rank else ():
        proto.dim.add(size=-1 if size is None else size)


def topological_order(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Returns `roots` and all that they depend on, inputs first, without looking behind a `stop`."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    # Not recursive: a pipeline may have thousands of stages.
    path: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while path:
        for node in path[-1][1]:
            if node in finished:
                if not finished[node]:
                    raise ValueError("the graph has a cycle")
            elif (node.inputs or node.controls) and not (stop and stop(node)):
                finished[node] = False
                path.append((node, iter((*node.inputs, *node.controls))))
                break
            else:
                finished[node] = True
                order.append(node)
        else:
            node = path.pop()[0]
            finished[node] = True
            order.append(node)
    return order[:-1]


def copy_nodes(root: Node) -> Node:
    """Returns a copy of the graph behind a node. The copies share their definitions and tensors with the originals."""
    return copies_of(topological_order([root]), {})[root]


def copies_of(nodes: Iterable[Node], replaced: dict[Node, Node]) -> dict[Node, Node]:
    """Returns a copy of each of the nodes, which come after their inputs. `replaced` has those of any other inputs."""
    twins = dict(replaced)
    for node in nodes:
        twin = twins[node] = node.copy()
        twin.inputs = [twins[source] for source in node.inputs]
        twin.controls = [twins[source] for source in node.controls]
    return twins


def function_references(definition: protos.NodeDef) -> list[Any]:
    """Returns each message in the node's attributes that names a function."""
    known = ops.signature(definition.op)
    references: list[Any] = []
    for name in known.function_attrs if known else sorted(definition.attr):
        value = ops.attr(definition, name)
        references += [value.func] if value.HasField("func") else value.list.func
    return references


class Library(dict[str, protos.FunctionDef]):
    """Functions by name."""

    def called_by(self, definition: protos.NodeDef) -> list[str]:
        """Returns the names of the functions that a node calls directly."""
        op = definition.op
        if op in self:
            return [op]
        known = ops.signature(op)
        if not op or (known and not known.function_attrs):
            return []
        return [reference.name for reference in function_references(definition)]

    def reachable(self, nodes: Iterable[Node]) -> list[str]:
        """Returns the functions that `nodes` call, however indirectly, in the order of their first mention."""
        found: dict[str, None] = {}
        callers = [node.definition for node in nodes if node.op != "Const"]
        for definition in callers:
            for name in self.called_by(definition):
                if name not in found:
                    found[name] = None
                    callers += self[name].node_def
        return list(found)

    def inside(self, nodes: Iterable[Node]) -> Iterator[protos.NodeDef]:
        """Yields every node in the functions that `nodes` call."""
        for name in self.reachable(nodes):
            yield from self[name].node_def

    def op_names(self, nodes: list[Node]) -> set[str]:
        """Returns the ops of `nodes` and of the functions that they call."""
        return {node.op for node in nodes} | {definition.op for definition in self.inside(nodes)}

    def add(self, stem: str, function: protos.FunctionDef) -> str:
        """Adds a function under a free name that begins with `stem`, and returns the name."""
        name = function.signature.name = next(f"{stem}_{n}" for n in range(len(self) + 1) if f"{stem}_{n}" not in self)
        self[name] = function
        return name

    def add_traced(self, names: list[str]) -> None:
        """Adds functions that were traced in this process, with those that they call."""
        while names:
            name = names.pop()
            if name not in self and (function := runtime.function_def(name)) is not None:
                self[name] = function
                for definition in function.node_def:
                    names += self.called_by(definition) if ops.signature(definition.op) else [definition.op]

    def clone(self) -> "Library":
        return Library({name: copy_function(function) for name, function in self.items()})


def copy_function(function: protos.FunctionDef) -> protos.FunctionDef:
    """Returns a copy of a function that can be changed."""
    twin = protos.FunctionDef()
    twin.CopyFrom(function)
    return twin


@dataclasses.dataclass(frozen=True)
class File:
    """A file that a pipeline reads.

    Attributes:
        path: the name under which the pipeline opens it, or opens the folder that it is in.
        size: None if the file was missing.
        inside: its place in that folder, or "".
        source: where the contents of an embedded file are now.
    """

    path: str
    size: int | None
    inside: str = ""
    source: str = ""


@dataclasses.dataclass
class Pipeline:
    """A dataset as a graph.

    Attributes:
        root: the last stage.
        element_spec: the containers and specs of the root's elements.
        embedded: the files that travel, by the function that maps their paths to their copies.
        outside_files: the size of each known file that does not travel, or None if that is unknown.
        reads_outside_files: whether it reads any file that does not travel, known or not.
        recorded: the stages whose output was stored in their place.
        recorded_counts: how many elements each recording of this write gave.
        keep_alive: tensors that own the folders of embedded files, and the Python functions of a pickle.
        code: the Python functions that the stages call, pickled. Only a pickle can carry them.
        callbacks: the tokens of the Python functions that a pickle brought, which alone the stages may call.
        loaded_with: the reader's options that have changed it, as text. Its checkpoints restore only under the same.
    """

    root: Node
    library: Library
    element_spec: Any = None
    embedded: dict[str, list[File]] = dataclasses.field(default_factory=dict)
    outside_files: dict[str, int | None] = dataclasses.field(default_factory=dict)
    reads_outside_files: bool = False
    recorded: list[str] = dataclasses.field(default_factory=list)
    recorded_counts: list[int] = dataclasses.field(default_factory=list)
    keep_alive: list[tf.Tensor] = dataclasses.field(default_factory=list)
    code: bytes = b""
    callbacks: frozenset[str] = frozenset()
    loaded_with: str = ""

    def __str__(self) -> str:
        return _as_text(self.nodes(), self.library)

    def nodes(self) -> list[Node]:
        """Returns the nodes of the pipeline itself, each after its inputs."""
        return topological_order([self.root])

    def op_names(self) -> set[str]:
        return self.library.op_names(self.nodes())

    def clone(self) -> "Pipeline":
        return dataclasses.replace(self, root=copy_nodes(self.root), library=self.library.clone())

    def stage_name(self, node: Node) -> str:
        """Returns the name that users know a stage by, with the one that they gave it."""
        if node.op == OPAQUE:
            return node.label
        name = stage_table.name_of(node.op)
        if name == "flat_map" and node.inputs[0].op in stage_table.FROM_TENSORS:
            body = self.library[node.attr("f").func.name].node_def
            name = "from_generator" if any(inner.op in stage_table.FROM_GENERATOR for inner in body) else name
        given = protos.DatasetMetadata.FromString(node.attr("metadata").s).name.decode(errors="replace")
        return f"{name} {given!r}" if given and ":" not in given else name


_MOST_VALUES_SHOWN = 4


def _as_text(nodes: list[Node], library: Library) -> str:
    """Returns lines such as `%2 = take(%1, count=3)` for nodes that come after their inputs.

    Small constants stand in the place where they are used. A stage's function is shown as the ops that it runs.
    """
    numbers: dict[Node, str] = {}
    lines: list[str] = []
    for node in nodes:
        if node.op == "Const" or node.op in (stages.NEW_SEED_GENERATOR, stages.NEW_MEMORY_CACHE):
            numbers[node] = _constant_as_text(node) if node.op == "Const" else ""
            continue
        numbers[node] = f"%{len(lines)}"
        name = stage_table.name_of(node.op) if node.is_stage else node.op
        inputs = [_input_as_text(node, position, numbers[source]) for position, source in enumerate(node.inputs)]
        lines.append(f"{numbers[node]} = {name}({', '.join(filter(None, inputs))}){_function_as_text(node, library)}")
    return "\n".join(lines)


def _constant_as_text(node: Node) -> str:
    if node.dtype in (ops.RESOURCE, ops.VARIANT):
        return "<handle>"
    value = node.constant_value()
    if value.shape.num_elements() > _MOST_VALUES_SHOWN:
        return f"<{value.dtype.name}{value.shape.as_list()}>"
    return repr(np.asarray(node.tensor()).tolist())


def _input_as_text(node: Node, position: int, text: str) -> str:
    """Puts the argument's name before a stage's setting, as in `count=3`."""
    known = ops.signature(node.op)
    if not (text and known and known.is_stage) or node.inputs[position].is_stage:
        return text
    spans = ops.argument_spans(known.definition.input_arg, node.definition)
    name, span = next(((name, span) for name, span in spans if position in span), ("", ()))  # It may be faulty.
    return f"{name}={text}" if len(span) == 1 and not name.startswith(("input_dataset", "another")) else text


def _function_as_text(node: Node, library: Library) -> str:
    if node.op in library or not library.called_by(node.definition):
        return ""
    inner = (definition.op for definition in library.inside([node]))
    names = {stage_table.name_of(op) if op in stage_table.KINDS else op for op in inner if op not in library}
    return f" calls {{{' '.join(sorted(names - {'Const', 'Identity', 'NoOp'}))}}}"
