"""Uses what TensorFlow keeps private about type specs, composite tensors and tf.data's nests."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function.trace_type import serialization
from tensorflow.core.protobuf.composite_tensor_variant_pb2 import CompositeTensorVariantMetadata
from tensorflow.python.data.util import nest, structure
from tensorflow.python.framework import composite_tensor, extension_type, type_spec_registry

# Importing it registers the gradients of the two variant ops.
from tensorflow.python.ops import composite_tensor_ops  # noqa: F401
from tensorflow.python.saved_model import nested_structure_coder
from tensorflow.python.trackable.data_structures import ListWrapper

from dataset_serialization._tensorflow import protos

NoneTensorSpec = type(structure.type_spec_from_value(None))
ExtensionTypeSpec = extension_type.ExtensionTypeSpec
AnonymousExtensionTypeSpec = extension_type.AnonymousExtensionTypeSpec
TensorFlowSerializable = serialization.Serializable

Layout = tuple[tuple[int, tuple[int | None, ...] | None], ...]

# tf.data's nest rules: a list is a leaf.
is_nested = nest.is_nested
flatten = nest.flatten
pack_sequence_as = nest.pack_sequence_as

# An element as the flat list of tensors that dataset ops pass along.
flat_tensor_specs = structure.get_flat_tensor_specs
to_tensor_list = structure.to_tensor_list
from_tensor_list = structure.from_compatible_tensor_list
normalize_element = structure.normalize_element

encode_structure = nested_structure_coder.encode_structure
decode_structure = nested_structure_coder.decode_proto


def flat_layout(element_spec: Any) -> Layout:
    """Returns the number of the dtype and the shape of each flat tensor, which are quick to hash and to compare."""
    leaves = element_spec if type(element_spec) is tuple else (element_spec,)
    if not all(type(leaf) is tf.TensorSpec for leaf in leaves):
        leaves = flat_tensor_specs(element_spec)
    return tuple([(leaf.dtype.as_datatype_enum, leaf.shape._dims) for leaf in leaves])


def encode_built_in(spec: tf.TypeSpec) -> Any:
    """Returns the `StructuredValue` of a spec that plain TensorFlow reads with no class registered, or None."""
    if not (type(spec).__module__.startswith("tensorflow.") or isinstance(spec, ExtensionTypeSpec)):
        return None
    try:
        # TensorFlow's encoder of registered specs warns, even for its own, and the filters are shared by all threads.
        general = nested_structure_coder._TypeSpecCodec
        encoders = [
            (codec.can_encode, _encode_registered if type(codec) is general else codec.do_encode)
            for codec in nested_structure_coder._codecs
        ]
        return nested_structure_coder._map_structure(spec, encoders)
    except (nested_structure_coder.NotEncodableError, TypeError, ValueError):
        return None


def _encode_registered(spec: tf.TypeSpec, encode: Callable[[Any], Any]) -> Any:
    value = protos.StructuredValue()
    message = value.type_spec_value
    message.type_spec_class = protos.TypeSpecProto.REGISTERED_TYPE_SPEC
    message.type_spec_class_name = type_spec_registry.get_name(type(spec))
    message.type_state.CopyFrom(encode(state_of(spec)))
    message.num_flat_components = len(tf.nest.flatten(spec, expand_composites=True))
    return value


def state_of(spec: tf.TypeSpec) -> Any:
    """Returns the nest of plain values and specs that describes a spec."""
    return spec._serialize()


def from_state(cls: type[tf.TypeSpec], state: Any) -> tf.TypeSpec:
    """Returns the spec of class `cls` that `state_of` described."""
    if issubclass(cls, ExtensionTypeSpec) and cls is not AnonymousExtensionTypeSpec:
        # TensorFlow takes any names here, and their order becomes that of the components.
        names = [name for name, _ in state if name != "_tf_extension_type_is_packed"]
        if names != extension_fields(cls):
            raise ValueError(f"{names} are not the fields of {cls.__name__}")
    return cls._deserialize(state)


def extension_fields(cls: Any) -> list[str]:
    """Returns the names of the fields of an extension type or of its spec, in their order."""
    return [field.name for field in cls._tf_extension_type_fields()]


def registered_name(cls: type) -> str | None:
    """Returns the name under which a class of specs is registered with TensorFlow, or None."""
    try:
        return type_spec_registry.get_name(cls)
    except ValueError:
        return None


def registered_class(name: str) -> type | None:
    """Returns the class of specs that is registered under a name, or None."""
    try:
        return type_spec_registry.lookup(name)
    except ValueError:
        return None


def serializable_classes() -> list[type]:
    """Returns the classes that TensorFlow itself can describe as a message."""
    return list(serialization.PROTO_CLASS_TO_PY_CLASS.values())


__all__ = ["CompositeTensorVariantMetadata"]


def is_composite(value: Any) -> bool:
    # A variable derives from CompositeTensor, but is its own only component.
    return isinstance(value, composite_tensor.CompositeTensor) and not isinstance(value, tf.Variable)


def spec_of(value: Any) -> tf.TypeSpec:
    return value._type_spec


def components_of(value: Any) -> list[Any]:
    """Returns a composite tensor's own components. Those that are composite stay whole."""
    return tf.nest.flatten(value._type_spec._to_components(value))


def component_specs(spec: tf.TypeSpec) -> list[tf.TypeSpec]:
    return tf.nest.flatten(spec._component_specs)


def from_components(spec: tf.TypeSpec, components: Sequence[Any]) -> Any:
    """Builds a composite tensor from what `components_of` returned, and checks nothing."""
    return spec._from_components(tf.nest.pack_sequence_as(spec._component_specs, list(components)))


def validate(value: Any) -> None:
    """Runs the checks of an extension type's constructor, which `from_components` leaves out."""
    if isinstance(value, extension_type.ExtensionType):
        value._tf_extension_type_convert_fields()
        value.__validate__()


def untracked(value: Any) -> Any:
    """Returns the container inside the wrapper that `tf.Module` puts around an attribute."""
    if isinstance(value, ListWrapper):
        return list(value)
    return getattr(value, "__wrapped__", value) if isinstance(value, (dict, tuple)) else value
