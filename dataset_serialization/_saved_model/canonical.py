"""Removes from functions all that varies between two builds of one pipeline, or that older readers refuse.

    before: __inference_Dataset_map_lambda_4711: dense_3/MatMul = MatMul(args_0, ...) on /device:GPU:0
    after:  Dataset_map_lambda_0:                MatMul_2 = MatMul(argument_0, ...)

So equal pipelines give equal bytes, and equal fingerprints.
"""

import re
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import ops, stage_table
from dataset_serialization._graph.ir.pipeline import function_references
from dataset_serialization._tensorflow import protos

# They hold counters, the names of other nodes and functions, or devices.
_DROPPED_ATTRS = frozenset(
    {
        "_class",
        "_construction_context",
        "_gradient_op_type",
        "_original_func_name",
        "_user_specified_name",
        "allowed_devices",
        "api_implements",
        "api_preferred_device",
        "backward_function_name",
        "debug_name",
        "forward_function_name",
    }
)
_TFRECORD_BUFFER_BYTES = 256 * 2**10


def function_names(names: Sequence[str]) -> dict[str, str]:
    """Returns the stored name of each function: the words of its own name, and its position."""
    return {name: f"{_words(name)}_{index}" for index, name in enumerate(names)}


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z]+", name.removeprefix("__inference"))) or "function"


def normalize(functions: Sequence[protos.FunctionDef], names: dict[str, str]) -> None:
    """Rewrites functions in place, and gives them their new `names`.

    The last of them may be the pipeline itself, which is not in `names`.
    """
    outputs = {
        function.signature.name: {output.name: f"output_{i}" for i, output in enumerate(function.signature.output_arg)}
        for function in functions
    }
    for function in functions:
        used = {definition.op for definition in function.node_def}
        if not used.isdisjoint(stage_table.TF_RECORDS):
            _spell_out_buffer_sizes(function)
        is_main = function.signature.name not in names
        # The nodes of the pipeline itself are numbered already.
        if not (is_main and used.isdisjoint(names)):
            _rename_nodes(function, outputs)
        function.signature.name = names.get(function.signature.name, function.signature.name)
        _drop(function.attr)
        for index in function.arg_attr:
            _drop(function.arg_attr[index].attr)
        for definition in function.node_def:
            if not (is_main and definition.op == "Const"):
                _clean(definition, names)
            if is_main and definition.op in ("VarHandleOp", ops.SENTENCEPIECE):
                # Plain TensorFlow adds a suffix to each name, so anonymous variables would all become one.
                definition.attr["shared_name"].s = definition.name.encode()


def _drop(attrs: dict[str, protos.AttrValue]) -> None:
    for key in _DROPPED_ATTRS.intersection(attrs):
        del attrs[key]


def _spell_out_buffer_sizes(function: protos.FunctionDef) -> None:
    """Gives each TFRecord reader a real buffer size. TensorFlow 2.22 writes -1 for the default, which 2.14 refuses."""
    for reader in [definition for definition in function.node_def if definition.op in stage_table.TF_RECORDS]:
        source = next((d for d in function.node_def if reader.input[2] == f"{d.name}:output:0"), None)
        if source and source.op == "Const" and tf.make_ndarray(source.attr["value"].tensor) == -1:
            size = function.node_def.add(name=f"{reader.name}/default_buffer_size", op="Const", attr=source.attr)
            size.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(_TFRECORD_BUFFER_BYTES, tf.int64))
            reader.input[2] = f"{size.name}:output:0"


def _rename_nodes(function: protos.FunctionDef, outputs: dict[str, dict[str, str]]) -> None:
    """Numbers the arguments, nodes and outputs of a function, whose names hold the numbers of Keras layers."""
    signature = function.signature
    names: dict[str, str] = {}
    call_outputs: dict[str, dict[str, str]] = {}
    for index, argument in enumerate(signature.input_arg):
        names[argument.name] = f"argument_{index}"
        argument.name = names[argument.name]
    for index, definition in enumerate(function.node_def):
        op, old = definition.op, definition.name
        if op in outputs:
            op, call_outputs[old] = "call", outputs[op]
        definition.name = names[old] = f"{op.replace('>', '_')}_{index}"

    def renamed(reference: str) -> str:
        name, colon, rest = reference.partition(":")
        if name in call_outputs:
            output, _, position = rest.partition(":")
            rest = f"{call_outputs[name][output]}:{position}"
        return names[name] + colon + rest

    for definition in function.node_def:
        if references := list(definition.input):
            controls = sorted(f"^{names[reference[1:]]}" for reference in references if reference[0] == "^")
            definition.input[:] = [renamed(reference) for reference in references if reference[0] != "^"] + controls
    results = {outputs[signature.name][output]: renamed(reference) for output, reference in function.ret.items()}
    function.ret.clear()
    function.ret.update(results)
    for output in signature.output_arg:
        output.name = outputs[signature.name][output.name]
    if function.control_ret:
        effects = sorted({names[name] for name in function.control_ret.values()})
        function.control_ret.clear()
        function.control_ret.update({name: name for name in effects})
        signature.control_output[:] = effects


def _clean(definition: protos.NodeDef, names: dict[str, str]) -> None:
    """Removes a node's device, debugging notes and default attributes, and renames the functions that it calls."""
    op, attrs = definition.op, definition.attr
    known = ops.signature(op)
    definition.device = ""
    definition.ClearField("experimental_debug_info")
    if op in names:
        definition.op = names[op]
    elif known is None or known.function_attrs:
        for reference in function_references(definition):
            reference.name = names[reference.name]
            reference.ClearField("attr")  # Copies of the function's own.
    if op in ops.CALLS:
        ops.drop_session_settings(definition)
    defaults = known.defaults if known else {}
    for key in list(attrs):
        if key in _DROPPED_ATTRS or (key in defaults and _is_implied(key, attrs[key], defaults[key])):
            del attrs[key]


def _is_implied(key: str, value: protos.AttrValue, default: protos.AttrValue) -> bool:
    """Whether an attribute can be left out without changing what the node does."""
    # A name that the user gave a stage has no colon; `RangeDataset:2` is TensorFlow's.
    return value == default or (key == "metadata" and b":" in protos.DatasetMetadata.FromString(value.s).name)
