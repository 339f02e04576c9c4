"""Builds a published store with Apache Beam."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

try:
    import apache_beam
except ImportError as _error:
    raise ImportError(
        'This needs Apache Beam. In a clone of dataset-serialization, run: pip install ".[beam]"'
    ) from _error
from apache_beam.transforms import window

from dataset_serialization._io import file_io, urls
from dataset_serialization._store.core import arguments
from dataset_serialization._store.published import commit as commits
from dataset_serialization._store.published.commit import Commit
from dataset_serialization._store.published.elements import ElementCoder
from dataset_serialization._store.published.folder import Folder
from dataset_serialization._store.published.shards import Receipt, ShardWriter

__all__ = ["WriteClients"]


class WriteClients(apache_beam.PTransform):
    """Groups a bounded `PCollection` of (client id, element) pairs into the clients of a published store.

    An id is a `str`, and an element is a nest of NumPy values. Beam does not order a group, so each client's elements
    are sorted, and two runs give the same clients. One client must fit in a worker's memory. The result holds the
    store's URL, without credentials, once the store is committed.

    Args:
        url: an fsspec URL, or a folder that every worker shares.
        element_spec: of one element, as a nest of `tf.TypeSpec` or a federated type.
        order_by: the name of a field, or a function from an element to a number, a string or a tuple of them.
            Elements with equal keys, and all with no `order_by`, are sorted by their bytes.
        storage_options: for fsspec. They travel to the workers inside the pipeline.
        overwrite: whether to replace a store that is there.

    Raises:
        FileExistsError: when it is applied, if the folder holds other things, or a store and `overwrite` is false.

    Example:
        >>> import apache_beam
        >>> write = ds.beam.WriteClients("posts/", {"time": tf.TensorSpec([], tf.int64)}, order_by="time")
        >>> with apache_beam.Pipeline("FnApiRunner") as pipeline:
        ...     _ = pipeline | apache_beam.Create([("ann", {"time": 9}), ("ann", {"time": 4})]) | write
        >>> with ds.arrays.open_store("posts/") as clients:
        ...     clients["ann"][:]["time"].tolist()
        [4, 9]
    """

    def __init__(
        self,
        url: file_io.Path,
        element_spec: Any,
        *,
        order_by: str | int | Callable[[Any], Any] | None = None,
        storage_options: urls.StorageOptions = None,
        overwrite: bool = False,
    ) -> None:
        from dataset_serialization._structure import codec, coercion  # They import TensorFlow, which no worker needs.

        super().__init__()
        if not (order_by is None or callable(order_by) or isinstance(order_by, (str, int))):
            raise TypeError(f"order_by must be the name of a field, a function or None, not {order_by!r:.100}.")
        self._location = urls.Endpoint(file_io.as_text(url), storage_options)
        self._spec = codec.encode(coercion.as_element_spec(element_spec, None))
        self._coder, self._order_by, self._overwrite = ElementCoder(self._spec), order_by, overwrite

    def expand(self, pairs: Any) -> Any:
        if not pairs.is_bounded:
            raise ValueError("WriteClients needs a bounded PCollection, since a store is written once.")
        _prepare(None, self._location, self._overwrite)  # So that the user need not wait for the refusal.
        start = pairs.pipeline | "Once" >> apache_beam.Create([None])
        # Again when the pipeline runs, which may be much later and more than once.
        prepared = start | "Prepare" >> apache_beam.Map(_prepare, self._location, self._overwrite)
        base = apache_beam.pvalue.AsSingleton(prepared)
        receipts = (
            pairs
            | "OneWindow" >> apache_beam.WindowInto(window.GlobalWindows())
            | "Pack" >> apache_beam.Map(_pack, self._coder, self._order_by)
            | "Group" >> apache_beam.GroupByKey()
            | "WriteShards" >> apache_beam.ParDo(_WriteShards(self._location, self._spec, self._coder), base)
        )
        all_receipts = apache_beam.pvalue.AsIter(receipts)
        return start | "Commit" >> apache_beam.Map(_commit, self._location, base, self._spec, all_receipts)


def _prepare(_: None, location: urls.Endpoint, overwrite: bool) -> bytes | None:
    """Returns the root that the new store is to replace."""
    return commits.prepare(location, overwrite, "Pass overwrite=True to replace it")[0].base


def _pack(pair: Any, coder: ElementCoder, order_by: Any) -> tuple[bytes, tuple[Any, bytes]]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"WriteClients takes pairs of a client's id and an element, not {pair!r:.100}.")
    client_id, element = pair
    encoded = arguments.encode(client_id)
    with arguments.naming(client_id):
        return encoded, (0 if order_by is None else _sort_key(_key_of(element, order_by)), coder.pack(element))


def _key_of(element: Any, order_by: Any) -> Any:
    if callable(order_by):
        return order_by(element)
    try:
        return (
            element[order_by] if hasattr(element, "keys") or isinstance(order_by, int) else getattr(element, order_by)
        )
    except (LookupError, AttributeError):
        raise ValueError(f"order_by is {order_by!r}, and the element has no such field.") from None


def _sort_key(key: Any) -> Any:
    """Returns Python's own values. With a key that has no place in an order, the result would follow the input's."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (tuple, list)):
        return tuple(map(_sort_key, key))
    if key is None or key != key or isinstance(key, (set, frozenset)):
        raise ValueError(f"order_by gives {key!r:.100}, which cannot be sorted.")
    return key


class _WriteShards(apache_beam.DoFn):
    """A bundle that is tried again leaves a shard with no receipt, which the commit removes."""

    def __init__(self, location: urls.Endpoint, spec: Any, coder: ElementCoder) -> None:
        super().__init__()
        self._location, self._spec, self._coder = location, spec, coder

    def start_bundle(self) -> None:
        self._writer: ShardWriter | None = None

    def process(self, group: tuple[bytes, Iterable[tuple[Any, bytes]]], base: bytes | None) -> Iterator[bytes]:
        self._writer = self._writer or ShardWriter(Folder(self._location, base), self._spec)
        client_id = arguments.decode(group[0])
        try:
            with arguments.naming(client_id):
                filled = self._writer.add(client_id, self._coder.client(packed for _, packed in sorted(group[1])))
        except BaseException:
            self._writer.close()
            raise
        yield from map(Receipt.encode, filled)

    def finish_bundle(self) -> Iterator[Any]:
        for receipt in self._writer.flush() if self._writer else ():
            yield window.GlobalWindows.windowed_value(receipt.encode())


def _commit(_: None, location: urls.Endpoint, base: bytes | None, spec: Any, receipts: Iterable[bytes]) -> str:
    with contextlib.closing(Commit(Folder(location, base), spec)) as commit:
        for receipt in receipts:
            commit.add(Receipt.decode(receipt))
        commit.finish()
    return location.shown
