"""Turns a value into a JSON document, and refuses any value that could not be read back."""

import base64
import collections
import dataclasses
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError, SizeLimitError
from dataset_serialization._json import assembly, nodes, payloads
from dataset_serialization._json.nodes import Kind, UnsupportedValueError
from dataset_serialization._json.payloads import SideFiles
from dataset_serialization._options import WriterOptions
from dataset_serialization._structure import classes, codec, containers
from dataset_serialization._tensorflow import datasets, specs
from dataset_serialization._writer import serialize_dataset

_SURROGATE = re.compile("[\ud800-\udfff]")
_SYMBOLIC = "A tensor of a graph has no value yet. Return it from the tf.function first."
_TOO_MANY_DIGITS = 10**nodes.MAX_DIGITS


def write(value: Any, options: WriterOptions, files: SideFiles | None = None, max_inline_bytes: int = 0) -> Any:
    """Returns the document for a value. With `files`, each payload over `max_inline_bytes` goes to a side file."""
    writer = _Writer(options, files, max_inline_bytes)
    try:
        with tf.init_scope():
            return writer.value(value)
    except (SerializationError, ValueError) as error:
        error_class = type(error) if isinstance(error, SerializationError) else nodes.InvalidValueError
        raise error_class(f"Cannot write {nodes.describe_place('value', writer.place)}: {error}") from error


