"""Turns what `add_partitioned` is given into one table."""

import collections
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from dataset_serialization import _misuse
from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.ir.pipeline import Library, Pipeline
from dataset_serialization._graph.read import binding
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Table
from dataset_serialization._store.datasets import decoding, encoding
from dataset_serialization._structure import codec, containers
from dataset_serialization._tensorflow import datasets, specs

if TYPE_CHECKING:
    from dataset_serialization._arrow.importing import Imported


@dataclasses.dataclass(frozen=True)
class Pooled:
    """The examples of all clients, before they are partitioned.

    Attributes:
        element_spec: that of one example.
        table: the examples.
        as_keys: for a field that may have come from dates, a function that turns its values into the keys that users
            expect, such as `b"2024-02-29"`. It is found by the field's name.
        imported: set if the examples are one table, which knows more about its columns.
    """

    element_spec: Any
    table: Table
    as_keys: Mapping[Any, Callable[[list[Any]], list[Any]]] = dataclasses.field(default_factory=dict)
    imported: "Imported | None" = None

    def spec_document(self) -> Any:
        """Returns the JSON of the element spec. A table's may name classes that are not loaded."""
        return codec.encode(self.element_spec) if self.imported is None else self.imported.elements()[0]

    def column_of(self, field: "Field") -> int:
        """Returns the position of the field's first column in the table."""
        before = arrays.leaves_of(tuple(containers.children(self.element_spec)[1][: field.position]))
        return len(leaf_kinds.fields(before))

    def without(self, field: "Field") -> "Pooled":
        """Returns the examples without a field. A class with named fields becomes an `OrderedDict`."""
        spec = self.element_spec
        names, children = containers.children(spec)
        if self.imported is not None and field.name in self.imported.parts and len(children) > 1:
            return of_imported(self.imported.without(field.name))
        if isinstance(spec, Mapping):
            kind = collections.OrderedDict if isinstance(spec, collections.OrderedDict) else dict
            rest: Any = kind((name, child) for name, child in spec.items() if name != field.name)
        elif names is None:
            rest = tuple(children[: field.position] + children[field.position + 1 :])
        else:
            rest = collections.OrderedDict(pair for pair in zip(names, children, strict=True) if pair[0] != field.name)
        columns = iter(self.table.columns)
        groups = [[next(columns) for _ in leaf_kinds.fields(arrays.leaves_of(child))] for child in children]
        labels = range(len(children)) if names is None else names
        by_name = {name: group for name, group in zip(labels, groups, strict=True) if name != labels[field.position]}
        kept = [column for name in sorted(by_name) for column in by_name[name]]
        if not kept:
            raise ValueError(f"drop_key would leave the elements with no data, since {field.name!r} is all they have.")
        return Pooled(rest, Table(self.table.count, kept))


@dataclasses.dataclass(frozen=True)
class Field:
    """One field of the elements.

    Attributes:
        name: its name, or its position in a plain tuple.
        position: its place among the element's fields, in tf.data's flat order.
    """

    name: Any
    position: int


def find_field(element_spec: Any, name: Any, what: str) -> Field:
    """Returns the field with that name, or at that position in a tuple. It must hold one value for each element."""
    names, children = containers.children(element_spec) if specs.is_nested(element_spec) else (None, [])
    if names is not None and name in names:
        position = names.index(name)
    elif (
        isinstance(element_spec, tuple)
        and isinstance(name, (int, np.integer))
        and -len(children) <= name < len(children)
    ):
        position = int(name) % len(children)
    elif names is None:
        raise TypeError(f"{what} is {name!r}, but the elements have no such field. Pass a function of the element.")
    else:
        raise ValueError(f"{what} is {name!r}, but the elements' fields are {names}.")
    spec = children[position]
    if not isinstance(spec, tf.TensorSpec) or not is_one_value(spec.shape, what):
        raise not_one_value(what, spec)
    return Field(position if names is None else names[position], position)


def is_one_value(shape: Any, what: str) -> bool:
    """Returns whether a key or a label of that shape is one value. An unknown rank is checked later."""
    # A label may also be a vector of one, as in Keras's CIFAR-10.
    return not tf.TensorShape(shape).rank or (what == "label" and tuple(shape) == (1,))


def not_one_value(what: str, found: Any) -> TypeError:
    """Returns the error for a key or a label that is not one value for each element."""
    return TypeError(
        f"{what} must give one string or integer, a scalar, for each element, not {found!r:.100}. If the dataset is "
        "batched, unbatch() it first."
    )


