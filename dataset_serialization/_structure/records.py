"""Builds the user's own containers from stored fields, for element specs and JSON documents alike.

Only classes that are loaded already are used, and no constructor runs on values of a file's choice.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataset_serialization._structure import classes, containers


def mapping_like(model: Any, entries: dict[Any, Any]) -> Mapping[Any, Any]:
    """Returns a mapping of the same type as `model` that holds `entries`."""
    if not isinstance(model, Mapping):
        raise ValueError(f"a {type(model).__name__} is not a mapping")
    cls: Any = type(model)
    return cls(model.default_factory, entries) if type(model) is collections.defaultdict else cls(entries)


def namedtuple(origin: dict[str, str], fields: Sequence[str], values: Sequence[Any], known: Sequence[type] = ()) -> Any:
    """Builds a namedtuple of the class that `origin` names, without running its constructor."""
    if len(fields) != len(values):
        raise ValueError("the fields and the items differ in number")
    return tuple.__new__(classes.namedtuple_class(origin, fields, known), values)


def is_plain_record(cls: type) -> bool:
    """Returns whether an instance of an attrs class can be made and dropped without running any of its code."""
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def attrs(cls: type, fields: Iterable[tuple[str, Any]]) -> Any:
    """Builds an instance of an attrs class by setting its fields, without running its constructor."""
    record: Any = object.__new__(cls)
    for name, value in fields:
        object.__setattr__(record, name, value)
    return record


def is_custom(cls: type, declared: Any) -> bool:
    """Returns whether `cls` has `__tf_unflatten__`, and declares the same fields as the writer's class did."""
    return hasattr(cls, "__tf_unflatten__") and containers.declared_fields(cls) == declared
