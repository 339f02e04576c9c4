"""Runs many clients through one iterator, which loads each client when it gets there."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._io import memory
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._tensorflow import datasets, runtime, specs, tensors, variants

Flat = tuple[tf.TensorSpec, ...]
Clients = Callable[[], Iterator[tuple[int, tf.data.Dataset]]]

_NUMBER = tf.TensorSpec([], tf.int64)
_plain = tf.autograph.experimental.do_not_convert
# TensorFlow never frees a generator that it was given. So it has one, which looks up the clients by a number.
_clients_by_key: dict[int, Clients] = {}
_numbers = itertools.count()


def joined(
    source: ClientSource, entries: Iterable[Entry], loader: Loader, element_spec: Any, total: int | None
) -> tf.data.Dataset:
    """Returns the clients' elements as one dataset. `total` is their number, where it is known."""
    variant = _variant(source, entries, loader, element_spec, None)
    elements: tf.data.Dataset = datasets.VariantDataset(variant, element_spec)
    return elements if total is None else elements.apply(tf.data.experimental.assert_cardinality(total))


def numbered(
    source: ClientSource, entries: Iterable[Entry], loader: Loader, element_spec: Any, seeds: Mapping[str, int]
) -> tf.data.Dataset:
    """Returns one dataset of (the client's position, element), with each client loaded under its seed."""
    return datasets.VariantDataset(_variant(source, entries, loader, element_spec, seeds), (_NUMBER, element_spec))


def _variant(
    source: ClientSource, entries: Iterable[Entry], loader: Loader, element_spec: Any, seeds: Mapping[str, int] | None
) -> tf.Tensor:
    """Returns the variant tensor of the clients in turn. With `seeds`, each element comes with a position."""
    state, flat = source.state(), tuple(specs.flat_tensor_specs(element_spec))

    def load_each() -> Iterator[tuple[int, tf.data.Dataset]]:
        # A store of its own, since a dataset outlives the one that it came from.
        with contextlib.closing(opening.reopen(state)) as own:
            for position, (entry, form) in enumerate(own.fetch_each(entries)):
                seed = None if seeds is None else seeds[entry.client_id]
                yield (
                    position,
                    datasets.VariantDataset(_client_variant(loader, entry.client_id, form, seed, flat), flat),
                )

    with runtime.on_host():
        return runtime.call(_chain(flat, seeds is not None), _register_clients(load_each))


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


def _client_variant(loader: Loader, client_id: str, form: Stored, seed: int | None, flat: Flat) -> tf.Tensor:
    """Returns one client's variant. A client that cannot use a template gets an iterator of its own.

    The outer iterator would otherwise keep every client's functions alive, with their state.
    """
    with arguments.naming(client_id):
        client = decoding.decode(form)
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
