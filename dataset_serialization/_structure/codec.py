"""Element specs as JSON. docs/format.md describes each kind of node."""

import base64
import builtins
import collections
import datetime
import enum
import fractions
import pathlib
import types
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization import type_specs
from dataset_serialization._errors import OversizedInputError, SerializationError, SizeLimitError, parsing
from dataset_serialization._structure import classes, containers
from dataset_serialization._tensorflow import protos, specs

MAX_DEPTH = 100
_MAX_RANK = 254  # TensorFlow's own limit.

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
_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "mapping_proxy": types.MappingProxyType,
}
# Values that are written as one string: the type, its writer and its reader.
_SCALARS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (
        bytes,
        lambda value: base64.b64encode(value).decode(),
        lambda text: base64.b64decode(text, validate=True),
    ),
    "complex": (complex, repr, complex),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "dtype": (tf.DType, lambda value: value.name, tf.as_dtype),
    "float": (float, float.hex, float.fromhex),
    "fraction": (
        fractions.Fraction,
        lambda value: f"{value.numerator}/{value.denominator}",
        lambda text: fractions.Fraction(*map(int, text.split("/"))),
    ),
    "path": (type(pathlib.Path()), str, pathlib.Path),
}
_KINDS = {
    **{cls: kind for table in (_BUILT_IN_SPECS, _SEQUENCES, _MAPPINGS) for kind, cls in table.items()},
    **{cls: kind for kind, (cls, _, _) in _SCALARS.items()},
}
_DEFAULT_FACTORIES = ("bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple")


def encode(value: Any) -> Any:
    """Returns the JSON of an element spec, or of a plain value such as a key."""
    return Encoder().encode(value)


def decode(node: Any, *, stand_ins: bool = False, known: Sequence[type] = ()) -> Any:
    """Returns what `encode` was given.

    Args:
        node: the JSON.
        stand_ins: whether a class that is not loaded gives a `containers.Unresolved` in place of an error.
        known: classes to prefer to those that are found by name.
    """
    with parsing("the element spec"):
        return _Decoder(stand_ins, known).decode(node, 0)


def _check_depth(depth: int, error: type[SizeLimitError] = SizeLimitError) -> None:
    if depth > MAX_DEPTH:
        raise error(f"The element spec is nested more than {MAX_DEPTH} levels deep, which is the limit.")


class Encoder:
    """Encodes values, and collects in `classes` the user's classes that it met."""

    def __init__(self) -> None:
        self.classes: list[type] = []

    def encode(self, value: Any, depth: int = 0) -> Any:
        _check_depth(depth)
        cls = type(value)
        if cls is tf.TensorSpec:
            node = {"type": "tensor", "dtype": value.dtype.name, "shape": _dimensions(value.shape)}
            return node if value.name is None else {**node, "name": value.name}
        if value is None or cls in (bool, int, str):
            return value
        kind = _KINDS.get(cls)
        if kind in _SEQUENCES:
            return {"type": kind, "items": self._each(value, depth)}
        if kind in _MAPPINGS:
            return {"type": kind, **self._entries(value, depth)}
        if kind in _SCALARS:
            return {"type": kind, "value": _SCALARS[kind][1](value)}
        if kind in _BUILT_IN_SPECS:
            return {"type": kind, "state": self._each(specs.state_of(value), depth)}
        if isinstance(value, tf.TypeSpec):
            return self._custom_spec(value, depth)
        if isinstance(value, (Mapping, tuple, list)) and hasattr(value, "__wrapped__"):
            return self.encode(value.__wrapped__, depth)  # tf.Module wraps the containers that it tracks.
        return self._instance(value, depth)

    def _instance(self, value: Any, depth: int) -> Any:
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
            factory = next((name for name in _DEFAULT_FACTORIES if value.default_factory is vars(builtins)[name]), None)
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
        if cls not in self.classes and not classes.is_rebuilt(cls):
            self.classes.append(cls)
        return classes.reference(cls)


def _dimensions(shape: tf.TensorShape) -> list[int | None] | None:
    return None if shape.rank is None else shape.as_list()


def decode_shape(dimensions: Any) -> tf.TensorShape:
    if dimensions is not None and not (
        isinstance(dimensions, list)
        and len(dimensions) <= _MAX_RANK
        and all(size is None or (type(size) is int and 0 <= size < 2**63) for size in dimensions)
    ):
        raise ValueError(f"{dimensions!r} is not a shape")
    return tf.TensorShape(dimensions)


