"""Builds stages, and copies of nodes with other inputs or attributes."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir import functions, integers, layouts, ops, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, make, set_attr, topological_order
from dataset_serialization._tensorflow import protos, variants

NUMBER = tf.TensorSpec([], tf.int64)
FLAG = tf.TensorSpec([], tf.bool)
INFINITE, UNKNOWN = -1, -2  # As cardinalities, and as counts that `take` and `repeat` read as "all".
_DATASET_INPUTS = frozenset(
    {"input_dataset", "input_datasets", "another_dataset", "selector_input_dataset", "data_input_datasets"}
)


def dataset_positions(stage: Node) -> list[int]:
    """Returns which inputs the stage iterates. A dataset that its function captures is not among them."""
    known = ops.signature(stage.op)
    if known is None:  # A pseudo-stage, whose first input is a dataset if it has any.
        is_pseudo_stage = stage.is_op and " " in stage.op and len(stage.inputs) > 1
        return [0] if is_pseudo_stage else []
    spans = ops.argument_spans(known.definition.input_arg, stage.definition)
    return [position for name, span in spans if name in _DATASET_INPUTS for position in span]


def dataset_inputs(stage: Node) -> list[Node]:
    """Returns the inputs that the stage iterates."""
    return [stage.inputs[position] for position in dataset_positions(stage)]


def changed(node: Node, inputs: Sequence[Node], op: str = "", /, **attrs: Any) -> Node:
    """Returns a copy with other inputs, and perhaps another op or other attributes."""
    twin = node.copy()
    twin.inputs, twin.built = list(inputs), None
    if op or attrs:
        twin.op = op or node.op
        known = ops.signature(twin.op)
        twin.definition = protos.NodeDef(op=twin.op)
        for name, value in node.definition.attr.items():
            if name != "_output_shapes" and (known is None or name in known.attrs or name.startswith("_")):
                twin.definition.attr[name].CopyFrom(value)
        for name, value in attrs.items():
            twin.definition.attr[name].Clear()
            set_attr(twin.definition.attr[name], value)
    twin.spec = None
    return twin


def rewritten(roots: Sequence[Node], replace: Callable[[Node], Node]) -> list[Node]:
    """Returns `roots` with `replace(node)` in the place of each node, from the sources on. It changes no node."""
    twins: dict[Node, Node] = {}
    for node in topological_order(roots):
        twin = node
        if not (twins.keys().isdisjoint(node.inputs) and twins.keys().isdisjoint(node.controls)):
            twin = changed(node, [twins.get(source, source) for source in node.inputs])
            twin.controls = [twins.get(source, source) for source in node.controls]
        if (twin := replace(twin)) is not node:
            twins[node] = twin
    return [twins.get(root, root) for root in roots]


def batch_size(stage: Node) -> int | None:
    """Returns the size of a stage that batches, if it is a constant."""
    size = stage.scalar("batch_size")
    return int(size) if size is not None and size > 0 else None


def drops_remainder(stage: Node) -> bool | None:
    """Returns whether a stage that batches drops a short last batch, or None if that is computed."""
    drops = stage.scalar("drop_remainder") if stage.input("drop_remainder") else False
    return None if drops is None else bool(drops)


def with_input(stage: Node, source: Node) -> Node:
    """Returns the stage over another first input."""
    return stage if source is stage.inputs[0] else changed(stage, [source, *stage.inputs[1:]])


def function_attr(name: str) -> protos.AttrValue:
    """Returns the attribute that names a function."""
    value = protos.AttrValue()
    value.func.name = name
    return value


def stage(op: str, inputs: Sequence[Int], flat: Sequence[tf.TensorSpec], **attrs: Any) -> Node:
    """Returns a stage whose elements are the tensors `flat`. Numbers among the inputs become constants."""
    return make(op, list(map(integers.node_of, inputs)), **variants.structure(flat), **attrs)


def after(source: Node, op: str, *inputs: Int, **attrs: Any) -> Node:
    """Returns a stage whose elements are of the same kind as its input's."""
    return stage(op, [source, *inputs], layouts.flat_specs(source), **attrs)


def numbers(start: Int, stop: Int) -> Node:
    """Returns a `range` stage."""
    return stage(stage_table.RANGE.op, [start, stop, 1], [NUMBER])


def zipped(*sources: Node) -> Node:
    """Returns a `zip` stage."""
    return stage(stage_table.ZIP.op, sources, [spec for s in sources for spec in layouts.flat_specs(s)], N=len(sources))


