"""Counts the values of one field in each client, for `counts(by=...)` and `inspect --by`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._options import DEFAULT_MAX_ELEMENTS
from dataset_serialization._store.core import arguments, labels
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.datasets import decoding
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._tensorflow import specs


def count(clients: Selection, loader: Loader, element_spec: Any, by: str | int) -> Iterator[tuple[str, labels.Counts]]:
    """Yields each client's id and counts. A client that is more than its rows is run, under the loader's policy."""
    flat = specs.flatten(element_spec)
    position = labels.find(specs.pack_sequence_as(element_spec, labels.slots(len(flat))), by)
    labels.check_is_label(by, arrays.leaves_of(flat[position]))
    leaves_before = arrays.leaves_of(tuple(flat[:position]))
    for (client_id, _, _), form in clients.source.fetch_each(clients.entries()):
        with arguments.naming(client_id):
            client = decoding.decode(form)
            # The reader's own containers may have their fields in another order than the table has.
            table = loader.plain_rows(client_id, client) if loader.own_spec is None else None
            if table is None:
                counts = labels.of_arrays(_values(loader.dataset(client_id, client, None), position))
            else:
                counts = labels.of_table(table, leaves_before)
        yield client_id, counts


def _values(dataset: tf.data.Dataset, position: int) -> Iterator[np.ndarray]:
    """Yields one leaf of each element."""
    if dataset.cardinality() != tf.data.INFINITE_CARDINALITY:
        is_known, seen = dataset.cardinality() >= 0, 0
        for element in dataset if is_known else dataset.take(DEFAULT_MAX_ELEMENTS):
            seen += 1
            yield _as_array(specs.flatten(element)[position])
        if is_known or seen < DEFAULT_MAX_ELEMENTS:
            return
    raise ValueError("It is endless, so its labels cannot be counted.")


def _as_array(tensor: tf.Tensor) -> np.ndarray:
    # NumPy's own dtype for one string would drop the NULs at its end.
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