class _Decoder:
    def __init__(self, stand_ins: bool, known: Sequence[type]) -> None:
        self._stand_ins = stand_ins
        self._known = known

    def decode(self, node: Any, depth: int) -> Any:
        _check_depth(depth, OversizedInputError)
        if node is None or isinstance(node, (bool, int, str)):
            return node
        kind = node["type"]
        if kind == "tensor":
            return tf.TensorSpec(decode_shape(node["shape"]), tf.as_dtype(str(node["dtype"])), node.get("name"))
        if kind == "shape":
            return decode_shape(node["value"])
        if kind in _SCALARS:
            return _SCALARS[kind][2](str(node["value"]))
        if kind in _BUILT_IN_SPECS:
            return specs.from_state(_BUILT_IN_SPECS[kind], self._each(node["state"], depth))
        if kind == "numpy":
            return _NUMPY_SCALARS[node["dtype"]](self._scalar(node["value"], depth))
        if kind == "enum":
            value = self.decode(node["value"], depth + 1)
            cls = self._find(node, enum.Enum, lambda cls: any(member.value == value for member in cls))
            return cls(value) if cls else value
        items = self._each(node["items"], depth)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](items)
        if kind == "frozenset":
            return frozenset(items)
        if kind in (*_MAPPINGS, "default_dict", "mapping"):
            return self._mapping(node, items, depth)
        if kind == "namedtuple":
            return classes.namedtuple_class(node["class"], node["fields"], self._known)(*items)
        build = {"attrs": self._attrs, "custom": self._custom, "message": self._message}
        value = {**build, "extension": self._spec, "type_spec": self._spec}[kind](node, items, depth)
        if value is not None:
            return value
        names = node.get("fields")
        if names is not None and len(names) != len(items):
            raise ValueError("the fields and the items differ in number")
        return containers.Unresolved(str(node["class"]["name"]), names and tuple(map(str, names)), items)

    def _scalar(self, node: Any, depth: int) -> Any:
        value = self.decode(node, depth + 1)
        if not isinstance(value, (int, float, complex, bytes, str)):
            raise ValueError(f"{value!r} is not a scalar")
        return value

    def _mapping(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        entries = dict(zip(self._each(node["keys"], depth), items, strict=True))
        if len(entries) != len(items):
            raise ValueError("a key is repeated")
        if node["type"] == "default_dict":
            factory = vars(builtins)[node["factory"]] if node["factory"] in _DEFAULT_FACTORIES else None
            return collections.defaultdict(factory, entries)
        cls = _MAPPINGS.get(node["type"]) or self._find(node, object, lambda cls: issubclass(cls, Mapping)) or dict
        return cls(entries)

    def _attrs(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        fields = list(node["fields"])
        cls = self._find(node, object, lambda cls: containers.attrs_fields(cls) == fields)
        return cls and cls(*_only_specs(items))

    def _custom(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        metadata = self.decode(node["metadata"], depth + 1)

        def fits(cls: Any) -> bool:
            if not hasattr(cls, "__tf_unflatten__") or containers.declared_fields(cls) != node["declared"]:
                return False
            # The same fields, flattened in another order, would swap the leaves.
            return containers.children(cls.__tf_unflatten__(metadata, items))[0] == node["fields"]

        cls = self._find(node, object, fits)
        return cls and cls.__tf_unflatten__(metadata, items)

    def _message(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
        message = protos.SerializedTraceType.FromString(self._scalar(node["value"], depth))
        if type_specs._class_for(message.representation.TypeName()) is None:
            return self._missing(node)
        return type_specs.deserialize(message)

    def _spec(self, node: Any, items: tuple[Any, ...], depth: int) -> Any:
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

    def _find(self, node: Any, base: type, fits: Callable[[Any], bool]) -> Any:
        return classes.find(node["class"], base, fits, self._known) or self._missing(node)

    def _missing(self, node: Any) -> Any:
        if self._stand_ins:
            return None
        fields = node.get("declared") or node.get("fields")
        raise SerializationError(
            f"The elements use the class {node['class']['name']!r} of the module {node['class']['module']!r}"
            + (f", with the fields {fields}" if fields else "")
            + ", and no such class is loaded. Import that module first, or pass element_spec= with your own containers."
        )

    def _each(self, nodes: Any, depth: int) -> tuple[Any, ...]:
        if not isinstance(nodes, list):
            raise ValueError(f"expected a list, found a {type(nodes).__name__}")
        return tuple([self.decode(node, depth + 1) for node in nodes])


def _only_specs(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keeps a document from calling a constructor with strings or numbers of its choice."""
    if not all(isinstance(leaf, tf.TypeSpec) for leaf in specs.flatten(items)):
        raise ValueError("a field holds something that is not a spec")
    return items


_NUMPY_SCALARS = {cls.__name__: cls for cls in np.sctypeDict.values() if np.dtype(cls).kind in "biufcSU"}
_NUMPY_SCALARS |= {"bool": np.bool_, "bool_": np.bool_}  # NumPy 2 renamed it.
