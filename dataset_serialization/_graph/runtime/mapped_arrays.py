"""Lets functions read the arrays that lie in a mapped file: rows, captured tensors and the values of variables.

tf.data copies a dataset's tensors when it makes the first iterator, but not what a variable holds. So each array is
the value of a variable that nothing changes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays, build, layouts, ops, row_functions, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, copy_function
from dataset_serialization._graph.runtime import mapped_arrays
from dataset_serialization._io import memory
from dataset_serialization._rows.strings import Strings
from dataset_serialization._tensorflow import protos, runtime, tensors

_BLOCK = memory.SPARE_BYTES
_LONGEST_STRING = 2**30
_MOST_BLOCKS = 2**31 // _BLOCK - 1  # Past 2 GiB, `SerializeTensor` aborts the process.
_DAMAGED = "The rows are damaged: an offset or a shape does not fit the values. Load the file with verify=True."


def is_mapped(node: Node) -> bool:
    """Whether the node is a constant that functions can read straight from a mapped file."""
    if type(node.value) is not tensors.Deferred:
        return False
    array = node.value.array
    data = array.data if isinstance(array, Strings) else array
    mapped = memory.map_behind(data)
    if mapped is None or not data.size or not data.flags.c_contiguous or memory.address_of(data) % memory.ALIGNMENT:
        return False
    if not isinstance(array, Strings):
        return True
    has_room = mapped.position_of(data) + _in_whole_blocks(len(data)) <= len(mapped)
    return has_room and array.longest is not None and array.longest <= _LONGEST_STRING


def _in_whole_blocks(size: int) -> int:
    return size + -size % _BLOCK


def is_held_as_bytes(dtype: tf.DType) -> bool:
    """Whether arrays of this type are read as bytes.

    No op views bytes as booleans, and quantized types lack kernels.
    """
    return dtype == tf.bool or dtype.is_quantized


def captures_of(node: Node) -> list[Node]:
    """Returns the constants that a function takes to read a mapped array."""
    value: Any = node.value
    if value.captures is None:
        array, dtype = value.array, value.dtype
        if isinstance(array, Strings):
            mapped: Any = memory.map_behind(array.data)
            blocks = np.frombuffer(mapped, np.uint8, _in_whole_blocks(len(array.data)), mapped.position_of(array.data))
            held = [arrays.to_tensor(array.offsets, tf.int64), tensors.share(blocks.reshape(-1, _BLOCK))]
            value.captures = [*map(_variable, held), tf.constant([len(array.data), array.longest], tf.int64)]
        elif is_held_as_bytes(dtype):
            value.captures = [_variable(tensors.adopt(arrays.aligned(array), tf.uint8, [*array.shape, dtype.size]))]
        else:
            value.captures = [_variable(tensors.adopt(arrays.aligned(array), dtype, array.shape))]
    return [Node("Const", value=tensor) for tensor in value.captures]


def _variable(value: tf.Tensor) -> tf.Tensor:
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=None, shared_name=runtime.ANONYMOUS_NAME)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def add_reader(library: Library, dtype: int) -> str:
    """Adds a function that reads such a variable, and returns its name.

    A checkpoint refuses a `ReadVariableOp`, unless it is in a function that says that it has no state.
    """
    name = f"dataset_serialization_mapped_{tf.as_dtype(dtype).name}"
    function = library[name] = protos.FunctionDef()
    function.signature.name = name
    function.signature.input_arg.add(name="variable", type=tf.resource.as_datatype_enum)
    function.signature.output_arg.add(name="value", type=dtype)
    function.node_def.add(name="read", op="ReadVariableOp", input=["variable"]).attr["dtype"].type = dtype
    function.ret["value"] = "read:value:0"
    return name


def hide_reads(library: Library) -> None:
    """Makes functions whose only variables are mapped arrays read those in a way that a checkpoint accepts."""
    for function in list(library.values()):
        for definition in function.node_def:
            if definition.op == "ReadVariableOp":
                definition.op = add_reader(library, definition.attr["dtype"].type)
                definition.ClearField("attr")


def require(condition: Callable[[], tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor once the condition has been checked."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition(), data=[_DAMAGED])]):
        return tf.identity(tensor)


@dataclasses.dataclass(frozen=True)
class Access:
    """How a function reads one array. Functions are traced once for all arrays that have the same.

    Attributes:
        inner: the shape of one row, for mapped strings.
    """

    dtype: tf.DType
    is_mapped: bool
    inner: tuple[int, ...] = ()

    @classmethod
    def to(cls, node: Node) -> "Access":
        dtype, mapped = tf.as_dtype(node.dtype), is_mapped(node)
        return cls(dtype, mapped, tuple(node.value.shape[1:]) if mapped and dtype == tf.string else ())  # type: ignore[union-attr]

    @property
    def signature(self) -> list[tf.TensorSpec]:
        handle = tf.TensorSpec([], tf.resource)
        if not self.is_mapped:
            return [tf.TensorSpec(None, self.dtype)]
        return [handle, handle, tf.TensorSpec([2], tf.int64)] if self.dtype == tf.string else [handle]

    def values(self, arguments: Iterator[tf.Tensor]) -> row_functions.Values:
        own = [next(arguments) for _ in self.signature]
        if not self.is_mapped:
            return row_functions.TensorValues(*own)
        return _Strings(self.inner, *own) if self.dtype == tf.string else _Numbers(self.dtype, *own)


class _Numbers:
    """The `Values` of a mapped array of numbers."""

    def __init__(self, dtype: tf.DType, variable: tf.Tensor) -> None:
        self._dtype, self._variable, self._as_bytes = dtype, variable, is_held_as_bytes(dtype)

    def _whole(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._variable, dtype=tf.uint8 if self._as_bytes else self._dtype)

    def _typed(self, held: tf.Tensor) -> tf.Tensor:
        if not self._as_bytes:
            return held
        held = tf.squeeze(held, -1) if self._dtype.size == 1 else held
        return tf.cast(held, tf.bool) if self._dtype == tf.bool else tf.bitcast(held, self._dtype)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        # `ResourceGather` would copy the whole variable.
        return self._typed(tf.raw_ops.GatherV2(params=self._whole(), indices=rows, axis=0))

    def slice(self, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        whole = self._whole()
        # `Slice` adds the two numbers before it checks them, and that sum can wrap around.
        start = require(lambda: (start <= stop) & (stop <= tf.shape(whole, tf.int64)[0]), start)
        begin, size = ([start, 0], [stop - start, -1]) if self._as_bytes else ([start], [stop - start])
        return self._typed(tf.slice(whole, begin, size))


class _Strings:
    """No op turns bytes into a string. But a serialized tensor ends with its bytes, and `Substr` cuts them out."""

    def __init__(self, inner: tuple[int, ...], offsets: tf.Tensor, blocks: tf.Tensor, bounds: tf.Tensor) -> None:
        self._inner, self._bounds = inner, bounds
        self._offsets, self._blocks = _Numbers(tf.int64, offsets), _Numbers(tf.uint8, blocks)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        each = math.prod(self._inner)
        offsets = self._offsets.gather(tf.reshape(rows, [-1, 1]) * each + tf.range(each + 1, dtype=tf.int64))
        return tf.reshape(self._cut(offsets), [*[-1] * rows.shape.rank, *self._inner])

    def slice(self, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        return self._cut(tf.reshape(self._offsets.slice(start, stop + 1), [1, -1]))

    def _cut(self, offsets: tf.Tensor) -> tf.Tensor:
        """Returns as one vector the strings of a matrix of offsets, each row of which has those of a run of strings."""
        size, longest = tf.unstack(self._bounds)
        starts = offsets[:, :-1]
        lengths = offsets[:, 1:] - starts
        first, last = offsets[:, 0] // _BLOCK, (offsets[:, -1] + (_BLOCK - 1)) // _BLOCK

        def is_sound() -> tf.Tensor:
            inside = tf.reduce_all((offsets >= 0) & (offsets <= size), [0, 1])
            rising = tf.reduce_all((lengths >= 0) & (lengths <= longest), [0, 1])
            return inside & rising & (tf.reduce_sum(last - first, 0) < _MOST_BLOCKS)

        splits, numbers = tf.raw_ops.RaggedRange(starts=require(is_sound, first), limits=last, deltas=np.int64(1))
        text = tf.io.serialize_tensor(self._blocks.gather(numbers))
        from_the_end = starts + tf.reshape((splits[:-1] - splits[-1] - first) * _BLOCK, [-1, 1])
        return tf.raw_ops.Substr(input=text, pos=tf.reshape(from_the_end, [-1]), len=tf.reshape(lengths, [-1]))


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
    return row_sources.map_stage(build.numbers(0, 1), name, from_tensors.inputs, types, flat)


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
    """Replaces each `ResourceGather` with a read and a plain gather. It would copy a mapped variable first."""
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