def skipped(source: Node, count: Int) -> Node:
    """Returns `source.skip(count)`, or `source` itself if the count is 0."""
    return source if count == 0 else after(source, stage_table.SKIP.op, count)


def endless(source: Node) -> Node:
    """Returns `source.repeat()`."""
    return after(source, stage_table.REPEAT.op, INFINITE)


def flags(value: bool, count: Int) -> Node:
    """Returns a stage that gives one boolean `count` times."""
    shape = make("Pack", [integers.node_of(count)], N=1, T=tf.int64)
    return slices([make("Fill", [shape, constant(value)], T=tf.bool, index_type=tf.int64)], [FLAG])


def slices(tensors: Sequence[Node], rows: Sequence[tf.TensorSpec]) -> Node:
    """Returns a `from_tensor_slices` stage."""
    types, shapes = [spec.dtype for spec in rows], [spec.shape for spec in rows]
    return make(stage_table.FROM_SLICES.op, tensors, Toutput_types=types, output_shapes=shapes)


def batched(source: Node, size: int, drop_remainder: bool = False) -> Node:
    """Returns a `batch` stage."""
    flat = variants.batched(layouts.flat_specs(source))
    return stage(stage_table.BATCH.op, [source, size, constant(drop_remainder)], flat)


def rows_of(batches: Node) -> list[tf.TensorSpec]:
    """Returns the specs of one row of a stage's batches."""
    return [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in layouts.flat_specs(batches)]


def arguments_for(source: Node) -> list[Node]:
    """Returns new arguments for a function that takes an element of `source`."""
    return [functions.argument(dtype) for dtype, _ in layouts.flat_layout(source)]


def filtered(source: Node, flag: int, library: Library) -> Node:
    """Returns a `filter` on one tensor of each element. tf.data runs no function for that."""
    arguments = arguments_for(source)
    name = functions.add(library, "flag", arguments, [arguments[flag]])
    return after(source, stage_table.FILTER.op, predicate=function_attr(name), Targuments=[])


def first_tensors(source: Node, count: int, library: Library) -> Node:
    """Drops the tensors of each element that follow the first `count`."""
    arguments = arguments_for(source)
    name = functions.add(library, "first_tensors", arguments, arguments[:count])
    flat = layouts.flat_specs(source)[:count]
    return stage(stage_table.MAP.op, [source], flat, **_passing_map(name, []))


def with_declared_shapes(source: Node, library: Library) -> Node:
    """Returns a `map` that changes nothing. It captures a number, since tf.data would remove a plain identity."""
    arguments = arguments_for(source)
    name = functions.add(library, "unchanged", [*arguments, functions.argument(tf.int64.as_datatype_enum)], arguments)
    return after(source, stage_table.MAP.op, 0, **_passing_map(name, [tf.int64]))


def _passing_map(function: str, captured: list[tf.DType]) -> dict[str, Any]:
    """Returns the attributes of a `map` that only passes tensors on."""
    attrs = {"f": function_attr(function), "Targuments": captured, "preserve_cardinality": True}
    if has_synchronous_map():  # Otherwise tf.data moves the stage to other threads, at 15 µs for each element.
        attrs["force_synchronous"] = True
    return attrs


def has_synchronous_map() -> bool:
    """Whether this TensorFlow can keep a `map` in its consumer's thread. Version 2.14 cannot."""
    return "force_synchronous" in ops.signature(stage_table.MAP.op).attrs  # type: ignore[union-attr]


def no_elements(flat: Sequence[tf.TensorSpec], library: Library) -> Node:
    """Returns an empty stage of unknown cardinality, which declares these tensors."""
    number = functions.argument(tf.int64.as_datatype_enum)
    never_called = function_attr(functions.add(library, "nothing", [number], [numbers(number, number)]))
    return stage(stage_table.FLAT_MAP.op, [numbers(0, 0)], flat, f=never_called, Targuments=[])


def no_batches(flat: Sequence[tf.TensorSpec], size: int, library: Library) -> Node:
    """Returns a stage like `no_elements` that shows a batch size."""
    rows = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in flat]
    return stage(stage_table.BATCH.op, [no_elements(rows, library), size, constant(False)], flat)


