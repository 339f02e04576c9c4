"""An element spec as plain TensorFlow reads it from a SavedModel."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.ir.pipeline import fill_shape
from dataset_serialization._structure import containers
from dataset_serialization._tensorflow import protos, specs

_MAX_DEPTH = 16  # Protobuf parses messages to a depth of 100.


def fill(value: protos.StructuredValue, spec: Any, depth: int = 0) -> None:
    """Describes `spec` in the nearest containers that a SavedModel has, with its leaves in the same order."""
    if type(spec) is tf.TensorSpec:
        value.tensor_spec_value.dtype = spec.dtype.as_datatype_enum
        fill_shape(value.tensor_spec_value.shape, spec.shape)
    elif isinstance(spec, tf.data.DatasetSpec) and depth < _MAX_DEPTH:
        value.type_spec_value.type_spec_class = protos.TypeSpecProto.DATA_DATASET_SPEC
        element_spec, shape = specs.state_of(spec)
        state = value.type_spec_value.type_state.tuple_value.values
        fill(state.add(), element_spec, depth + 2)
        fill_shape(state.add().tensor_shape_value, shape)
    elif isinstance(spec, tf.TypeSpec):
        encoded = specs.encode_built_in(spec) if depth < _MAX_DEPTH else None
        if encoded is None:
            flat = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in specs.flat_tensor_specs(spec)]
            fill(value, flat[0] if len(flat) == 1 else tuple(flat), depth)
        else:
            value.CopyFrom(encoded)
    else:
        _fill_container(value, spec, depth)


def _fill_container(value: protos.StructuredValue, spec: Any, depth: int) -> None:
    names, children = containers.children(spec) if depth < _MAX_DEPTH else (None, specs.flatten(spec))
    if names is not None and isinstance(spec, Mapping) and all(type(name) is str and _is_utf8(name) for name in names):
        value.dict_value.SetInParent()
        slots = [value.dict_value.fields[name] for name in names]
    elif names and not isinstance(spec, Mapping) and not any(name.startswith("_") for name in names):
        value.named_tuple_value.name = name if (name := type(spec).__name__).isidentifier() else "Element"
        slots = [value.named_tuple_value.values.add(key=name).value for name in names]
    else:
        value.tuple_value.SetInParent()
        slots = [value.tuple_value.values.add() for _ in children]
    for slot, child in zip(slots, children, strict=True):
        fill(slot, child, depth + 1)


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
