"""Decodes the nodes of an element spec's JSON that need no TensorFlow: containers, keys and other plain values."""

import base64
import builtins
import collections
import datetime
import enum
import fractions
import functools
import pathlib
import types
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from dataset_serialization._errors import OversizedInputError, SerializationError, SizeLimitError
from dataset_serialization._structure import classes, containers

MAX_DEPTH = 100
MAX_RANK = 254  # TensorFlow's own limit.

SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "mapping_proxy": types.MappingProxyType,
}
# Values that are written as one string: the type, its writer and its reader.
SCALARS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (
        bytes,
        lambda value: base64.b64encode(value).decode(),
        lambda text: base64.b64decode(text, validate=True),
    ),
    "complex": (complex, repr, complex),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "float": (float, float.hex, float.fromhex),
    "fraction": (
        fractions.Fraction,
        lambda value: f"{value.numerator}/{value.denominator}",
        lambda text: fractions.Fraction(*map(int, text.split("/"))),
    ),
    "path": (type(pathlib.Path()), str, pathlib.Path),
}
DEFAULT_FACTORIES = ("bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple")
MAPPING_KINDS = (*MAPPINGS, "default_dict", "mapping")
_NUMPY_SCALARS = {cls.__name__: cls for cls in np.sctypeDict.values() if np.dtype(cls).kind in "biufcSU"}
_NUMPY_SCALARS |= {"bool": np.bool_, "bool_": np.bool_}  # NumPy 2 renamed it.


def check_depth(depth: int, stored: bool = False) -> None:
    """Raises if a spec is nested too deeply. `stored` says that it came from a file, which is then damaged."""
    if depth > MAX_DEPTH:
        error = OversizedInputError if stored else SizeLimitError
        raise error(f"The element spec is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def dimensions(node: Any) -> tuple[int | None, ...] | None:
    """Checks the JSON of a shape, and returns it as a tuple, or as None for an unknown rank."""
    if node is not None and not (
        isinstance(node, list)
        and len(node) <= MAX_RANK
        and all(size is None or (type(size) is int and 0 <= size < 2**63) for size in node)
    ):
        raise ValueError(f"{node!r} is not a shape")
    return None if node is None else tuple(node)


class Decoder:
    """Decodes plain values. A dtype becomes its name, and a shape a tuple.

    The arguments are those of `codec.decode`.
    """

    def __init__(self, stand_ins: bool, known: Sequence[type] = ()) -> None:
        self._stand_ins = stand_ins
        self._known = known

    def decode(self, node: Any, depth: int) -> Any:
        check_depth(depth, stored=True)
        if node is None or isinstance(node, (bool, int, str)):
            return node
        return self._node(node["type"], node, depth)

    def _node(self, kind: str, node: Any, depth: int) -> Any:
        """Returns the container or the plain value that a node of this kind describes."""
        if kind in SCALARS:
            return SCALARS[kind][2](str(node["value"]))
        if kind == "dtype":
            return str(node["value"])
        if kind == "shape":
            return dimensions(node["value"])
        if kind == "numpy":
            return _NUMPY_SCALARS[node["dtype"]](self._scalar(node["value"], depth))
        if kind == "enum":
            value = self.decode(node["value"], depth + 1)
            cls = self._find(node, enum.Enum, lambda cls: any(member.value == value for member in cls))
            return cls(value) if cls else value
        items = self._each(node["items"], depth)
        if kind in MAPPING_KINDS:
            entries = dict(zip(self._each(node["keys"], depth), items, strict=True))
            if len(entries) != len(items):
                raise ValueError("a key is repeated")
            return self.mapping_class(node)(entries)
        if kind == "namedtuple":
            return classes.make_namedtuple(node["class"], node["fields"], items, self._known)
        return frozenset(items) if kind == "frozenset" else SEQUENCES[kind](items)

    def mapping_class(self, node: Any) -> Callable[[dict[Any, Any]], Any]:
        """Returns a function that turns a dict into the type of mapping that the node names."""
        if node["type"] == "default_dict":
            factory = vars(builtins)[node["factory"]] if node["factory"] in DEFAULT_FACTORIES else None
            return functools.partial(collections.defaultdict, factory)
        return MAPPINGS.get(node["type"]) or self._find(node, object, lambda cls: issubclass(cls, Mapping)) or dict

    def custom_class(self, node: Any, metadata: Any, items: tuple[Any, ...]) -> Any:
        """Returns the loaded class with `__tf_unflatten__` that the node names, or else what `_missing` does."""

        def fits(cls: Any) -> bool:
            if not classes.is_custom(cls, node["declared"]):
                return False
            # The same fields, flattened in another order, would swap the leaves.
            return containers.children(cls.__tf_unflatten__(metadata, items))[0] == node["fields"]

        return self._find(node, object, fits)

    def _scalar(self, node: Any, depth: int) -> Any:
        value = self.decode(node, depth + 1)
        if not isinstance(value, (int, float, complex, bytes, str)):
            raise ValueError(f"{value!r} is not a scalar")
        return value

    def _find(self, node: Any, base: type, fits: Callable[[Any], bool]) -> Any:
        """Returns the loaded class that the node names, or else what `_missing` does."""
        return classes.find(node["class"], base, fits, self._known) or self._missing(node)

    def _missing(self, node: Any) -> Any:
        """Handles a class that is not loaded: returns None if `stand_ins` is set, and otherwise raises."""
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
