"""Turns what `add_partitioned` is given into one table."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.ir.pipeline import Library, Pipeline
from dataset_serialization._graph.read import binding
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Column, Stacked, Table
from dataset_serialization._store.datasets import decoding, encoding
from dataset_serialization._store.partitioning import frames
from dataset_serialization._structure import containers
from dataset_serialization._tensorflow import datasets, specs


@dataclasses.dataclass(frozen=True)
class Pooled:
    """The examples of all clients, before they are partitioned.

    Attributes:
        element_spec: that of one example.
        table: the examples.
        times: the arrays of dates and durations as they were given, by the position of their column.
    """

    element_spec: Any
    table: Table
    times: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def column_of(self, field: "Field") -> int:
        """Returns the position of the field's first column in the table."""
        before = arrays.leaves_of(tuple(containers.children(self.element_spec)[1][: field.position]))
        return len(leaf_kinds.fields(before))

    def without(self, field: "Field") -> "Pooled":
        """Returns the examples without a field. A class with named fields becomes an `OrderedDict`."""
        spec = self.element_spec
        names, children = containers.children(spec)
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


def of_arrays(nest: Any) -> Pooled:
    """Returns the examples in a nest of arrays, tensors or DataFrames, whose first axis counts them."""
    nest = _with_columns(nest)
    leaves = specs.flatten(nest)
    if not leaves or not all(map(_is_array, leaves)):
        found = next((type(leaf).__name__ for leaf in leaves if not _is_array(leaf)), "nothing")
        raise TypeError(f"pooled must be a tf.data.Dataset, a nest of arrays or a DataFrame, but it holds {found}.")
    names = list(_names(nest, ""))
    is_tensor = [tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable) for leaf in leaves]
    given = [
        leaf if own else frames.to_array(leaf, name) for leaf, name, own in zip(leaves, names, is_tensor, strict=True)
    ]
    lengths = {name: array.shape[0] if len(array.shape) else None for name, array in zip(names, given, strict=True)}
    if len(set(lengths.values())) > 1 or None in lengths.values():
        raise ValueError(f"The arrays of pooled must have one length, but have {lengths}.")
    parts = [
        _of_tensor(array) if own else _of_array(array, name)
        for array, name, own in zip(given, names, is_tensor, strict=True)
    ]
    columns: list[Column] = []
    times = {}
    for array, (_, own_columns) in zip(given, parts, strict=True):
        if isinstance(array, np.ndarray) and array.dtype.kind in "mM":
            times[len(columns)] = array
        columns += own_columns
    return Pooled(specs.pack_sequence_as(nest, [spec for spec, _ in parts]), Table(given[0].shape[0], columns), times)


def _with_columns(nest: Any) -> Any:
    """Returns the nest with each DataFrame replaced by a dict of its columns."""
    if frames.is_pandas(nest, "DataFrame"):
        return frames.columns_of(nest)
    if not specs.is_nested(nest):
        return nest
    leaves = specs.flatten(nest)
    return specs.pack_sequence_as(
        nest, [frames.columns_of(x) if frames.is_pandas(x, "DataFrame") else x for x in leaves]
    )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (list, range)) or tf.is_tensor(leaf) or hasattr(leaf, "__array__")


def _names(nest: Any, path: str) -> Iterator[str]:
    """Yields a name for each leaf, such as `pooled['x']`, for messages."""
    if not specs.is_nested(nest):
        yield f"pooled{path}"
        return
    names, children = containers.children(nest)
    for name, child in zip(names or range(len(children)), children, strict=True):
        yield from _names(child, f"{path}[{name!r}]")


def _of_array(array: np.ndarray, name: str) -> tuple[tf.TypeSpec, list[Column]]:
    """Returns the spec of one row of a NumPy array, and the array's columns."""
    column = frames.to_column(array, name)
    dtype = "string" if isinstance(column.values, Strings) else column.values.dtype.name
    if dtype != "string" and dtype not in leaf_kinds.RAW_DTYPES:
        raise TypeError(f"{name} has the dtype {array.dtype}, which TensorFlow lacks. Convert it first.")
    return tf.TensorSpec(column.values.shape[1:] if isinstance(column, Stacked) else [None], dtype), [column]


def _of_tensor(tensor: Any) -> tuple[tf.TypeSpec, list[Column]]:
    """Returns the spec of one row of a dense, ragged or sparse tensor, and the tensor's columns."""
    pooled = of_dataset(datasets.Dataset.from_tensor_slices(tensor))
    return pooled.element_spec, list(pooled.table.columns)
