"""Keeps in the file the mapped arrays that are not rows: those that functions capture, and variables' values."""

import tensorflow as tf

from dataset_serialization._graph.model import layouts, mapped_arrays, ops, row_sources, stage_table
from dataset_serialization._graph.model.pipeline import Library, Node, copy_function
from dataset_serialization._tensorflow import protos

_CAPTURED = "other_arguments"
_GATHERS = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd"}


def _can_be_read(node: Node) -> bool:
    if not mapped_arrays.is_mapped(node):
        return False
    return node.dtype != ops.STRING and not mapped_arrays.is_held_as_bytes(tf.as_dtype(node.dtype))


def read_in_place(stage: Node, library: Library) -> Node:
    """Returns a stage that gives the same elements, and whose functions read the mapped arrays from variables."""
    if not stage.is_stage or not any(map(_can_be_read, stage.inputs)):
        return stage
    stage = _as_map(stage, library) if stage.op in stage_table.FROM_TENSORS else stage.copy()
    stage.definition = protos.NodeDef(op=stage.op, attr=stage.definition.attr)
    known, attrs = ops.signature(stage.op), stage.definition.attr
    assert known is not None
    for argument in known.definition.input_arg:
        span = ops.input_positions(stage.definition, argument.name) if argument.name.endswith(_CAPTURED) else range(0)
        mapped = [position for position in span if _can_be_read(stage.inputs[position])]
        named = [name for name in known.function_attrs if argument.name in (_CAPTURED, f"{name}_{_CAPTURED}")]
        if not mapped or len(named) != 1:
            continue
        reference = attrs[named[0]].func
        reference.name = _reading(reference.name, [position - span.stop for position in mapped], library)
        for position in mapped:
            [stage.inputs[position]] = mapped_arrays.captures_of(stage.inputs[position])
            attrs[argument.type_list_attr].list.type[position - span.start] = ops.RESOURCE
    return stage


def _as_map(from_tensors: Node, library: Library) -> Node:
    types = [tf.as_dtype(node.dtype) for node in from_tensors.inputs]
    function = protos.FunctionDef()
    name = function.signature.name = "_".join(["dataset_serialization_captured", *(dtype.name for dtype in types)])
    function.signature.input_arg.add(name="number", type=tf.int64.as_datatype_enum)
    for index, dtype in enumerate(types):
        function.signature.input_arg.add(name=f"input_{index}", type=dtype.as_datatype_enum)
        function.signature.output_arg.add(name=f"output_{index}", type=dtype.as_datatype_enum)
        function.ret[f"output_{index}"] = f"input_{index}"
    library[name] = function
    flat = layouts.flat_specs(from_tensors)
    return row_sources.map_stage(row_sources.numbers(0, 1), name, from_tensors.inputs, types, flat)


def _reading(name: str, from_the_end: list[int], library: Library) -> str:
    """Adds a copy of a function that takes variables for those arguments, and returns its name."""
    function = copy_function(library[name])
    arguments = function.signature.input_arg
    positions = [len(arguments) + position for position in from_the_end]
    values = {arguments[position].name: f"mapped_{position}:value:0" for position in positions}
    for definition in function.node_def:
        definition.input[:] = [values.get(reference, reference) for reference in definition.input]
    function.ret.update({output: values.get(reference, reference) for output, reference in function.ret.items()})
    function.attr.pop("_input_shapes", None)
    for position in positions:
        reader = mapped_arrays.add_reader(library, arguments[position].type)
        function.node_def.add(name=f"mapped_{position}", op=reader, input=[arguments[position].name])
        arguments[position].type = ops.RESOURCE
        function.arg_attr.pop(position, None)
    function.signature.name = "_".join([name, "mapped", *map(str, positions)])
    library[function.signature.name] = function
    return function.signature.name


def gather_without_copying(nodes: list[Node], library: Library) -> None:
    """`ResourceGather` first copies a variable that does not own its memory. A read and a plain gather do not."""
    if not any(node.op == "AssignVariableOp" and mapped_arrays.is_mapped(node.inputs[1]) for node in nodes):
        return
    if any(op.startswith(("ResourceScatter", "ResourceSparse")) for op in library.op_names(nodes)):
        return  # After one of those, each read would copy the variable.
    for name in library.reachable(nodes):
        if any(definition.op in _GATHERS for definition in library[name].node_def):
            function = library[name] = copy_function(library[name])
            for definition in [definition for definition in function.node_def if definition.op in _GATHERS]:
                _split_gather(function, definition)


def _split_gather(function: protos.FunctionDef, gather: protos.NodeDef) -> None:
    variable, indices, *controls = gather.input
    dtype, batch_dims = gather.attr["dtype"].type, ops.attr(gather, "batch_dims").i
    read = function.node_def.add(name=f"{gather.name}/whole", op="ReadVariableOp", input=[variable, *controls])
    read.attr["dtype"].type = gather.attr["Tparams"].type = dtype
    gather.op, gather.input[:] = _GATHERS[gather.op], [f"{read.name}:value:0", indices]
    for key in ("dtype", "validate_indices"):
        gather.attr.pop(key, None)
    if gather.op == "GatherV2":
        axis = function.node_def.add(name=f"{gather.name}/axis", op="Const")
        axis.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(batch_dims, tf.int32))
        axis.attr["dtype"].type = gather.attr["Taxis"].type = tf.int32.as_datatype_enum
        gather.input.append(f"{axis.name}:output:0")
