"""Converts datasets to and from TFF's `Value.Sequence` message.

TFF or federated-language is imported only when a call needs it, and an error says how to install a missing one.
"""

import collections
import dataclasses
import importlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, message, message_factory

from dataset_serialization import _misuse, _reader, _writer
from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._options import Policy, WriterOptions
from dataset_serialization._structure import coercion, containers
from dataset_serialization._structure.coercion import coerce_dataset_elements
from dataset_serialization._tensorflow import datasets, specs


def _message_class() -> Any:
    """Builds a message class with the same wire format as TFF's `Value.Sequence`, which federated-language lacks.

    `element_type` is declared as bytes, so that either library can parse it.
    """
    file = descriptor_pb2.FileDescriptorProto(name="dataset_serialization/sequence.proto", package="sequences")
    sequence = file.message_type.add(name="Sequence", oneof_decl=[{"name": "value"}])
    kind: Any = {"type": "TYPE_BYTES", "label": "LABEL_OPTIONAL"}
    sequence.field.add(name="element_type", number=2, **kind)
    sequence.field.add(name="zipped_saved_model", number=1, oneof_index=0, **kind)
    sequence.field.add(name="serialized_graph_def", number=3, oneof_index=0, **kind)
    return message_factory.GetMessages([file])["sequences.Sequence"]


_Sequence = _message_class()


def in_tff_order(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, Any]:
    """Returns the dataset with each set of named fields as an `OrderedDict`, and the type of its elements.

    TFF assumes that named tensors come in sorted order, as a dict's do, whatever order the type gives the fields.
    """
    datasets.check_is_dataset(dataset)
    element_type = _to_type(dataset.element_spec, type_system().types, "element")
    return coerce_dataset_elements(dataset, coercion.spec_of_federated_type(element_type)), element_type


def unswappable_spec(spec: Any) -> Any:
    """Returns the spec with an `OrderedDict` for each namedtuple or other record whose fields are not sorted.

    A TFF computation assumes that named tensors come in the sorted order of their names, as a dict's are. It would swap
    the values of such a record, with no error. Where there is none, the result is `spec` itself.
    """
    if isinstance(spec, tf.data.DatasetSpec):
        inner = unswappable_spec(spec.element_spec)
        return spec if inner is spec.element_spec else tf.data.DatasetSpec(inner, specs.state_of(spec)[1])
    if isinstance(spec, tf.TypeSpec):
        return spec
    names, children = (list(spec), list(spec.values())) if isinstance(spec, Mapping) else containers.children(spec)
    safe = [unswappable_spec(child) for child in children]
    is_sorted = isinstance(spec, Mapping) or names is None or names == sorted(names)
    if is_sorted and all(map(operator.is_, safe, children)):
        return spec
    if names is None:
        return tuple(safe)
    return (dict if type(spec) is dict else collections.OrderedDict)(zip(names, safe, strict=True))


def serialize(dataset: tf.data.Dataset, options: WriterOptions) -> bytes:
    """Returns the bytes of a message that holds the dataset as a self-contained graph."""
    ordered, element_type = in_tff_order(dataset)
    graph = _reader.self_contained_graph(b"".join(_writer.write_blob(ordered, options).chunks), None)
    type_bytes = type_system().to_bytes(element_type)
    return _Sequence(element_type=type_bytes, serialized_graph_def=graph).SerializeToString()


def deserialize(message_or_bytes: Any, policy: Policy) -> tuple[tf.data.Dataset, Any]:
    """Returns the dataset in a message, and its `SequenceType`."""
    data = _as_bytes(message_or_bytes)
    system = type_system()
    with parsing("the Value.Sequence message"):
        sequence = _Sequence.FromString(data)
    payload = sequence.WhichOneof("value")
    if payload is None:
        raise NotImplementedError(
            "The Value.Sequence message has neither a zipped_saved_model nor a serialized_graph_def, "
            "and no other payload is implemented."
        )
    if not sequence.element_type:
        raise CorruptDataError("The Value.Sequence message has no element_type.")
    with parsing("the message's element_type"):
        sequence_type = system.types.SequenceType(system.from_bytes(sequence.element_type))
        spec = coercion.spec_of_federated_type(sequence_type.element)
    if payload == "serialized_graph_def":
        return _reader.read_graph(sequence.serialized_graph_def, spec, allow=policy), sequence_type
    dataset = _reader.read_dataset(sequence.zipped_saved_model, allow=policy)
    with parsing("the message's dataset as its element_type"):
        return coerce_dataset_elements(dataset, spec), sequence_type


