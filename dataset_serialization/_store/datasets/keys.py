"""Reads the key or the label of each pooled element, from a field or from a function."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._misuse import full_name
from dataset_serialization._progress import progress
from dataset_serialization._rows.strings import Strings
from dataset_serialization._rows.table import Stacked
from dataset_serialization._store.datasets import pooled
from dataset_serialization._store.datasets.pooled import Field, Pooled
from dataset_serialization._structure import containers
from dataset_serialization._tensorflow import datasets, specs, variants

_TENSOR_AS_TEXT = re.compile(r"tf\.Tensor(\(.*, |: )shape=\(", re.DOTALL)
_AT_ONCE = 2**14
_NUMBERS_AT_ONCE = 2**20  # Python handles each distinct key once for each such batch.


class Reader:
    """Reads one key or label from each element. It checks what it can when it is made, before any element is read.

    Attributes:
        what: the argument's name, for messages.
        field: set where a field is named, or the function only picks one.
    """

    def __init__(self, element_spec: Any, given: Any, what: str) -> None:
        self.what, self._spec = what, element_spec
        self.field: Field | None = None
        self._function: Callable[..., Any] = given
        self._traced: Any = None
        if callable(given):
            self._trace()
        elif isinstance(given, (str, bytes, int, np.integer)):
            self.field = pooled.find_field(element_spec, given, what)
        else:
            raise TypeError(f"{what} must be a function, a field's name or a partitioner, not {full_name(given)}.")

    def read(self, examples: Pooled) -> tuple[list[Any], np.ndarray]:
        """Returns the distinct values in order, and each element's rank among them. Text is `bytes`.

        The ranks have the smallest unsigned dtype that holds them, as there is one in memory for every element.
        """
        found: dict[Any, int] = {}
        numbers = np.empty(examples.table.count, np.uint8)  # Of each value, in the order in which they were found.
        start = 0
        with progress(f"Reading {self.what}", len(numbers)) as advance:
            for batch in self._batches(examples):
                distinct, positions = _distinct(batch)
                self._refuse_missing(distinct, positions, start)
                known = np.array([found.setdefault(value, len(found)) for value in distinct], np.int64)
                numbers = numbers.astype(np.min_scalar_type(len(found)), copy=False)
                numbers[start : start + len(positions)] = known[positions]
                start += len(positions)
                advance(len(positions))
                examples.table.forget_pages()
        in_order = sorted(found, key=lambda value: (isinstance(value, bytes), value))
        return in_order, renumbered(numbers, np.argsort([found[value] for value in in_order]))

    def _refuse_missing(self, distinct: list[Any], positions: np.ndarray, first_row: int) -> None:
        """Raises `ValueError` if a batch has a NaN. `distinct` and `positions` are what `_distinct` returns."""
        for position, value in enumerate(distinct):
            if value != value:
                name = self.what if self.field is None else f"The field {self.field.name!r}"
                row = first_row + int(np.argmax(positions == position))
                raise ValueError(f"{name} has a missing value (NaN) in row {row}. Fill it, or drop those rows.")

    def _call(self, flat: Iterable[tf.Tensor]) -> Any:
        """Calls the user's function on an element's flat tensors, as `Dataset.map` would."""
        element = specs.from_tensor_list(self._spec, list(flat))
        return self._function(*element) if type(element) is tuple else self._function(element)

    def _trace(self) -> None:
        """Traces the function if TensorFlow can, and notes whether it only picks a field."""
        results = []

        @tf.autograph.experimental.do_not_convert
        def note_result(*flat: tf.Tensor) -> tf.Tensor | None:
            result = self._call(flat)
            results.append((result, flat))
            # Anything else may be the text of a symbolic tensor, and so the same for every element.
            return result if isinstance(result, tf.Tensor) else None

        function = tf.function(note_result, autograph=False)
        try:
            traced = function.get_concrete_function(*specs.flat_tensor_specs(self._spec))
        except Exception:  # If the function is at fault, the eager call raises its error again.
            return
        result, flat = results[-1]
        if not isinstance(result, tf.Tensor):
            return
        if not pooled.is_one_value(result.shape, self.what):
            raise pooled.not_one_value(self.what, tf.TensorSpec(result.shape, result.dtype))
        if result.shape.rank is None:
            return
        self._traced = traced
        if specs.is_nested(self._spec):
            names, children = containers.children(self._spec)
            for position in range(len(children)):
                before = len(specs.flat_tensor_specs(tuple(children[:position])))
                if isinstance(children[position], tf.TensorSpec) and flat[before] is result:
                    self.field = Field(position if names is None else names[position], position)

    def _batches(self, examples: Pooled) -> Iterator[Any]:
        """Yields the values in batches: from the column, from the traced function, or from eager calls."""
        if self.field is not None:
            yield from _column_batches(examples, self.field, self.what)
            return
        flat_spec = tuple(specs.flat_tensor_specs(self._spec))
        elements = pooled.to_dataset(examples.table, self._spec, flat_spec)
        if self._traced is not None:
            yield from _mapped(elements, self._traced).batch(_AT_ONCE).as_numpy_iterator()
            return
        values = (_plain(self._call(flat), self.what) for flat in elements)
        while batch := list(itertools.islice(values, _AT_ONCE // 16)):
            yield batch


def renumbered(numbers: np.ndarray, new_numbers: Any) -> np.ndarray:
    """Replaces each number `n` by `new_numbers[n]`, in place, and returns the array."""
    new_numbers = np.asarray(new_numbers, numbers.dtype)
    for start in range(0, len(numbers), _NUMBERS_AT_ONCE):
        part = numbers[start : start + _NUMBERS_AT_ONCE]
        part[:] = new_numbers[part]
    return numbers


def _mapped(elements: tf.data.Dataset, traced: Any) -> tf.data.Dataset:
    """Returns the dataset of the traced function's results."""
    # It runs in one thread where it can, since handing an element to another costs more than most keys.
    spec = tf.TensorSpec.from_tensor(traced.outputs[0])
    keys = tf.raw_ops.MapDataset(
        input_dataset=datasets.variant_of(elements),
        other_arguments=traced.captured_inputs,
        f=traced,
        # One thread cannot run every kind of branch and loop, and those have functions of their own.
        use_inter_op_parallelism=bool(traced.graph.as_graph_def().library.function),
        preserve_cardinality=True,
        **variants.structure([spec]),
    )
    return datasets.VariantDataset(variants.without_lookahead(keys), spec)