class _Writer:
    """Encodes one value. Most methods take a value of one type and return its JSON."""

    def __init__(self, options: WriterOptions, files: SideFiles | None, max_inline_bytes: int) -> None:
        self._options = options
        self._files = files
        self._max_inline_bytes = max_inline_bytes
        self.place: list[Any] = []  # The path to the current value. After an error, to the one that failed.

    def value(self, value: Any) -> Any:
        """Returns the JSON of any value."""
        nodes.check_depth(len(self.place))
        cls = type(value)
        if value is None or cls is bool:
            return value
        if cls is int:
            if abs(value) >= _TOO_MANY_DIGITS:
                raise SizeLimitError(f"An integer has more than {nodes.MAX_DIGITS} digits, which is the limit.")
            return value
        if cls is float:
            return value if math.isfinite(value) else Kind.FLOAT.node(bits=struct.pack(">d", value).hex())
        if cls is str:
            return value if _is_text(value) else Kind.TEXT.node(data=self._bytes(value.encode(errors="surrogatepass")))
        if cls is bytes:
            return self._bytes(value)
        if isinstance(value, (tf.Tensor, tf.Variable)) or specs.is_composite(value):
            return self._tensor_like(value)
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.name in payloads.SAFETENSORS_DTYPES:
            node = Kind.ARRAY.node(data=self._safetensors(np.asarray(value)))
            return node if cls is np.ndarray else {**node, "scalar": True}
        return self._container(specs.untracked(value))

    def _child(self, step: Any, value: Any) -> Any:
        """Encodes an item of a container, with `step` added to the path that an error would name."""
        self.place.append(step)
        node = self.value(value)
        self.place.pop()
        return node

    def _items(self, values: Iterable[Any]) -> list[Any]:
        return [self._child(index, value) for index, value in enumerate(values)]

    def _fields(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: self._child(name, value) for name, value in pairs}

    def _container(self, value: Any) -> Any:
        """Encodes a container or a record. Anything else is tried as a constant."""
        cls = type(value)
        if cls is list:
            return self._items(value)
        if cls is tuple:
            return Kind.TUPLE.node(data=self._items(value))
        if cls is set:
            return Kind.SET.node(data=sorted(self._items(value), key=json.dumps))
        if cls is collections.deque:
            return Kind.DEQUE.node(data=self._items(value), maxlen=value.maxlen)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, tf.TypeSpec):
            return Kind.CONSTANT.node(value=self._constant(value))
        if containers.is_namedtuple(value):
            return self._namedtuple(value)
        if (fields := containers.attrs_fields(cls)) is not None:
            return self._attrs(value, fields)
        if hasattr(cls, "__tf_flatten__") and hasattr(cls, "__tf_unflatten__"):
            metadata, components = value.__tf_flatten__()
            return Kind.CUSTOM.node(
                origin=classes.reference(cls),
                declared=containers.declared_fields(cls),
                metadata=self._constant(metadata),
                data=self._items(components),
            )
        return Kind.CONSTANT.node(value=self._constant(value))

    def _mapping(self, mapping: Mapping[Any, Any]) -> Any:
        """Encodes a mapping: as a JSON object if it is a dict with text keys, and otherwise as a list of pairs."""
        cls: Any = type(mapping)
        if cls is dict and nodes.TYPE not in mapping and all(type(key) is str and _is_text(key) for key in mapping):
            return self._fields(mapping.items())
        node = Kind.DICT.node(
            data=[{"key": self._child(key, key), "value": self._child(key, item)} for key, item in mapping.items()]
        )
        if cls is dict:
            return node
        try:
            empty = classes.mapping_like(mapping, {})
            restored = classes.mapping_like(codec.decode(codec.encode(empty)), dict(mapping))
            same = list(restored) == list(mapping) and _factory(restored) is _factory(mapping)
        except (SerializationError, TypeError, ValueError):
            same = False
        if not same:
            raise UnsupportedValueError(f"This {cls.__name__} cannot be built again from its items. Pass a dict.")
        return {**node, "empty": codec.encode(empty)}

    def _namedtuple(self, value: Any) -> Any:
        cls = type(value)
        if _attributes(value):
            raise UnsupportedValueError(f"A {cls.__name__} is not just its fields. Pass its _asdict().")
        data = self._fields(zip(cls._fields, value, strict=True))
        # The order is repeated in a list, which an editor that sorts keys leaves alone.
        return Kind.NAMEDTUPLE.node(
            **{"class": cls.__name__}, origin=classes.reference(cls), fields=list(cls._fields), data=data
        )

    def _attrs(self, value: Any, fields: list[str]) -> Any:
        cls = type(value)
        if not classes.is_plain_record(cls) or _attributes(value) != set(fields):
            raise UnsupportedValueError(f"A {cls.__name__} is not just its fields. Pass attrs.asdict() of it.")
        data = self._fields((field, getattr(value, field)) for field in fields)
        return Kind.ATTRS.node(origin=classes.reference(cls), data=data)

    def _constant(self, value: Any) -> Any:
        """Encodes a value in the format of element specs, and checks that it decodes to the same type."""
        try:
            node = codec.Encoder().encode(value, len(self.place))
            restored = codec.decode(node)
        except SizeLimitError:
            raise
        except SerializationError as error:
            raise UnsupportedValueError(_no_way_to_store(value)) from error
        if type(restored) is not type(value):
            raise UnsupportedValueError(_no_way_to_store(value))
        return node

    def _tensor_like(self, value: Any) -> Any:
        """Encodes a tensor, a variable or a composite tensor, which includes a dataset."""
        if isinstance(value, tf.Variable):
            return self._variable(value)
        if isinstance(value, tf.Tensor):
            return self._tensor(value)
        if any(map(tf.is_symbolic_tensor, tf.nest.flatten(value, expand_composites=True))):
            raise UnsupportedValueError(_SYMBOLIC)
        if isinstance(value, tf.SparseTensor):
            return self._sparse(value)
        if isinstance(value, tf.RaggedTensor):
            return self._ragged(value)
        if isinstance(value, datasets.Dataset):
            return Kind.DATASET.node(data=self._bytes(serialize_dataset(value, **dataclasses.asdict(self._options))))
        if isinstance(value, tf.experimental.Optional):
            contents = [value.get_value()] if value.has_value() else []
            return Kind.OPTIONAL.node(spec=self._constant(value.element_spec), data=self._items(contents))
        spec, components = specs.spec_of(value), specs.components_of(value)
        data = self._items(components)
        assembly.composite(spec, components)  # Raises if the reader would refuse it.
        return Kind.COMPOSITE.node(spec=self._constant(spec), data=data)

    def _tensor(self, tensor: tf.Tensor) -> Any:
        if tf.is_symbolic_tensor(tensor):
            raise UnsupportedValueError(_SYMBOLIC)
        if tensor.dtype in (tf.variant, tf.resource):
            raise UnsupportedValueError(f"A {tensor.dtype.name} tensor cannot be stored. Pass the value behind it.")
        array = payloads.to_array(tensor)
        if tensor.dtype.name in payloads.SAFETENSORS_DTYPES:
            return self._numbers(array)
        if tensor.dtype == tf.string:
            lengths, joined = payloads.join_strings(array)
            return Kind.STRING_TENSOR.node(lengths=self._numbers(lengths), data=self._bytes(joined))
        return Kind.RAW_TENSOR.node(dtype=tensor.dtype.name, shape=list(array.shape), data=self._bytes(array.tobytes()))

    def _numbers(self, array: np.ndarray) -> Any:
        """Encodes an array of a dtype that safetensors has, as a node of the kind `TENSOR`."""
        return Kind.TENSOR.node(data=self._safetensors(array))

    def _safetensors(self, array: np.ndarray) -> Any:
        """Returns a bytes node that holds the array as a safetensors file."""
        if self._files and array.nbytes > self._max_inline_bytes:
            return Kind.BYTES.node(id=self._files.add_array(array))
        return self._bytes(payloads.to_safetensors(array))

    def _variable(self, variable: tf.Variable) -> Any:
        value = tf.convert_to_tensor(variable)
        node = Kind.VARIABLE.node(name=variable.name, value=self._tensor(value), trainable=bool(variable.trainable))
        return node if variable.shape.is_fully_defined() else {**node, "shape": self._constant(variable.shape)}

    def _sparse(self, value: tf.SparseTensor) -> Any:
        sizes = [tf.constant(size, tf.int64) for size in value.dense_shape.numpy()]
        assembly.sparse(value.indices, value.values, sizes)  # Raises if the reader would refuse it.
        return Kind.SPARSE.node(
            indices=self._tensor(value.indices), shape=list(map(self._tensor, sizes)), values=self._tensor(value.values)
        )

    def _ragged(self, value: tf.RaggedTensor) -> Any:
        length = None if value.uniform_row_length is None else int(value.uniform_row_length)
        assembly.ragged(value.values, value.row_splits, length)  # Raises if the reader would refuse it.
        return Kind.RAGGED.node(
            values=self._child("values", value.values),
            row_splits=self._tensor(value.row_splits),
            uniform_row_length=length,
        )

    def _bytes(self, payload: bytes) -> Any:
        """Returns a bytes node, with the payload either in a side file or inline as base64."""
        if self._files and len(payload) > self._max_inline_bytes:
            return Kind.BYTES.node(id=self._files.add(payload))
        return Kind.BYTES.node(data=base64.b64encode(payload).decode("ascii"))


def _is_text(string: str) -> bool:
    """Returns whether JSON can hold the string. It cannot hold surrogates, as in a file name that is not UTF-8."""
    return string.isascii() or not _SURROGATE.search(string)


def _attributes(value: Any) -> set[str]:
    """Returns the names of the instance's own attributes, in its `__dict__` or in slots."""
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    filled = {name for name in slots if not name.startswith("__") and hasattr(value, name)}
    return filled | set(getattr(value, "__dict__", ()))


def _factory(mapping: Mapping[Any, Any]) -> Any:
    """Returns the `default_factory` of a `defaultdict`, and None for any other mapping."""
    return mapping.default_factory if isinstance(mapping, collections.defaultdict) else None


def _no_way_to_store(value: Any) -> str:
    """Returns the error message for a value of an unsupported type."""
    kind = f"NumPy array of {value.dtype}" if type(value) is np.ndarray else type(value).__name__
    return f"This {kind} could not be read back. Convert it to tensors, dicts, lists, strings or numbers."
