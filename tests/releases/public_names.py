"""Lists the package's public names, for the tests that compare them with `testdata/interface.txt` and the docs."""

import inspect

import dataset_serialization as ds

SUBMODULES = ("arrays", "composite", "federated", "partitioners", "sparse", "tables", "tensor_json", "type_specs")
MODULES = (ds, *(getattr(ds, name) for name in SUBMODULES))


def _own_members(cls):
    """Returns the names that a class defines, or inherits straight from a private class of the package."""
    private = (base for base in cls.__bases__ if base.__module__.startswith("dataset_serialization._"))
    return sorted({name for each in (cls, *private) for name in vars(each)})


def public_things():
    """Yields the label and the value of each public function, class and member of a class."""
    for module in MODULES:
        prefix = module.__name__.removeprefix("dataset_serialization").lstrip(".")
        for name in module.__all__:
            value, label = getattr(module, name), f"{prefix}.{name}".lstrip(".")
            yield label, value
            members = _own_members(value) if isinstance(value, type) else {}
            yield from ((f"{label}.{key}", getattr(value, key)) for key in members if not key.startswith("_"))


def declaration(label, value):
    """Returns its line of `testdata/interface.txt`."""
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{label}: {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value):
        return label
    parameters = inspect.signature(value).parameters.values()
    return label + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
