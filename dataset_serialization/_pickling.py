"""The functions that this package's pickles call when they are loaded.

A pickle holds the module and the name of a function, so no function here may ever be moved or renamed, or take its
arguments in another way. In return, all other code is free to move. Each function imports what it needs only when it
runs, so that any layer can import this module, and so that rows are unpickled without TensorFlow.

The pickles of release 2 name some more, which stay where they are: `_container.rows._File` and `_Bytes`,
`_rows.rows._reopen` and `from_packed`, `_rows.form._form_of_text`, `_structure.classes._unpickle_rebuilt`,
`_inspection.Stage` and `File`, and the partitioners' classes. `tests/releases/test_pickled_names.py` checks both sets.
"""

import importlib
from collections.abc import Sequence
from typing import Any


def _module(name: str) -> Any:
    return importlib.import_module(f"dataset_serialization.{name}")


def unpickle_dataset(blob: Any, options: dict[str, Any], classes: Sequence[type]) -> Any:
    """Returns the dataset in a blob. `options` are the sender's, and `classes` are those of its elements."""
    return _module("_pickled_datasets").restore(blob, options, classes)


def unpickle_dataset_with_code(
    blob: Any, options: dict[str, Any], classes: Sequence[type], code: Any, python: str
) -> Any:
    """Returns a dataset whose stages call the functions in `code`, which the version `python` pickled."""
    return _module("_pickled_datasets").restore_with_code(blob, options, classes, code, python)


def unpickle_rows_of_file(path: str, digest: str) -> Any:
    """Maps the rows of a blob's file again, unless the file has changed."""
    return _module("_container.rows")._File(path, digest).reopen()


def unpickle_rows_of_blob(blob: bytes, digest: str) -> Any:
    """Returns the rows of a blob that was given as bytes."""
    return _module("_container.rows")._Bytes(blob, digest).reopen()


def unpickle_packed_rows(form: Any, data: bytes) -> Any:
    """Returns the rows in a packed table, whose `Form` was pickled with it."""
    return _module("_rows.rows").from_packed(form, data)


def unpickle_form(element_spec: str) -> Any:
    """Returns the `Form` of rows, from the JSON text of their element spec."""
    return _module("_rows.form")._form_of_text(element_spec)


def unpickle_namedtuple(module: str, name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Returns a namedtuple whose class the sender had not loaded. It gets its real class if that is loaded here."""
    return _module("_structure.classes")._unpickle_rebuilt(module, name, fields, values)


def unpickle_inspected(name: str, fields: dict[str, Any]) -> Any:
    """Returns a "Stage" or a "File" of a `DatasetInfo`."""
    return getattr(_module("_inspection"), name)(**fields)


def unpickle_partitioner(name: str, arguments: dict[str, Any]) -> Any:
    """Returns what the public `partitioners.<name>` returns for these keyword arguments."""
    return getattr(_module("partitioners"), name)(**arguments)