def _as_bytes(value: Any) -> bytes:
    """Returns the bytes of a `Sequence` message, given those bytes, the message, or a `Value` that holds it."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, message.Message):
        if value.DESCRIPTOR.name == "Sequence":
            return value.SerializeToString()
        if value.DESCRIPTOR.name == "Value" and value.WhichOneof("value") == "sequence":
            return value.sequence.SerializeToString()
    raise _misuse.wrong_type("Expected a Value.Sequence message or its bytes", value)


def _to_type(spec: Any, types: Any, place: str) -> Any:
    """Converts an element spec to a federated type, with named fields in the order that the user sees.

    `types` is the module of the type classes, and `place` names the spec in an error message.
    """
    if isinstance(spec, tf.TypeSpec):
        if not isinstance(spec, tf.TensorSpec) or not spec.dtype.is_numpy_compatible or spec.dtype.is_quantized:
            raise TypeError(f"A federated sequence holds only dense tensors, but {place} is a {spec}.")
        dtype = np.str_ if spec.dtype == tf.string else spec.dtype.as_numpy_dtype
        try:
            return types.TensorType(dtype, None if spec.shape.rank is None else spec.shape.as_list())
        except NotImplementedError:
            raise TypeError(f"A federated sequence cannot hold {place}, whose dtype is {spec.dtype.name}.") from None
    names, children = (list(spec), list(spec.values())) if isinstance(spec, Mapping) else containers.children(spec)
    if names is None:
        unnamed = (_to_type(child, types, f"{place}[{index}]") for index, child in enumerate(children))
        return types.StructType([(None, child) for child in unnamed])
    fields = collections.OrderedDict()
    for name, child in zip(names, children, strict=True):
        if not isinstance(name, str) or not name:
            raise TypeError(f"A federated type names its fields with text, but {place} has the key {name!r}.")
        fields[name] = _to_type(child, types, f"{place}[{name!r}]")
    return types.StructType(list(fields.items()))


_INSTALL_TYPES = 'pip install ".[federated]"'
# TFF pins a jaxlib that can no longer be installed, and only uv can override a pin.
_INSTALL_TFF = 'uv pip install ".[tff]" --override tff-overrides.txt'


@dataclasses.dataclass(frozen=True)
class TypeSystem:
    """The federated types and their serialization, which federated-language and TFF 0.87 name differently."""

    types: Any  # The module with TensorType, StructType and SequenceType.
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Any]


def type_system() -> TypeSystem:
    """Returns the types of federated-language, or else those of TFF. The two cannot be installed together."""
    if language := _import("federated_language"):
        message = importlib.import_module("federated_language.proto.computation_pb2").Type
        return TypeSystem(
            language,
            lambda value: value.to_proto().SerializeToString(),
            lambda data: language.Type.from_proto(message.FromString(data)),
        )
    if tff := _import("tensorflow_federated"):
        message = importlib.import_module("tensorflow_federated.proto.v0.computation_pb2").Type
        return TypeSystem(
            tff.types,
            lambda value: tff.types.serialize_type(value).SerializeToString(),
            lambda data: tff.types.deserialize_type(message.FromString(data)),
        )
    raise ModuleNotFoundError(
        f"Sequence values need federated-language. In a clone of dataset-serialization, run: {_INSTALL_TYPES}",
        name="federated_language",
    )


def tensorflow_federated() -> Any:
    """Imports and returns TFF."""
    if tff := _import("tensorflow_federated"):
        return tff
    raise ModuleNotFoundError(
        "ClientData needs tensorflow-federated 0.87, in an environment with Python 3.10 or 3.11 and without "
        f"federated-language. In a clone of dataset-serialization, run: {_INSTALL_TFF}",
        name="tensorflow_federated",
    )


def _import(name: str) -> Any:
    """Imports a module, or returns None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # It is installed, but broken.
            raise
        return None
