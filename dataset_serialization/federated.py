"""Passes datasets and stores to and from TensorFlow Federated (TFF).

The two functions on sequence values need `federated-language` or TFF 0.87, and `as_client_data` needs TFF.
"""

import typing as _typing
from collections.abc import Iterable as _Iterable
from concurrent.futures import Executor as _Executor

import tensorflow as _tf
from typing_extensions import Unpack as _Unpack

from dataset_serialization import _misuse, _options
from dataset_serialization._federated import sequences as _sequences
from dataset_serialization._io import file_io
from dataset_serialization._store.datasets.building import build_store as _build_store
from dataset_serialization._store.datasets.view import ClientView as _ClientView

__all__ = ["as_client_data", "deserialize_sequence_value", "save_client_data", "serialize_sequence_value"]


def serialize_sequence_value(
    dataset: _tf.data.Dataset,
    *,
    max_serialized_size_bytes: int | None = _options.DEFAULT_MAX_BYTES,
    record: str = "python",
    max_recorded_elements: int | None = _options.DEFAULT_MAX_ELEMENTS,
) -> bytes:
    """Returns the bytes of TFF's `Value.Sequence` message: a self-contained graph, and the type of the elements.

    The options are those of `serialize_dataset`. A message holds at most 2 GiB, whatever they say.

    Raises:
        TypeError: the elements hold something that a federated type cannot, such as a ragged tensor.

    Example:
        >>> message = ds.federated.serialize_sequence_value(tf.data.Dataset.range(3))
        >>> type(message)
        <class 'bytes'>
    """
    return _sequences.serialize(
        dataset, _options.WriterOptions(max_serialized_size_bytes, record, max_recorded_elements)
    )


def deserialize_sequence_value(
    message_or_bytes: _typing.Any,
    *,
    allow: _Iterable[str] = _options.DEFAULT_ALLOW,
    read_from: _options.ReadFrom = (),
) -> tuple[_tf.data.Dataset, _typing.Any]:
    """Returns the dataset in a `Value.Sequence` message, and its `SequenceType`.

    Named fields come back as an `OrderedDict` in the recorded order, and unnamed ones as a tuple.

    Args:
        message_or_bytes: the message or its bytes, with a graph or with an older TFF's zipped SavedModel.
        allow: what the pipeline may do, as for `deserialize_dataset`.
        read_from: the folders and files that the pipeline may read.

    Raises:
        NotImplementedError: the message has neither payload.
        CorruptDataError: it is malformed, or its type is not that of its dataset.

    Example:
        >>> message = ds.federated.serialize_sequence_value(tf.data.Dataset.range(3))
        >>> dataset, sequence_type = ds.federated.deserialize_sequence_value(message)
        >>> [int(number) for number in dataset], str(sequence_type)
        ([0, 1, 2], 'int64*')
    """
    return _sequences.deserialize(message_or_bytes, _options.permissions(allow, read_from))


def as_client_data(store: _ClientView) -> _typing.Any:
    """Returns a `tff.simulation.datasets.ClientData` over a store or a view, with its policy and `element_spec`.

    The result keeps working after the store is closed. The first use of a symbolic id, as in `dataset_computation`
    or a pooled dataset, verifies and audits every client and copies their graphs to a temporary file, which lasts
    until the process ends. Such uses see the store as it was at that moment.

    TFF swaps the values of a namedtuple whose fields are not in sorted order, so it becomes an `OrderedDict`.

    Example:
        >>> with ds.ClientStore("clients.store", "w") as store:
        ...     store["ann"] = tf.data.Dataset.range(3)
        ...     data = ds.federated.as_client_data(store.preprocess(lambda client: client.batch(2)))
        >>> [batch.numpy().tolist() for batch in data.create_tf_dataset_for_client("ann")]
        [[0, 1], [2]]
    """
    if not isinstance(store, _ClientView):
        raise _misuse.wrong_type("as_client_data takes a ClientStore or a ClientView", store)
    from dataset_serialization._federated.client_data import Source, StoreClientData  # Imports TFF.

    return StoreClientData(Source(store))


@_options.shows_writer_options(record="all")
def save_client_data(
    client_data: _typing.Any,
    path: file_io.Path,
    *,
    executor: _Executor | None = None,
    resume: bool = False,
    **options: _Unpack[_options.WriterKeywords],
) -> None:
    """Copies every client of a `ClientData` into a new store. The options are those of `build_store`.

    `record` is `"all"` here, so that the store holds the examples and not a pipeline that reads the source's files.

    Example:
        >>> import tensorflow_federated as tff
        >>> data = tff.simulation.datasets.TestClientData({"ann": [1, 2], "bo": [3]})
        >>> ds.federated.save_client_data(data, "clients.store")
        >>> with ds.ClientStore("clients.store") as store:
        ...     store.counts()
        {'ann': 2, 'bo': 1}
    """
    if not all(hasattr(client_data, name) for name in ("client_ids", "create_tf_dataset_for_client")):
        raise _misuse.wrong_type("save_client_data takes a ClientData", client_data)
    options.setdefault("record", "all")
    dataset_fn = client_data.create_tf_dataset_for_client
    _build_store(path, client_data.client_ids, dataset_fn, executor=executor, resume=resume, **options)