def holding(source: Node, flat: Sequence[tf.TensorSpec], held: Sequence[tf.Tensor], library: Library) -> Node:
    """Returns a stage with the elements of `source`. `held` live as long as it or any of its iterators does."""
    function = protos.FunctionDef()
    for index, spec in enumerate(flat):
        function.signature.input_arg.add(name=f"input_{index}", type=spec.dtype.as_datatype_enum)
        function.signature.output_arg.add(name=f"output_{index}", type=spec.dtype.as_datatype_enum)
        function.ret[f"output_{index}"] = f"input_{index}"
    for index, tensor in enumerate(held):
        function.signature.input_arg.add(name=f"held_{index}", type=tensor.dtype.as_datatype_enum)
    inputs = [source, *(Node("Const", value=tensor) for tensor in held)]
    types = [tensor.dtype for tensor in held]
    stage = make(stage_table.MAP.op, inputs, Targuments=types, preserve_cardinality=True, **variants.structure(flat))
    stage.definition.attr["f"].func.name = library.add(f"holding_{secrets.randbits(64)}", function)
    return stage


def options_of(root: Node) -> protos.DatasetOptions:
    """Returns the options of a pipeline, merged as tf.data does: later inputs and later stages win."""
    merged: dict[Node, bytes] = {}
    for node in topological_order([root]):
        parts = [merged[source] for source in dataset_inputs(node)] + [node.attr("serialized_options").s]
        merged[node] = protos.DatasetOptions.FromString(b"".join(parts)).SerializeToString() if any(parts) else b""
    return protos.DatasetOptions.FromString(merged[root])


def with_options(source: Node, settings: protos.DatasetOptions) -> Node:
    """Returns `source.with_options(settings)`."""
    return after(source, stage_table.OPTIONS.op, serialized_options=settings.SerializeToString(deterministic=True))


def one_element(tensors: Sequence[Node], flat: Sequence[tf.TensorSpec]) -> Node:
    """Returns a `from_tensors` stage."""
    types, shapes = [spec.dtype for spec in flat], [spec.shape for spec in flat]
    return make(stage_table.FROM_TENSORS.op, tensors, Toutput_types=types, output_shapes=shapes)


def over(stage: Node, source: Node) -> Node:
    """Returns a stage that only chooses or orders, such as a `shuffle`, over an input with other tensors."""
    return changed(stage, [source, *stage.inputs[1:]], **variants.structure(layouts.flat_specs(source)))


def flat_map(source: Node, element: Sequence[Node], body: Node, stem: str, library: Library) -> Node:
    """Returns a `flat_map` that builds the stage `body` for each element of `source`.

    `element` are the nodes that stand for the element's tensors. What depends on them goes into the function. That
    captures all other nodes, which are built only once.
    """
    inside = functions.dependents([body], *element)
    copies = {node: functions.argument(functions.output_type(node, library)) for node in element}
    captured: dict[Node, Node] = {}
    awaited: dict[Node, None] = {}

    def in_function(node: Node) -> Node:
        if node in copies or functions.is_literal(node):
            return copies.get(node, node)
        if node not in captured:
            captured[node] = functions.argument(functions.output_type(node, library))
        return captured[node]

    for node in topological_order([body], lambda node: node not in inside):
        if node in inside and node not in copies:
            copy = copies[node] = changed(node, list(map(in_function, node.inputs)))
            copy.controls = [copies[control] for control in node.controls if control in inside]
            awaited.update({control: None for control in node.controls if control not in inside})
    result = in_function(body)
    name = functions.add(library, stem, [*map(copies.__getitem__, element), *captured.values()], [result])
    # Stages hold no state outside their iterators. TensorFlow refuses to checkpoint a function that is marked so.
    library[name].signature.is_stateful = any(node.op == "VarHandleOp" for node in inside)
    types = [tf.as_dtype(functions.output_type(node, library)) for node in captured]
    flat = layouts.flat_specs(body)
    flattened = stage(stage_table.FLAT_MAP.op, [source, *captured], flat, f=function_attr(name), Targuments=types)
    flattened.controls = list(awaited)
    return flattened


def mapped(source: Node, arguments: Sequence[Node], result: Node, spec: tf.TensorSpec, library: Library) -> Node:
    """Returns a `map` whose function computes one tensor, `result`, from `arguments`."""
    function = function_attr(functions.add(library, "computed", arguments, [result]))
    return stage(stage_table.MAP.op, [source], [spec], f=function, Targuments=[], preserve_cardinality=True)


def in_parallel(map_stage: Node) -> Node:
    """Returns a `map` with as many parallel calls as tf.data finds useful, and the same order."""
    if map_stage.op not in stage_table.MAP:
        return map_stage
    inputs = [*map_stage.inputs, integers.node_of(int(tf.data.AUTOTUNE))]
    return changed(map_stage, inputs, stage_table.PARALLEL_MAP.op, deterministic="true")
