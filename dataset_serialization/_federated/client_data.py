"""Presents a store or a view as TFF's `ClientData`. Importing this module needs TFF."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._federated import export, sequences
from dataset_serialization._store.datasets.view import ClientView
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import coerce_dataset_elements

_tff = sequences.tensorflow_federated()
_ClientData: Any = _tff.simulation.datasets.ClientData
_Step = Callable[[tf.data.Dataset], tf.data.Dataset]


class Source:
    """Looks up the clients of a store by id.

    An id with a known value is read from the store. A symbolic id, in a graph, is read from a copy: see `export`.
    """

    def __init__(self, store: ClientView) -> None:
        self._store = store._reopened()
        self.client_ids = list(self._store)
        self.element_spec = self._store.element_spec
        if not self.client_ids:
            raise ValueError(f"A ClientData needs at least one client, but {store!r} has none.")

    def by_known_id(self, client_id: str) -> tf.data.Dataset:
        """Returns the dataset of the client whose id is a Python string."""
        try:
            return self._store[client_id]
        except KeyError:  # TFF's own classes raise ValueError.
            raise ValueError(f"{client_id!r} is not a client of this ClientData. See its client_ids.") from None

    @tf.autograph.experimental.do_not_convert
    def by_any_id(self, client_id: Any) -> tf.data.Dataset:
        """Returns the dataset of the client whose id is a string, an eager tensor or a symbolic tensor."""
        if tf.executing_eagerly():
            known = client_id if isinstance(client_id, str) else tf.convert_to_tensor(client_id, tf.string).numpy()
            return self.by_known_id(tf.compat.as_text(known))
        path, stored_spec = self.exported
        return coerce_dataset_elements(export.dataset_for(path, client_id, stored_spec), self.element_spec)

    @functools.cached_property
    def exported(self) -> tuple[str, Any]:
        """The path of the export, which the first use writes, and the spec of the elements in it."""
        clients, loader = self._store._clients, self._store._loader
        last = loader.last_preprocessing
        exported_spec = last.element_spec if last else codec.decode(clients.source.spec_document(), stand_ins=True)
        return export.export(clients, loader), exported_spec

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self._store,)  # The export belongs to this process.


@tf.autograph.experimental.do_not_convert
def _unswappable(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset in containers whose values TFF cannot swap. See `sequences.unswappable_spec`."""
    safe_spec = sequences.unswappable_spec(dataset.element_spec)
    return dataset if safe_spec is dataset.element_spec else coerce_dataset_elements(dataset, safe_spec)


class StoreClientData(_ClientData):
    """A `ClientData` that reads from a `Source`, and applies the functions given to `preprocess`, its steps.

    The steps see the store's own containers. The results hold no namedtuple whose values TFF would swap.
    """

    def __init__(self, source: Source, steps: tuple[_Step, ...] = ()) -> None:
        self._source = source
        self._steps = steps
        example = self.create_tf_dataset_for_client(source.client_ids[0]) if steps else source
        self._element_spec = sequences.unswappable_spec(example.element_spec)

    @property
    def client_ids(self) -> list[str]:
        return self._source.client_ids

    @property
    def element_type_structure(self) -> Any:
        return self._element_spec

    @property
    def serializable_dataset_fn(self) -> Callable[[Any], tf.data.Dataset]:
        return self._by_any_id

    @functools.cached_property
    def dataset_computation(self) -> Any:
        """Returns the computation from an id to its dataset, in which all named fields are an `OrderedDict`."""

        def dataset_computation(client_id: tf.Tensor) -> tf.data.Dataset:
            return sequences.in_tff_order(self._by_any_id(client_id))[0]

        return _tff.tensorflow.computation(dataset_computation, np.str_)

    def create_tf_dataset_for_client(self, client_id: str) -> tf.data.Dataset:
        return self._prepared(self._source.by_known_id(client_id))

    def create_tf_dataset_from_all_clients(self, seed: Any = None) -> tf.data.Dataset:
        """Returns the examples of all clients as one dataset, as TFF's own method does."""
        _ = self._source.exported  # Export now, because tracing would change the type of the export's errors.
        return super().create_tf_dataset_from_all_clients(seed)

    def preprocess(self, preprocess_fn: _Step) -> "StoreClientData":
        if isinstance(preprocess_fn, _tff.Computation):
            return super().preprocess(preprocess_fn)  # Raises TFF's own error.
        return StoreClientData(self._source, (*self._steps, preprocess_fn))

    def _by_any_id(self, client_id: Any) -> tf.data.Dataset:
        return self._prepared(self._source.by_any_id(client_id))

    def _prepared(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Applies the steps, and then replaces the containers that are not safe with TFF."""
        for step in self._steps:
            dataset = step(dataset)
        return _unswappable(dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreClientData, (self._source, self._steps)
