"""Implements `build_store`, which fills a store from a function, in this process or on an executor."""

import collections
import concurrent.futures
import contextlib
import errno
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from dataset_serialization import _options
from dataset_serialization._io import file_io, urls
from dataset_serialization._progress import progress
from dataset_serialization._store.core import arguments, tasks
from dataset_serialization._store.datasets import encoding
from dataset_serialization._store.datasets.encoding import Encoded
from dataset_serialization._store.published import building as published_building
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._tensorflow import datasets

DatasetFn = Callable[[str], tf.data.Dataset]

_GROUP_BYTES = 8 * 2**20
_GROUP_SECONDS = 0.1  # About the work that a kill loses.


@_options.shows_writer_options()
def build_store(
    path: file_io.Path,
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    *,
    executor: concurrent.futures.Executor | None = None,
    resume: bool = False,
    max_pending: int = 64,
    published: bool = False,
    storage_options: urls.StorageOptions = None,
    **keywords: Unpack[_options.WriterKeywords],
) -> None:
    """Writes a `ClientStore` with `dataset_fn(client_id)` for each id, and shows progress on a terminal.

    Clients are saved as they are built, so an interrupted run keeps its work. A kill or a power cut can undo the
    latest ones, and `resume=True` builds those again.

    Args:
        path: a local file or, with `published`, an fsspec URL or a folder that every worker shares.
        client_ids: the ids. A repeated one is built once. The first sets the element spec that all share.
        dataset_fn: returns one client's dataset.
        executor: any `concurrent.futures` executor, to call `dataset_fn` and serialize its result. Only this
            process touches a local file.
        resume: whether to add the missing clients to a store that exists.
        max_pending: how many clients the executor is given at once, each of which may wait in memory. With
            `published`, how many tasks, each of which writes a shard of clients.
        published: whether to build a published store. The workers write straight to it, and readers see it once it
            is whole.
        storage_options: for fsspec. They travel to the workers with each task.

    The other options are those of `serialize_dataset`.

    Raises:
        FileExistsError: the store exists and `resume` is false, or the folder holds other things.

    Example:
        >>> ds.build_store("clients.store", ["3", "5"], lambda client_id: tf.data.Dataset.range(int(client_id)))
        >>> with ds.ClientStore("clients.store") as store:
        ...     store.counts()
        {'3': 3, '5': 5}
    """
    options = _options.WriterOptions(**keywords)
    arguments.check_is_collection(client_ids, "client_ids")
    if not callable(dataset_fn):
        raise TypeError(f"dataset_fn must be a function from an id to a dataset, not {type(dataset_fn).__name__}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor or None, not {executor!r}.")
    if arguments.integer(max_pending, "max_pending") < 1:
        raise ValueError(f"max_pending must be at least 1, not {max_pending}.")
    name, total = file_io.as_text(path), len(client_ids) if isinstance(client_ids, Sized) else None
    if published:
        location, encode = urls.Endpoint(name, storage_options), functools.partial(_fit_client, dataset_fn, options)
        with progress("Building clients", total) as advance:
            return published_building.build(location, client_ids, encode, executor, resume, max_pending, advance)
    if urls.is_url(name):
        raise ValueError(f"{urls.shown(name)!r} is not a local file. To build a store there, pass published=True.")
    if not resume and os.path.isfile(name) and os.path.getsize(name):
        raise FileExistsError(errno.EEXIST, "The file exists. Pass resume=True to continue a store, or delete it", name)

    store = SqliteStore(name, writable=True, create=True)
    with contextlib.closing(store), progress("Building clients", total) as advance:
        try:
            if executor is None:
                _build_here(store, client_ids, dataset_fn, options, advance)
            else:
                _build_on(executor, max_pending, store, client_ids, dataset_fn, options, advance)
        except BaseException:
            with contextlib.suppress(OSError):
                store.database.sync()
            raise
        store.database.sync()  # Once, and not for each client.


def _build_here(
    store: SqliteStore,
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    options: _options.WriterOptions,
    advance: Callable[[int], None],
) -> None:
    """Builds the missing clients in this thread."""
    shared = store.spec_document()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        saver = _GroupSaver(store, options, thread)
        try:
            for client_id in tasks.not_yet_built(client_ids, functools.partial(_is_new, store, saver.holds), advance):
                encoded = _fit_client(dataset_fn, options, client_id, shared)
                shared = encoded.spec_document
                saver.add(client_id, encoded)
                advance(1)
        finally:
            saver.finish()


