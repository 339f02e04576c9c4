"""Names the user's classes in stored data, finds them again, and builds their instances from stored fields.

Only classes that are already loaded are used: nothing is imported. Namedtuples and attrs classes are built without
their constructors, so that no code of theirs runs on values that a file chose.
"""

import collections
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataset_serialization import _pickling
from dataset_serialization._structure import containers

# A script's classes are in `__main__` for the script, and under another name for whoever imports it.
_SCRIPTS = ("__main__", "__mp_main__")

_written: "weakref.WeakValueDictionary[tuple[str, str], type]" = weakref.WeakValueDictionary()
_rebuilt: "weakref.WeakValueDictionary[tuple[Any, ...], type]" = weakref.WeakValueDictionary()
_REBUILT_MARK = "_rebuilt_by_dataset_serialization"


def reference(cls: type) -> dict[str, str]:
    """Returns the JSON that names a class for `find`, and remembers the class for later lookups in this process."""
    _written[cls.__module__, cls.__qualname__] = cls
    return {"module": cls.__module__, "name": cls.__qualname__}


def find(wanted: dict[str, str], base: type, fits: Callable[[Any], bool], known: Sequence[type] = ()) -> Any:
    """Returns a loaded subclass of `base` that has the wanted name and that `fits` accepts, or None.

    The classes in `known` are tried first.
    """
    for candidate in _candidates(wanted["module"], wanted["name"], base, known):
        if (
            isinstance(candidate, type)
            and issubclass(candidate, base)
            and not is_rebuilt(candidate)
            and fits(candidate)
        ):
            return candidate
    return None


def namedtuple_class(wanted: dict[str, str], fields: Sequence[str], known: Sequence[type] = ()) -> Any:
    """Returns the loaded namedtuple class with this name and these fields, or else a rebuilt one."""
    fields = tuple(fields)
    own = find(wanted, tuple, lambda cls: getattr(cls, "_fields", None) == fields, known)
    return own or rebuilt_namedtuple(wanted, fields)


def rebuilt_namedtuple(wanted: dict[str, str], fields: tuple[str, ...]) -> Any:
    """Makes a namedtuple class in place of one that is not loaded.

    The same name and fields give the same class, so that the datasets of two blobs can be combined.
    """
    key = wanted["module"], wanted["name"], fields
    cls: Any = _rebuilt.get(key)
    if cls is None:
        make: Any = collections.namedtuple
        cls = make("Rebuilt", fields, rename=True, module=wanted["module"])
        if cls._fields != fields:
            raise ValueError(f"{fields} are not the fields of a namedtuple")
        cls.__name__, cls.__qualname__ = wanted["name"].rpartition(".")[2], wanted["name"]
        cls.__reduce__ = lambda self: (_pickling.unpickle_namedtuple, (*key, tuple(self)))
        setattr(cls, _REBUILT_MARK, True)
        _rebuilt[key] = cls
    return cls


def _unpickle_rebuilt(module: str, name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Restores an instance of a rebuilt namedtuple. Stored pickles name this function, so it must not move."""
    return namedtuple_class({"module": module, "name": name}, fields)(*values)


def is_rebuilt(cls: type) -> bool:
    """Returns whether `rebuilt_namedtuple` made the class."""
    return _REBUILT_MARK in vars(cls)


def _candidates(module: str, name: str, base: type, known: Sequence[type]) -> Iterator[Any]:
    """Yields the objects that may be the named class, the likeliest first. Some may be None, or not be classes."""
    yield from (cls for cls in known if (cls.__module__, cls.__qualname__) == (module, name))
    # A class that cloudpickle sent by value has lost the function that it was defined in.
    yield from (cls for cls in known if cls.__name__ == name.rpartition(".")[2])
    yield _attribute(module, name)
    yield from (cls for script in _SCRIPTS if _is_defined_in(cls := _attribute(script, name), _SCRIPTS))
    if module in sys.modules:
        # A class that was made in a function, or is bound to another name, is not an attribute of its module.
        yield _written.get((module, name))
        for cls in _subclasses(base):
            if cls.__qualname__ == name and (module in _SCRIPTS or cls.__module__ == module):
                yield cls


def _is_defined_in(cls: Any, modules: tuple[str, ...]) -> bool:
    return isinstance(cls, type) and cls.__module__ in modules


def _attribute(module: str, name: str) -> Any:
    """Returns the object with a dotted name in a module that is already imported, or None."""
    value: Any = sys.modules.get(module)
    for part in name.split("."):
        # getattr would make a lazy module import something.
        value = object.__getattribute__(value, "__dict__").get(part) if isinstance(value, (type, type(sys))) else None
    return value


def _subclasses(base: type) -> Iterator[type]:
    """Yields every loaded subclass of `base`, direct or not."""
    pending, seen = [base], set()
    while pending:
        direct: list[type] = type.__subclasses__(pending.pop())
        for cls in reversed(direct):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def mapping_like(model: Any, entries: dict[Any, Any]) -> Mapping[Any, Any]:
    """Returns a mapping of the same type as `model` that holds `entries`."""
    if not isinstance(model, Mapping):
        raise ValueError(f"a {type(model).__name__} is not a mapping")
    cls: Any = type(model)
    return cls(model.default_factory, entries) if type(model) is collections.defaultdict else cls(entries)


def make_namedtuple(
    origin: dict[str, str], fields: Sequence[str], values: Sequence[Any], known: Sequence[type] = ()
) -> Any:
    """Builds a namedtuple of the class that `origin` names, without running its constructor."""
    if len(fields) != len(values):
        raise ValueError("the fields and the items differ in number")
    return tuple.__new__(namedtuple_class(origin, fields, known), values)


def is_plain_record(cls: type) -> bool:
    """Returns whether an instance of an attrs class can be made and dropped without running any of its code."""
    return cls.__new__ is object.__new__ and not hasattr(cls, "__del__")


def make_attrs(cls: type, fields: Iterable[tuple[str, Any]]) -> Any:
    """Builds an instance of an attrs class by setting its fields, without running its constructor."""
    record: Any = object.__new__(cls)
    for name, value in fields:
        object.__setattr__(record, name, value)
    return record


def is_custom(cls: type, declared: Any) -> bool:
    """Returns whether `cls` has `__tf_unflatten__`, and declares the same fields as the writer's class did."""
    return hasattr(cls, "__tf_unflatten__") and containers.declared_fields(cls) == declared
