"""Runs many clients through one iterator, for `stream` and `pooled`. It loads each client when it gets there."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import arrays
from dataset_serialization._io import memory
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import table as tables
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, splits
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.splits import Split
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding
from dataset_serialization._store.datasets.decoding import Client, RowsClient
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._tensorflow import datasets, runtime, specs, tensors, variants

Flat = tuple[tf.TensorSpec, ...]
Clients = Callable[[], Iterator[tuple[int, tf.data.Dataset]]]
Fetched = Iterable[tuple[Entry, Stored]]

_BLOCK_BYTES, _BLOCK_CLIENTS = 2**22, 1000
_KEPT_BYTES = 2**27
_NUMBER = tf.TensorSpec([], tf.int64)
_plain = tf.autograph.experimental.do_not_convert
# TensorFlow never frees a generator that it was given. So it has one, which looks up the clients by a number.
_clients_by_key: dict[int, Clients] = {}
_numbers = itertools.count()


class Pooler:
    """Makes a view's `pooled` dataset. Evaluation asks for that every round, so a small one stays in memory."""

    def __init__(self) -> None:
        self._last: tuple[bytes, tf.data.Dataset | None] = b"", None  # With the digest of its clients' versions.

    def pooled(self, clients: Selection, loader: Loader, element_spec: Any) -> tf.data.Dataset:
        """Returns the clients' elements as one dataset."""
        entries, sides = clients.entries(), [step for step in loader.steps if isinstance(step, Split)]
        if loader.last_preprocessing:
            return _joined(clients.source, entries, loader, element_spec)
        versions, total = hashlib.sha256(), 0
        for client_id, key, facts in entries:
            if facts.cardinality < 0:
                return _joined(clients.source, entries, loader, element_spec)
            versions.update(repr((client_id, key)).encode())
            total += splits.size_after(sides, facts.cardinality)
        if tf.executing_eagerly() and total * _least_bytes(element_spec) <= _KEPT_BYTES:
            digest, kept = self._last
            if digest != versions.digest():
                self._last = b"", None  # So that memory never holds two.
                self._last = versions.digest(), (kept := _in_memory(clients.source, entries, loader))
            if kept is not None:
                return kept
        streamed = _joined(clients.source, entries, loader, element_spec)
        return streamed.apply(tf.data.experimental.assert_cardinality(total))


def _least_bytes(element_spec: Any) -> int:
    """Returns the size of the part of an element whose size is fixed."""
    dense = (spec for spec in specs.flatten(element_spec) if isinstance(spec, tf.TensorSpec))
    return sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in dense)


def _in_memory(source: ClientSource, entries: Iterable[Entry], loader: Loader) -> tf.data.Dataset | None:
    """Returns a dataset that holds the clients' elements, or None unless they are few enough and all plain rows."""
    blocks, size = [], 0
    # A client that cannot be read is left to the pass that reaches it, as it is in a large store.
    with contextlib.suppress(SerializationError, RuntimeError, OSError):
        for _, client, is_block in _in_blocks(loader, source.fetch_each(entries)):
            if not is_block or (size := size + client.table().nbytes) > _KEPT_BYTES:
                return None
            blocks.append(client)
        if len({block.format for block in blocks}) == 1:
            whole = RowsClient.of_tables(blocks[0].format, [block.table() for block in blocks])
            return dataclasses.replace(loader, steps=()).dataset("", whole, None)
    return None


def _joined(source: ClientSource, entries: Iterable[Entry], loader: Loader, element_spec: Any) -> tf.data.Dataset:
    """Returns a dataset that reads the clients as a pass reaches them."""
    flat, leaves = tuple(specs.flat_tensor_specs(element_spec)), arrays.leaves_of(element_spec)
    are_fixed = bool(leaves) and all(leaf.kind == leaf_kinds.DENSE and leaf.is_fixed for leaf in leaves)
    if are_fixed and loader.last_preprocessing is None and loader.own_spec is None:
        # Taking batches apart costs each element half of what a `flat_map` does.
        batched = tuple(variants.batched(flat))
        batches = _in_turn(source, entries, functools.partial(_as_batches, loader, flat), batched, is_numbered=False)
        with runtime.on_host():
            variant = tf.raw_ops.UnbatchDataset(input_dataset=batches, **variants.structure(flat))
    else:
        variant = _in_turn(source, entries, functools.partial(_as_elements, loader, flat), flat, is_numbered=False)
    return datasets.VariantDataset(variant, element_spec)


def numbered(
    source: ClientSource, entries: Iterable[Entry], loader: Loader, element_spec: Any, seeds: Mapping[str, int]
) -> tf.data.Dataset:
    """Returns one dataset of (the client's position, element), with each client loaded under its seed."""
    flat = tuple(specs.flat_tensor_specs(element_spec))

    def under_seeds(clients: Fetched) -> Iterator[tf.Tensor]:
        for (client_id, _, _), form in clients:
            yield _client_variant(loader, client_id, _decoded(client_id, form), seeds[client_id], flat)

    variant = _in_turn(source, entries, under_seeds, flat, is_numbered=True)
    return datasets.VariantDataset(variant, (_NUMBER, element_spec))


def _in_turn(
    source: ClientSource,
    entries: Iterable[Entry],
    to_variants: Callable[[Fetched], Iterator[tf.Tensor]],
    flat: Flat,
    is_numbered: bool,
) -> tf.Tensor:
    """Returns the variant tensor of a dataset that chains those that `to_variants` makes of the clients."""
    state = source.state()

    def load_each() -> Iterator[tuple[int, tf.data.Dataset]]:
        # A store of its own, since a dataset outlives the one that it came from.
        with contextlib.closing(opening.reopen(state)) as own:
            for position, variant in enumerate(to_variants(own.fetch_each(entries))):
                yield position, datasets.VariantDataset(variant, flat)

    with runtime.on_host():
        return runtime.call(_chain(flat, is_numbered), _register_clients(load_each))


