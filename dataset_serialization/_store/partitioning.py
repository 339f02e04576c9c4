"""Splitting a pooled dataset by key, through a temporary table that sorts its elements on disk."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._files import CHUNK_BYTES
from dataset_serialization._progress import progress
from dataset_serialization._store import arguments
from dataset_serialization._store.connection import Connection
from dataset_serialization._tensorflow import datasets, specs

_LARGEST_BATCH = 1024
_BATCH_OF_UNKNOWN_SIZES = 32
_unconverted = tf.autograph.experimental.do_not_convert


@contextlib.contextmanager
def partition(pooled: tf.data.Dataset, key_fn: Callable[..., Any]) -> Iterator[Iterator[tuple[str, tf.data.Dataset]]]:
    """Reads `pooled` once, and yields an iterator of each key with its elements."""
    datasets.check_is_dataset(pooled)
    if not callable(key_fn):
        raise TypeError(f"key_fn must be a function from an element to an id, not {type(key_fn).__name__}.")
    if any(isinstance(leaf, tf.data.DatasetSpec) for leaf in specs.flatten(pooled.element_spec)):
        raise TypeError("Elements that hold datasets cannot be partitioned. Batch or flatten the inner datasets first.")
    total = int(pooled.cardinality())
    if total == tf.data.INFINITE_CARDINALITY:
        raise ValueError("An infinite dataset cannot be partitioned. Limit it with take(), or leave out repeat().")
    rows = _Rows(pooled.element_spec)
    # With no name, SQLite makes a temporary file that goes away even if the process is killed.
    with contextlib.closing(Connection("", "SQLite's temporary folder", timeout=0)) as spill:
        spill.run("PRAGMA journal_mode = OFF")
        spill.run("BEGIN")
        spill.run("CREATE TABLE elements (key BLOB, row BLOB)")
        with progress("Partitioning elements", total if total >= 0 else None) as advance:
            for key, row in _keyed_rows(pooled, key_fn, rows):
                spill.run("INSERT INTO elements VALUES (?, ?)", _encode_key(key), row)
                advance(1)
        spill.run("CREATE INDEX elements_by_key ON elements (key)")
        with contextlib.closing(_clients(spill, rows)) as clients:
            yield clients


class _Rows:
    """Turns an element into one string, and many such strings into a dataset."""

    def __init__(self, element_spec: Any) -> None:
        self._spec = element_spec
        self._flat = tuple(specs.flat_tensor_specs(element_spec))
        self._stacks = all(spec.shape.is_fully_defined() and spec.dtype != tf.variant for spec in self._flat)
        strings = [tf.TensorSpec([None], tf.string)]
        self._stack = tf.function(
            lambda rows: tf.map_fn(self._parse, rows, fn_output_signature=self._flat), strings, autograph=False
        )

    def batch_size(self) -> int:
        if not self._stacks or any(spec.dtype == tf.string for spec in self._flat):
            return _BATCH_OF_UNKNOWN_SIZES
        size = sum(spec.shape.num_elements() * spec.dtype.size for spec in self._flat)
        return min(CHUNK_BYTES // (size + 1) + 1, _LARGEST_BATCH)

    def flatten(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return datasets.with_spec(dataset, self._flat)

    def element(self, flat: tuple[tf.Tensor, ...]) -> Any:
        return specs.from_tensor_list(self._spec, list(flat))

    def encode(self, flat: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return tf.io.serialize_tensor(tf.convert_to_tensor(list(map(tf.io.serialize_tensor, flat)), tf.string))

    def dataset(self, rows: list[bytes]) -> tf.data.Dataset:
        """Elements of one shape become plain arrays, which take the least room and read fastest."""
        strings = tf.constant(rows, tf.string)
        if self._stacks:
            flat = tf.data.Dataset.from_tensor_slices(self._stack(strings))
        else:
            with datasets.without_debug_mode():
                flat = tf.data.Dataset.from_tensor_slices(strings).map(_unconverted(lambda row: self._parse(row)))
        return datasets.with_spec(flat, self._spec)

    def _parse(self, row: tf.Tensor) -> tuple[tf.Tensor, ...]:
        parts = tf.unstack(tf.io.parse_tensor(row, tf.string), len(self._flat))
        pairs = zip(parts, self._flat, strict=True)
        return tuple(tf.ensure_shape(tf.io.parse_tensor(part, spec.dtype), spec.shape) for part, spec in pairs)


def _keyed_rows(pooled: tf.data.Dataset, key_fn: Callable[..., Any], rows: _Rows) -> Iterator[tuple[Any, bytes]]:
    def key_of(flat: tuple[tf.Tensor, ...]) -> Any:
        element = rows.element(flat)
        return key_fn(*element) if type(element) is tuple else key_fn(element)

    def traced(*flat: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        key = key_of(flat)
        if not tf.is_tensor(key):  # It may be the text of a symbolic tensor, and so the same for every element.
            raise TypeError("key_fn computes in Python.")
        return key, rows.encode(flat)

    with datasets.without_debug_mode():
        elements = rows.flatten(pooled)
        try:
            keyed = elements.map(_unconverted(traced)).batch(rows.batch_size())
        except Exception:  # If key_fn is at fault, the eager call raises its error again.
            keyed = None
    if keyed is None:
        return ((key_of(flat), rows.encode(flat).numpy()) for flat in elements)
    return itertools.chain.from_iterable(zip(*batch, strict=True) for batch in keyed.as_numpy_iterator())


def _encode_key(key: Any) -> bytes:
    value = key.numpy() if isinstance(key, tf.Tensor) else key
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return b"%d" % int(value)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise ValueError(f"key_fn returned {value!r:.100}, which is not UTF-8 text, so it is no id.") from None
    if not isinstance(value, str):
        raise TypeError(f"key_fn must return one string or integer for each element, not {value!r:.100}.")
    return arguments.encode(value)


def _clients(spill: Connection, rows: _Rows) -> Generator[tuple[str, tf.data.Dataset], None, None]:
    with progress("Writing clients", spill.value("SELECT count(DISTINCT key) FROM elements")) as advance:
        key = spill.value("SELECT min(key) FROM elements")
        while key is not None:
            query = "SELECT row FROM elements WHERE key = ? ORDER BY rowid"
            yield arguments.decode(key), rows.dataset([row for (row,) in spill.run(query, key)])
            advance(1)
            key = spill.value("SELECT min(key) FROM elements WHERE key > ?", key)