def check_dataset(dataset: tf.data.Dataset) -> None:
    """Refuses a dataset that is infinite, or whose elements hold datasets."""
    if any(isinstance(leaf, tf.data.DatasetSpec) for leaf in specs.flatten(dataset.element_spec)):
        raise TypeError("Elements that hold datasets cannot be partitioned. Batch or flatten the inner datasets first.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("An infinite dataset cannot be partitioned. Limit it with take(), or leave out repeat().")


def of_dataset(dataset: tf.data.Dataset) -> Pooled:
    """Returns a dataset's examples after at most one pass. Past a few megabytes, they wait in a temporary file."""
    return Pooled(dataset.element_spec, encoding.table_of(dataset))


def to_dataset(table: Table, element_spec: Any, seen_as: Any = None) -> tf.data.Dataset:
    """Returns a dataset of a table in memory. `seen_as` is another spec with the same flat tensors."""
    library = Library()
    root = decoding.source_of(arrays.leaves_of(element_spec), table).to_stage(library)
    pipeline = Pipeline(root, library, element_spec if seen_as is None else seen_as)
    return binding.bind(pipeline, pipeline)


def of_imported(imported: "Imported") -> Pooled:
    """Returns the rows of a table that has been read."""
    document, table = imported.elements()
    spec = codec.decode(document, stand_ins=True)
    labels = {name: imported.source.labels.get(name, name) for name in imported.parts}
    as_keys = {label: functools.partial(imported.as_keys, name) for name, label in labels.items()}
    return Pooled(spec, table, as_keys, imported)


def of_data(given: Any) -> Pooled:
    """Returns the examples in a table, or in a nest of arrays, tensors and tables whose first axis counts them."""
    if isinstance(given, (str, os.PathLike)) or _misuse.is_table(given):
        return _of_table(given)
    leaves = [given] if _misuse.is_a(given, "datasets", "DatasetDict") else specs.flatten(given)
    for leaf in leaves or [given]:
        if not (_misuse.is_table(leaf) or _is_array(leaf)):
            raise _misuse.wrong_type("pooled must be a tf.data.Dataset, a table or a nest of arrays", leaf)
    paths = list(_paths(given, ()))
    names = ["pooled" + "".join(f"[{name!r}]" for name in path) for path in paths]
    parts = [_of_leaf(leaf, name) for leaf, name in zip(leaves, names, strict=True)]
    lengths = {name: part.table.count for name, part in zip(names, parts, strict=True)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays of pooled must have one length, but have {lengths}.")
    return Pooled(
        specs.pack_sequence_as(given, [part.element_spec for part in parts]),
        Table(parts[0].table.count, [column for part in parts for column in part.table.columns]),
        {path[0]: part.as_keys[()] for path, part in zip(paths, parts, strict=True) if path and () in part.as_keys},
    )


def _of_table(table: Any) -> Pooled:
    """Reads a table. Past a few megabytes, its columns wait in temporary files."""
    from dataset_serialization._arrow import importing, sources

    return of_imported(importing.read(sources.open_table(table), tempfile.TemporaryFile))


def _is_array(leaf: Any) -> bool:
    """Returns whether a leaf is an array. Another library's table is not, though it may offer to be one matrix."""
    protocols = ("__array__", "__arrow_c_array__", "__arrow_c_stream__")
    is_array = isinstance(leaf, (list, range)) or tf.is_tensor(leaf) or any(hasattr(leaf, name) for name in protocols)
    return is_array and not hasattr(type(leaf), "columns")


def _paths(nest: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yields the keys and positions that lead to each leaf, in tf.data's flat order."""
    if not specs.is_nested(nest):
        yield path
        return
    names, children = containers.children(nest)
    for name, child in zip(names or range(len(children)), children, strict=True):
        yield from _paths(child, (*path, name))


def _of_leaf(leaf: Any, name: str) -> Pooled:
    """Returns the rows of one leaf of a nest. A column that may hold dates has its `as_keys` under the name `()`."""
    if _misuse.is_table(leaf):
        return _of_table(leaf)
    if len(getattr(leaf, "shape", [None])) == 0:
        raise ValueError(f"{name} is one value. Give an array whose first axis counts the examples.")
    if tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable):
        return of_dataset(datasets.Dataset.from_tensor_slices(leaf))
    if _needs_no_conversion(leaf):
        table: Any = Table.of_arrays([np.asarray(leaf)])
        values = table.columns[0].values
        dtype = leaf_kinds.STRING if isinstance(values, Strings) else values.dtype.name
        return Pooled(tf.TensorSpec(values.shape[1:], dtype), table)
    from dataset_serialization._arrow import importing, sources

    column = of_imported(importing.read(sources.open_column(leaf, name), tempfile.TemporaryFile))
    return Pooled(column.element_spec[name], column.table, {(): column.as_keys[name]})


def _needs_no_conversion(leaf: Any) -> bool:
    """Returns whether a leaf is a plain NumPy array of numbers or text, which a `Table` holds as it is."""
    if not isinstance(leaf, np.ndarray) or np.ma.isMaskedArray(leaf):
        return False
    return leaf.dtype.kind in "SU" or leaf.dtype.name in leaf_kinds.RAW_DTYPES