def _as_elements(loader: Loader, flat: Flat, clients: Fetched) -> Iterator[tf.Tensor]:
    """Yields a variant for each block of rows and each other client."""
    after_splits = dataclasses.replace(loader, steps=())
    for client_id, client, is_block in _in_blocks(loader, clients):
        yield _client_variant(after_splits if is_block else loader, client_id, client, None, flat)


def _as_batches(loader: Loader, flat: Flat, clients: Fetched) -> Iterator[tf.Tensor]:
    """Yields variants of batches: one batch for each block of rows, and one for each element of another client."""
    shapes = [spec.shape for spec in variants.batched(flat)]
    for client_id, client, is_block in _in_blocks(loader, clients):
        with runtime.on_host():
            if is_block:
                columns = zip(tables.describe(client.table())[1], flat, strict=True)
                values = [arrays.to_tensor(array, spec.dtype) for array, spec in columns]
                variant = tf.raw_ops.TensorDataset(components=values, output_shapes=shapes)
            else:
                elements = datasets.VariantDataset(_client_variant(loader, client_id, client, None, flat), flat)
                variant = datasets.variant_of(elements.batch(1))
        yield variant


def _in_blocks(loader: Loader, clients: Fetched) -> Iterator[tuple[str, Any, bool]]:
    """Joins neighbours that are plain rows, after their splits, since each dataset takes a millisecond to start.

    It yields an id, a client, and whether that is such a block. Any other client comes as it is stored.
    """
    for _, sharing_a_graph in itertools.groupby(clients, lambda pair: pair[1].graph):
        waiting, size = [], 0
        for (client_id, _, _), form in sharing_a_graph:
            with arguments.naming(client_id):
                client: Any = decoding.decode(form)
                table = loader.plain_rows(client_id, client)
            if table is None:
                yield client_id, client, False
            elif table.count:
                waiting.append(table)
                size += len(form.data)
            if size >= _BLOCK_BYTES or len(waiting) == _BLOCK_CLIENTS:
                yield client_id, RowsClient.of_tables(client.format, waiting), True
                waiting, size = [], 0
        if waiting:
            yield client_id, RowsClient.of_tables(client.format, waiting), True


def _decoded(client_id: str, form: Stored) -> Client:
    with arguments.naming(client_id):
        return decoding.decode(form)


def _register_clients(clients: Clients) -> tf.Tensor:
    """Registers the clients, and returns a tensor with their key. They are forgotten when it is freed."""
    number, buffer = next(_numbers), memory.aligned_buffer(8)
    buffer.view(np.int64)[0] = number
    _clients_by_key[number] = clients
    weakref.finalize(buffer.base, _clients_by_key.pop, number)
    return tensors.adopt(buffer, tf.int64, [1])


def _registered_clients(key: np.ndarray) -> Iterator[tuple[int, tf.data.Dataset]]:
    """Starts a pass over the clients that were registered under the key."""
    return _clients_by_key[int(key[0])]()


@functools.lru_cache(maxsize=16)
def _chain(flat: Flat, is_numbered: bool) -> Any:
    """Returns a function from a key to the dataset of those clients' elements."""

    @_plain
    def elements(position: tf.Tensor, client: tf.data.Dataset) -> tf.data.Dataset:
        if not is_numbered:
            return client
        return datasets.Dataset.zip((datasets.Dataset.from_tensors(position).repeat(), client))

    def chain(key: tf.Tensor) -> tf.Tensor:
        signature = _NUMBER, tf.data.DatasetSpec(flat)
        clients = datasets.Dataset.from_generator(_registered_clients, output_signature=signature, args=[key])
        variant = datasets.variant_of(clients.flat_map(elements))
        # The optimizer cannot see the clients, and the tuner takes a third of the time.
        return variants.with_options(variant, variants.unoptimized()) if is_numbered else variant

    with datasets.without_debug_mode():
        return tf.function(chain, autograph=False).get_concrete_function(tf.TensorSpec([1], tf.int64))


def _client_variant(loader: Loader, client_id: str, client: Client, seed: int | None, flat: Flat) -> tf.Tensor:
    """Returns one client's variant. A client that cannot use a template gets an iterator of its own.

    The outer iterator would otherwise keep every client's functions alive, with their state.
    """
    with arguments.naming(client_id):
        if (variant := loader.template_variant(client_id, client, seed)) is not None:
            return variant
        iterator = variants.new_iterator(datasets.variant_of(loader.dataset(client_id, client, seed)), flat)
    return runtime.call(_rest_of_iterator(flat), iterator)


@functools.lru_cache(maxsize=16)
def _rest_of_iterator(flat: Flat) -> Any:
    """Returns a function from an iterator to the dataset of what it has yet to give."""
    declared = variants.structure(flat)

    def rest(iterator: tf.Tensor) -> tf.Tensor:
        steps = datasets.Dataset.range(2**62)
        pulled = steps.map(_plain(lambda _: tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **declared)))
        found = pulled.take_while(_plain(lambda held: tf.raw_ops.OptionalHasValue(optional=held)))
        elements = found.map(_plain(lambda held: tuple(tf.raw_ops.OptionalGetValue(optional=held, **declared))))
        return datasets.variant_of(elements)

    with datasets.without_debug_mode():
        return tf.function(rest, autograph=False).get_concrete_function(tf.TensorSpec([], tf.resource))
