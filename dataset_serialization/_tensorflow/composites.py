"""What TensorFlow keeps private about composite tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.composite_tensor_variant_pb2 import CompositeTensorVariantMetadata
from tensorflow.python.framework import composite_tensor, extension_type

# Importing it registers the gradients of the two variant ops.
from tensorflow.python.ops import composite_tensor_ops  # noqa: F401
from tensorflow.python.trackable.data_structures import ListWrapper

__all__ = ["CompositeTensorVariantMetadata"]


def is_composite(value: Any) -> bool:
    # A variable derives from CompositeTensor, but is its own only component.
    return isinstance(value, composite_tensor.CompositeTensor) and not isinstance(value, tf.Variable)


def spec_of(value: Any) -> tf.TypeSpec:
    return value._type_spec


def components_of(value: Any) -> list[Any]:
    """The value's own components. Those that are composite stay whole."""
    return tf.nest.flatten(value._type_spec._to_components(value))


def component_specs(spec: tf.TypeSpec) -> list[tf.TypeSpec]:
    return tf.nest.flatten(spec._component_specs)


def from_components(spec: tf.TypeSpec, components: Sequence[Any]) -> Any:
    """The inverse of `components_of`. It checks nothing."""
    return spec._from_components(tf.nest.pack_sequence_as(spec._component_specs, list(components)))


def validate(value: Any) -> None:
    """Runs the checks of an extension type's constructor, which `from_components` leaves out."""
    if isinstance(value, extension_type.ExtensionType):
        value._tf_extension_type_convert_fields()
        value.__validate__()


def untracked(value: Any) -> Any:
    """The container inside the wrapper that `tf.Module` puts around an attribute."""
    if isinstance(value, ListWrapper):
        return list(value)
    return getattr(value, "__wrapped__", value) if isinstance(value, (dict, tuple)) else value
