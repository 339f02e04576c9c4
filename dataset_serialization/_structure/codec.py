"""Converts element specs to and from JSON. docs/formats/blob.md describes each kind of node."""

import builtins
import collections
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization import type_specs
from dataset_serialization._errors import SerializationError, parsing
from dataset_serialization._structure import classes, containers, plain_codec
from dataset_serialization._structure.plain_codec import DEFAULT_FACTORIES, MAPPINGS, SCALARS, SEQUENCES
from dataset_serialization._tensorflow import protos, specs

_BUILT_IN_SPECS: dict[str, type] = {
    "anonymous_extension": specs.AnonymousExtensionTypeSpec,
    "dataset": tf.data.DatasetSpec,
    "indexed_slices": tf.IndexedSlicesSpec,
    "none": specs.NoneTensorSpec,
    "optional": tf.OptionalSpec,
    "ragged": tf.RaggedTensorSpec,
    "sparse": tf.SparseTensorSpec,
    "tensor_array": tf.TensorArraySpec,
}
_KINDS = {
    **{cls: kind for table in (_BUILT_IN_SPECS, SEQUENCES, MAPPINGS) for kind, cls in table.items()},
    **{cls: kind for kind, (cls, _, _) in SCALARS.items()},
}


def encode(value: Any) -> Any:
    """Returns the JSON of an element spec, or of a plain value such as a key."""
    return Encoder().encode(value)


def decode(node: Any, *, stand_ins: bool = False, known: Sequence[type] = ()) -> Any:
    """Returns the spec or the value that `encode` turned into JSON.

    Args:
        node: the JSON.
        stand_ins: whether a class that is not loaded gives a `containers.Unresolved` in place of an error.
        known: classes to prefer to those that are found by name.
    """
    with parsing("the element spec"):
        return _Decoder(stand_ins, known).decode(node, 0)