class _GroupSaver:
    """Saves small clients in groups on another thread, so that the disk works while the next ones are built."""

    def __init__(
        self, store: SqliteStore, options: _options.WriterOptions, thread: concurrent.futures.Executor
    ) -> None:
        self._store, self._options, self._thread = store, options, thread
        self._gathering: dict[str, Encoded] = {}
        self._saving: dict[str, Encoded] = {}
        self._saved: concurrent.futures.Future[None] | None = None
        self._bytes, self._started = 0, time.monotonic()

    def holds(self, client_id: str) -> bool:
        """Returns whether the client was added, and may not be saved yet."""
        return client_id in self._gathering or client_id in self._saving

    def add(self, client_id: str, encoded: Encoded) -> None:
        """Adds a client to the next group, or saves it at once if it is large."""
        buffers, first, size = encoded.client.buffers(), [], 0
        with arguments.naming(client_id):
            while size <= _GROUP_BYTES and (buffer := next(buffers, None)) is not None:
                first.append(buffer)
                size += len(buffer)
        if size > _GROUP_BYTES:  # It may not fit in memory, so it is written as it is read.
            self.finish()
            client = encoded.client._replace(data=itertools.chain(first, buffers))
            return _save(self._store, client_id, encoded._replace(client=client), self._options)
        # A copy, since the function may fill the same array for the next client.
        self._gathering[client_id] = encoded._replace(client=encoded.client._replace(data=b"".join(first)))
        self._bytes += size
        if self._bytes >= _GROUP_BYTES or time.monotonic() - self._started >= _GROUP_SECONDS:
            self._start_saving()

    def finish(self) -> None:
        """Returns once every client that was added is saved."""
        if self._gathering:
            self._start_saving()
        self._wait()

    def _start_saving(self) -> None:
        self._wait()
        self._saving, self._gathering = self._gathering, {}
        self._bytes, self._started = 0, time.monotonic()
        put_group = functools.partial(self._put_group, self._saving)
        self._saved = self._thread.submit(self._store.atomically, put_group, sync=False)

    def _wait(self) -> None:
        if self._saved:
            self._saved.result()

    def _put_group(self, group: dict[str, Encoded], writer: Writer) -> None:
        """Writes a group's clients, in the store's spec."""
        shared = self._store.spec_document()  # Another process may have written the first client meanwhile.
        if shared is None:
            shared = next(iter(group.values())).spec_document
            writer.set_spec(shared)
        writer.put_many((name, encoding.refit(each, shared, self._options)) for name, each in group.items())


def _build_on(
    executor: concurrent.futures.Executor,
    max_pending: int,
    store: SqliteStore,
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    options: _options.WriterOptions,
    advance: Callable[[int], None],
) -> None:
    """Builds the missing clients on the executor, and saves them in their order."""
    pending: collections.OrderedDict[str, None] = collections.OrderedDict()

    def calls() -> Iterator[Callable[[], Encoded]]:
        is_new = functools.partial(_is_new, store, pending.__contains__)
        for client_id in tasks.not_yet_built(client_ids, is_new, advance):
            pending[client_id] = None
            yield functools.partial(_encode_client, dataset_fn, client_id, options)

    def save_oldest(encoded: Encoded) -> None:
        _save(store, pending.popitem(last=False)[0], encoded, options)
        advance(1)

    tasks.run_in_order(executor, calls(), save_oldest, lambda: max_pending)


def _save(store: SqliteStore, client_id: str, encoded: Encoded, options: _options.WriterOptions) -> None:
    store.atomically(lambda writer: encoding.put_encoded(store, writer, client_id, encoded, options), sync=False)


def _is_new(store: SqliteStore, is_under_way: Callable[[str], bool], client_id: str) -> bool:
    """Returns whether the client is neither saved nor on its way to the store."""
    return not (is_under_way(arguments.client_id(client_id)) or store.find([client_id]))


def _call(dataset_fn: DatasetFn, client_id: str) -> tf.data.Dataset:
    """Calls the user's function, and notes the client on any error."""
    try:
        return dataset_fn(client_id)
    except Exception as error:  # The user's own error stays what it is. Python 3.11 and later print the note.
        note = f"While building the client {client_id!r}. Pass resume=True to continue from it."
        vars(error).setdefault("__notes__", []).append(note)
        raise


def _fit_client(dataset_fn: DatasetFn, options: _options.WriterOptions, client_id: str, shared: Any) -> Encoded:
    """Builds a client in the spec whose JSON is `shared`, for a process that writes the client itself."""
    dataset = _call(dataset_fn, client_id)
    with arguments.naming(client_id):
        datasets.check_is_dataset(dataset)
        own, client = encoding.encode(encoding.fit(dataset, shared), options)
        return Encoded(own if shared is None else shared, client)


def _encode_client(dataset_fn: DatasetFn, client_id: str, options: _options.WriterOptions) -> Encoded:
    """Builds a client in its own spec, as bytes that a worker can send back."""
    spec_document, client = _fit_client(dataset_fn, options, client_id, None)
    with arguments.naming(client_id):
        return Encoded(spec_document, client.joined())
