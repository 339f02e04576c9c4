"""Splitting a pooled dataset by key, through a temporary table that sorts its elements on disk."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._progress import progress
from dataset_serialization._store import arguments, rows
from dataset_serialization._store.connection import Connection
from dataset_serialization._tensorflow import datasets, specs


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
    form = rows.for_spec(pooled.element_spec)
    # With no name, SQLite makes a temporary file that goes away even if the process is killed.
    with contextlib.closing(Connection("", "SQLite's temporary folder", timeout=0)) as spill:
        spill.run("PRAGMA journal_mode = OFF")
        spill.run("BEGIN")
        spill.run("CREATE TABLE elements (key BLOB, row BLOB)")
        with progress("Partitioning elements", total if total >= 0 else None) as advance:
            for keys, batch in _keyed_batches(pooled, key_fn, form):
                for key, row in zip(keys, form.rows(batch), strict=True):
                    spill.run("INSERT INTO elements VALUES (?, ?)", _encode_key(key), row)
                advance(len(keys))
        spill.run("CREATE INDEX elements_by_key ON elements (key)")
        with contextlib.closing(_clients(spill, form)) as clients:
            yield ((key, datasets.with_spec(flat, pooled.element_spec)) for key, flat in clients)


def _keyed_batches(pooled: tf.data.Dataset, key_fn: Callable[..., Any], form: rows.Form) -> Iterator[tuple[Any, Any]]:
    """Yields some keys, and the arrays that `form` makes their rows from."""

    def key_of(flat: tuple[tf.Tensor, ...]) -> Any:
        element = specs.from_tensor_list(pooled.element_spec, list(flat))
        return key_fn(*element) if type(element) is tuple else key_fn(element)

    @tf.autograph.experimental.do_not_convert
    def traced(*flat: tf.Tensor) -> tuple[tf.Tensor, Any]:
        key = key_of(flat)
        if not tf.is_tensor(key):  # It may be the text of a symbolic tensor, and so the same for every element.
            raise TypeError("key_fn computes in Python.")
        return key, form.batchable(flat)

    def eager(flat: tuple[tf.Tensor, ...]) -> tuple[Any, Any]:
        return [key_of(flat)], [tf.expand_dims(tensor, 0).numpy() for tensor in form.batchable(flat)]

    with datasets.without_debug_mode():
        elements = datasets.with_spec(pooled, tuple(specs.flat_tensor_specs(pooled.element_spec)))
        try:
            batches = elements.map(traced).batch(form.batch_size)
        except Exception:  # If key_fn is at fault, the eager call raises its error again.
            return map(eager, elements)
    return batches.as_numpy_iterator()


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


def _clients(spill: Connection, form: rows.Form) -> Generator[tuple[str, tf.data.Dataset], None, None]:
    with progress("Writing clients", spill.value("SELECT count(DISTINCT key) FROM elements")) as advance:
        key = spill.value("SELECT min(key) FROM elements")
        while key is not None:
            query = "SELECT row FROM elements WHERE key = ? ORDER BY rowid"
            yield arguments.decode(key), form.dataset([row for (row,) in spill.run(query, key)])
            advance(1)
            key = spill.value("SELECT min(key) FROM elements WHERE key > ?", key)
