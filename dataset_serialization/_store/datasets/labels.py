"""Counts the values of one field in each client, for `inspect --by`."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._options import DEFAULT_MAX_ELEMENTS, Policy
from dataset_serialization._progress import progress
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.strings import Strings
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._structure import codec, containers
from dataset_serialization._tensorflow import specs

_MOST_CLASSES = 100_000


def distribution(source: ClientSource, field: str, policy: Policy) -> dict[str, Any]:
    """Returns the `classes` in order, and for each of the `clients` how many examples it has of each."""
    document = source.spec_document()
    if document is None:
        raise ValueError("The store has no clients, so it has no fields.")
    leaves = dict(_named_leaves(codec.decode(document, stand_ins=True), ""))
    position = _position_of(field, leaves)
    column = len(leaf_kinds.fields(arrays.leaves_of(tuple(leaves.values())[:position])))
    found: dict[str, dict[str, int]] = {}
    classes: set[Any] = set()
    with progress("Counting labels", source.count()) as advance:
        for entry, client in source.fetch_each(source.scan()):
            counts = collections.Counter(_values(entry.client_id, client, position, column, policy))
            classes.update(counts)
            if len(classes) > _MOST_CLASSES:
                raise ValueError(f"{field!r} has more than {_MOST_CLASSES:,} values, so it is no label.")
            found[entry.client_id] = {_text(value): counts[value] for value in sorted(counts)}
            advance(1)
    return {"classes": list(map(_text, sorted(classes))), "clients": found}


def _named_leaves(spec: Any, path: str) -> Iterator[tuple[str, tf.TypeSpec]]:
    """Yields each leaf of a spec with its dotted path, in tf.data's flat order."""
    if not specs.is_nested(spec):
        yield path.removeprefix("."), spec
        return
    names, children = containers.children(spec)
    for name, child in zip(names or range(len(children)), children, strict=True):
        yield from _named_leaves(child, f"{path}.{name}")


def _position_of(field: str, leaves: dict[str, tf.TypeSpec]) -> int:
    """Returns the field's position among the leaves, or raises `ValueError` if it cannot be a label."""
    if field not in leaves:
        raise ValueError(f"The elements have no field {field!r}. They have {', '.join(map(repr, leaves))}.")
    spec = leaves[field]
    # The last two are batches of labels.
    if not isinstance(spec, tf.TensorSpec) or spec.shape not in ([], [1], [None], [None, 1]) or spec.dtype.is_complex:
        raise ValueError(f"{field!r} is no label: it does not hold one number or string for each example.")
    return list(leaves).index(field)


def _values(client_id: str, form: Stored, position: int, column: int, policy: Policy) -> Iterator[Any]:
    """Returns the client's labels. A client that is more than its rows is run, under the policy."""
    if isinstance(client := decoding.decode(form), decoding.RowsClient):
        with arguments.naming(client_id):
            labels: Any = client.table().columns[column]
        values = labels.values
        return _listed(values.to_numpy() if isinstance(values, Strings) else values)
    dataset = Loader(policy, stand_ins=True).load(client_id, form)
    if dataset.cardinality() != tf.data.INFINITE_CARDINALITY:
        with arguments.naming(client_id):
            batches = [specs.flatten(element)[position].numpy() for element in dataset.take(DEFAULT_MAX_ELEMENTS)]
        if len(batches) < DEFAULT_MAX_ELEMENTS:
            return itertools.chain.from_iterable(_listed(np.asarray(batch, object)) for batch in batches)
    raise ValueError(f"Client {client_id!r} is endless, so its labels cannot be counted.")


def _listed(values: np.ndarray) -> Iterator[Any]:
    return (value if value == value else math.nan for value in values.ravel().tolist())  # Every NaN is one class.


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
