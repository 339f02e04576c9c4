"""A stage that changes no element, and only holds tensors."""

import secrets
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.model import stage_table
from dataset_serialization._graph.model.pipeline import Library, Node, make
from dataset_serialization._tensorflow import protos, variants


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
