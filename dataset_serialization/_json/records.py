"""Containers of the user's own classes, built from classes that are already loaded."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dataset_serialization._json import nodes
from dataset_serialization._structure import classes, containers


def mapping_like(model: Any, entries: dict[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(model, Mapping):
        raise ValueError(f"a {type(model).__name__} is not a mapping")
    cls: Any = type(model)
    return cls(model.default_factory, entries) if type(model) is collections.defaultdict else cls(entries)


def namedtuple(origin: dict[str, str], data: dict[str, Any]) -> Any:
    # Not the class's own __new__, which would run on values of the document's choice.
    return tuple.__new__(classes.namedtuple_class(origin, list(data)), data.values())


def is_plain_record(cls: type) -> bool:
    """Whether setting the fields of an attrs class makes an instance, and runs none of its code."""
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def attrs(origin: dict[str, str], data: dict[str, Any]) -> Any:
    def fits(cls: type) -> bool:
        fields = containers.attrs_fields(cls)
        return fields is not None and set(fields) == set(data) and is_plain_record(cls)

    record = object.__new__(_find(origin, fits))
    for field, value in data.items():
        object.__setattr__(record, field, value)
    return record


def custom(origin: dict[str, str], declared: Any, metadata: Any, components: Sequence[Any]) -> Any:
    cls = _find(origin, lambda cls: hasattr(cls, "__tf_unflatten__") and containers.declared_fields(cls) == declared)
    return cls.__tf_unflatten__(metadata, tuple(components))


def _find(origin: dict[str, str], fits: Callable[[Any], bool]) -> Any:
    cls = classes.find(origin, object, fits)
    if cls is None:
        raise nodes.UnavailableError(
            f"No class {origin['name']!r} with these fields is loaded. Import the module {origin['module']!r} first."
        )
    return cls