class Encoder:
    """Encodes values, and collects in `classes` the user's classes that it met."""

    def __init__(self) -> None:
        self.classes: list[type] = []

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Returns the JSON of a spec, a container or a plain value that lies `depth` levels deep."""
        plain_codec.check_depth(depth)
        cls = type(value)
        if cls is tf.TensorSpec:
            node = {"type": "tensor", "dtype": value.dtype.name, "shape": _dimensions(value.shape)}
            return node if value.name is None else {**node, "name": value.name}
        if value is None or cls in (bool, int, str):
            return value
        kind = _KINDS.get(cls)
        if kind in SEQUENCES:
            return {"type": kind, "items": self._each(value, depth)}
        if kind in MAPPINGS:
            return {"type": kind, **self._entries(value, depth)}
        if cls is tf.DType:
            return {"type": "dtype", "value": value.name}
        if kind in SCALARS:
            return {"type": kind, "value": SCALARS[kind][1](value)}
        if kind in _BUILT_IN_SPECS:
            return {"type": kind, "state": self._each(specs.state_of(value), depth)}
        if isinstance(value, tf.TypeSpec):
            return self._custom_spec(value, depth)
        if isinstance(value, (Mapping, tuple, list)) and hasattr(value, "__wrapped__"):
            return self.encode(value.__wrapped__, depth)  # tf.Module wraps the containers that it tracks.
        return self._instance(value, depth)

    def _instance(self, value: Any, depth: int) -> Any:
        """Encodes a value that no table of exact types lists, such as an enum, a mapping or a namedtuple."""
        cls = type(value)
        if isinstance(value, tf.TensorShape):
            return {"type": "shape", "value": _dimensions(value)}
        if isinstance(value, enum.Enum):
            return {"type": "enum", "class": self._reference(cls), "value": self.encode(value.value, depth + 1)}
        if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
            return {"type": "numpy", "dtype": value.dtype.type.__name__, "value": self.encode(value.item(), depth + 1)}
        if cls is frozenset:
            return {"type": "frozenset", "items": sorted(self._each(value, depth), key=repr)}
        if cls is collections.defaultdict:
            factory = next((name for name in DEFAULT_FACTORIES if value.default_factory is vars(builtins)[name]), None)
            return {"type": "default_dict", "factory": factory, **self._entries(value, depth)}
        if isinstance(value, Mapping):
            return {"type": "mapping", "class": self._reference(cls), **self._entries(value, depth)}
        if containers.attrs_fields(cls) is not None:
            return self._record("attrs", value, depth)
        if hasattr(value, "__tf_flatten__"):
            metadata = self.encode(value.__tf_flatten__()[0], depth + 1)
            return {
                **self._record("custom", value, depth),
                "metadata": metadata,
                "declared": containers.declared_fields(cls),
            }
        if containers.is_namedtuple(value):
            return self._record("namedtuple", value, depth)
        raise SerializationError(
            f"The element spec holds {value!r}, a {cls.__qualname__}, which cannot be stored. As keys and as the "
            "metadata of a class, use strings, bytes, numbers, enums, or tuples of them."
        )

    def _custom_spec(self, spec: tf.TypeSpec, depth: int) -> Any:
        """Encodes a spec that is not built in: as its message if it is in `type_specs`, and otherwise as its state.

        The specs of its flat tensors are stored too, for a reader that has not loaded the class.
        """
        cls = type(spec)
        node: dict[str, Any]
        if type_specs._is_registered(cls):
            message = type_specs.serialize(spec).SerializeToString(deterministic=True)
            node = {"type": "message", "class": self._reference(cls), "value": self.encode(message)}
        else:
            extension = isinstance(spec, specs.ExtensionTypeSpec) and spec.value_type.Spec is cls
            node = {
                "type": "extension" if extension else "type_spec",
                "class": self._reference(spec.value_type if extension else cls),
                "registered": specs.registered_name(cls),
                "state": self._each(specs.state_of(spec), depth),
            }
            if extension:
                node["declared"] = specs.extension_fields(spec.value_type)
        return {**node, "items": self._each(specs.flat_tensor_specs(spec), depth)}

    def _record(self, kind: str, value: Any, depth: int) -> dict[str, Any]:
        """Encodes a container of the user's own class, as the class's name, its field names and its children."""
        names, values = containers.children(value)
        return {
            "type": kind,
            "class": self._reference(type(value)),
            "fields": names,
            "items": self._each(values, depth),
        }

    def _entries(self, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        return {"keys": self._each(mapping, depth), "items": self._each(mapping.values(), depth)}

    def _each(self, values: Any, depth: int) -> list[Any]:
        return [self.encode(value, depth + 1) for value in values]

    def _reference(self, cls: type) -> dict[str, str]:
        """Returns the JSON that names a class, and adds the class to `classes` unless it is a rebuilt namedtuple."""
        if cls not in self.classes and not classes.is_rebuilt(cls):
            self.classes.append(cls)
        return classes.reference(cls)


def _dimensions(shape: tf.TensorShape) -> list[int | None] | None:
    return None if shape.rank is None else shape.as_list()


def decode_shape(dimensions: Any) -> tf.TensorShape:
    return tf.TensorShape(plain_codec.dimensions(dimensions))


class _Decoder(plain_codec.Decoder):
    """Extends the plain decoder with the nodes that need TensorFlow, and with the user's record classes.

    `_attrs`, `_custom`, `_message` and `_spec` return None for a class that is not loaded, if `stand_ins` allows it.
    """

    def _node(self, kind: str, node: Any, depth: int) -> Any:
        """Returns the spec that a node describes, and leaves other kinds of node to the base class."""
        if kind == "tensor":
            return tf.TensorSpec(decode_shape(node["shape"]), tf.as_dtype(str(node["dtype"])), node.get("name"))
        if kind == "shape":
            return decode_shape(node["value"])
        if kind == "dtype":
            return tf.as_dtype(str(node["value"]))
        if kind in _BUILT_IN_SPECS:
            return specs.from_state(_BUILT_IN_SPECS[kind], self._each(node["state"], depth))
        if kind not in ("attrs", "custom", "message", "extension", "type_spec"):
            return super()._node(kind, node, depth)
        items = self._each(node["items"], depth)
        build = {"attrs": self._attrs, "custom": self._custom, "message": self._message}.get(kind, self._spec)
        value = build(node, items, depth)
        if value is not None:
            return value
        names = node.get("fields")
        if names is not None and len(names) != len(items):
            raise ValueError("the fields and the items differ in number")
        return containers.Unresolved(str(node["class"]["name"]), names and tuple(map(str, names)), items)

    def _attrs(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        fields = list(node["fields"])
        cls = self._find(node, object, lambda cls: containers.attrs_fields(cls) == fields)
        return cls and classes.make_attrs(cls, zip(fields, _only_specs(items), strict=True))

    def _custom(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        metadata = self.decode(node["metadata"], depth + 1)
        cls = self.custom_class(node, metadata, items)
        return cls and cls.__tf_unflatten__(metadata, items)

    def _message(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        message = protos.SerializedTraceType.FromString(self._scalar(node["value"], depth))
        if type_specs._class_for(message.representation.TypeName()) is None:
            return self._missing(node)
        return type_specs.deserialize(message)

    def _spec(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        """Returns a spec of a registered or an extension type, built from the `items` of its state."""
        registered: Any = node["registered"] and specs.registered_class(node["registered"])
        if node["type"] == "type_spec":
            cls = registered or self._find(node, tf.TypeSpec, lambda cls: True)
        else:

            def fits(cls: Any) -> bool:
                return specs.extension_fields(cls) == node["declared"]

            value_type = registered and registered.value_type
            if not (value_type and fits(value_type)):
                value_type = self._find(node, tf.experimental.ExtensionType, fits)
            cls = value_type and value_type.Spec
        return specs.from_state(cls, self._each(node["state"], depth)) if cls else None


def _only_specs(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the items if all their leaves are specs, so that a file cannot put other values in a user's object."""
    if not all(isinstance(leaf, tf.TypeSpec) for leaf in specs.flatten(items)):
        raise ValueError("a field holds something that is not a spec")
    return items