def _column_batches(examples: Pooled, field: Field, what: str) -> Iterator[Any]:
    """Yields the values of a field in batches, straight from its column."""
    column = examples.table.columns[examples.column_of(field)]
    if not isinstance(column, Stacked) or not pooled.is_one_value(column.values.shape[1:], what):
        raise pooled.not_one_value(what, "an array")
    step = _AT_ONCE if isinstance(column.values, Strings) else _NUMBERS_AT_ONCE
    for start in range(0, examples.table.count, step):
        values = column.values[start : start + step]
        yield values.to_numpy() if isinstance(values, Strings) else values


def _distinct(batch: Any) -> tuple[list[Any], np.ndarray]:
    """Returns the distinct values of a batch, and each value's position among them."""
    batch = batch.ravel() if isinstance(batch, np.ndarray) else batch
    if isinstance(batch, np.ndarray) and batch.dtype != object:
        values, ranks = np.unique(batch, return_inverse=True)
        return values.tolist(), ranks
    seen: dict[Any, int] = {}
    ranks = np.array([seen.setdefault(value, len(seen)) for value in batch], np.int64)
    return list(seen), ranks


def _plain(result: Any, what: str) -> Any:
    """Returns the result of an eager call as bytes or a Python number."""
    value = result.numpy() if isinstance(result, tf.Tensor) else result
    if isinstance(value, (np.ndarray, np.generic)) and pooled.is_one_value(value.shape, what):
        value = value.item()
    if isinstance(value, str):
        if what == "key_fn" and _TENSOR_AS_TEXT.search(value):
            raise ValueError(
                f"key_fn gave {value!r:.100}, which is how a tensor prints. Return the tensor itself, or take its "
                "value with .numpy() first."
            )
        return value.encode("utf-8", "surrogatepass")
    if not isinstance(value, (bytes, int, float)):
        raise pooled.not_one_value(what, value)
    return value


def to_id(key: Any) -> str:
    """Returns the client id for a key: its text, or an integer's digits."""
    if isinstance(key, bytes):
        try:
            return key.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            raise ValueError(f"key_fn gave {key!r:.100}, which is not UTF-8 text, so it is no id.") from None
    if type(key) is bool or not isinstance(key, int):
        raise TypeError(f"key_fn must give one string or integer for each element, not {key!r:.100}.")
    return str(int(key))


def check_are_classes(labels: list[Any]) -> None:
    """Raises `ValueError` for a label that is a number but not a whole one."""
    for label in labels:
        if isinstance(label, complex) or (isinstance(label, float) and not label.is_integer()):
            raise ValueError(f"label gave {label}, which is not a class. Pass a function that gives a whole number.")
