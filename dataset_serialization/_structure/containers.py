"""Gives one view of all the containers that tf.data accepts: their children in order, with or without names."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Unresolved:
    """A placeholder for a container or an extension type whose class is not loaded."""

    class_name: str
    names: tuple[str, ...] | None
    values: tuple[Any, ...]

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return (self.class_name, self.names), self.values

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: tuple[Any, ...]) -> "Unresolved":
        return cls(metadata[0], metadata[1], tuple(components))

    def __repr__(self) -> str:
        labels = [f"{name}=" for name in self.names] if self.names else [""] * len(self.values)
        shown = (f"{label}{value!r}" for label, value in zip(labels, self.values, strict=True))
        return f"{self.class_name}({', '.join(shown)})"


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def attrs_fields(cls: type) -> list[str] | None:
    """Returns the field names of an attrs class, or None for any other class."""
    fields = getattr(cls, "__attrs_attrs__", None)
    return None if fields is None else [field.name for field in fields]


def declared_fields(cls: type) -> list[str] | None:
    """Returns the field names of a dataclass or an attrs class, or None for any other class."""
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else attrs_fields(cls)


def children(container: Any) -> tuple[list[Any] | None, list[Any]]:
    """Returns the names of a container's children, or None, and their values, in TensorFlow's flat order."""
    if isinstance(container, Mapping):
        keys = sorted(container)
        return keys, [container[key] for key in keys]
    if isinstance(container, Unresolved):
        return container.names and list(container.names), list(container.values)  # type: ignore[return-value]
    if (fields := attrs_fields(type(container))) is not None:
        return fields, [getattr(container, field) for field in fields]
    if hasattr(container, "__tf_flatten__"):
        metadata, values = container.__tf_flatten__()
        return _custom_names(container, metadata, values), list(values)
    return list(container._fields) if is_namedtuple(container) else None, list(container)


def _custom_names(container: Any, metadata: Any, values: tuple[Any, ...]) -> list[str] | None:
    """Returns the attribute that holds each component of a class with `__tf_flatten__`, or None if any has none.

    It builds an instance from marker objects, and looks where each marker ends up.
    """
    markers = tuple(Unresolved("marker", None, (index,)) for index in range(len(values)))
    try:
        marked = container.__tf_unflatten__(metadata, markers)
    except Exception:  # The class checks its components.
        marked, markers = container, values
    attributes = declared_fields(type(marked)) or list(getattr(marked, "__dict__", ()))
    names = {id(getattr(marked, attribute, None)): attribute for attribute in attributes}
    found = [names[id(marker)] for marker in markers if id(marker) in names]
    return found if len(set(found)) == len(values) else None
