"""`build_store`: filling a store from a function, in this process or on an executor."""

import collections
import concurrent.futures
import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from dataset_serialization import _files, _options, _urls
from dataset_serialization._progress import progress
from dataset_serialization._store import arguments, tasks
from dataset_serialization._store.datasets import encoding
from dataset_serialization._store.datasets.encoding import Encoded
from dataset_serialization._store.published import building as published_building
from dataset_serialization._store.sqlite.store import SqliteStore
from dataset_serialization._tensorflow import datasets

DatasetFn = Callable[[str], tf.data.Dataset]


@_options.shows_writer_options()
def build_store(
    path: _files.Path,
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    *,
    executor: concurrent.futures.Executor | None = None,
    resume: bool = False,
    max_pending: int = 64,
    published: bool = False,
    storage_options: _urls.StorageOptions = None,
    **keywords: Unpack[_options.WriterKeywords],
) -> None:
    """Writes a `ClientStore` with `dataset_fn(client_id)` for each id, and shows progress on a terminal.

    Each client is saved as soon as its turn comes, so an interrupted run keeps its work. A power cut can undo the
    latest clients of a run that has not returned, and `resume=True` builds those again.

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
    """
    options = _options.WriterOptions(**keywords)
    arguments.check_is_collection(client_ids, "client_ids")
    if not callable(dataset_fn):
        raise TypeError(f"dataset_fn must be a function from an id to a dataset, not {type(dataset_fn).__name__}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor or None, not {executor!r}.")
    if arguments.integer(max_pending, "max_pending") < 1:
        raise ValueError(f"max_pending must be at least 1, not {max_pending}.")
    name, total = _files.as_text(path), len(client_ids) if isinstance(client_ids, Sized) else None
    if published:
        location, encode = _urls.Location(name, storage_options), functools.partial(_fit_client, dataset_fn, options)
        with progress("Building clients", total) as advance:
            return published_building.build(location, client_ids, encode, executor, resume, max_pending, advance)
    if _urls.is_url(name):
        raise ValueError(f"{_urls.shown(name)!r} is not a local file. To build a store there, pass published=True.")
    if not resume and os.path.isfile(name) and os.path.getsize(name):
        raise FileExistsError(errno.EEXIST, "The file exists. Pass resume=True to continue a store, or delete it", name)

    store = SqliteStore(name, writable=True, create=True)
    with contextlib.closing(store), progress("Building clients", total) as advance:
        try:
            if executor is None:
                _build_here(store, _missing(store, client_ids, advance), dataset_fn, options, advance)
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
    for client_id in client_ids:
        dataset = _call(dataset_fn, client_id)
        put = functools.partial(encoding.put, store, client_id=client_id, dataset=dataset, options=options)
        store.atomically(put, sync=False)
        advance(1)


def _build_on(
    executor: concurrent.futures.Executor,
    max_pending: int,
    store: SqliteStore,
    client_ids: Iterable[str],
    dataset_fn: DatasetFn,
    options: _options.WriterOptions,
    advance: Callable[[int], None],
) -> None:
    pending: collections.OrderedDict[str, None] = collections.OrderedDict()

    def calls() -> Iterator[Callable[[], Encoded]]:
        for client_id in _missing(store, client_ids, advance):
            if client_id in pending:
                advance(1)
            else:
                pending[client_id] = None
                yield functools.partial(_encode_client, dataset_fn, client_id, options)

    def save(encoded: Encoded) -> None:
        client_id, _ = pending.popitem(last=False)
        store.atomically(lambda writer: encoding.put_encoded(store, writer, client_id, encoded, options), sync=False)
        advance(1)

    tasks.run_in_order(executor, calls(), save, lambda: max_pending)


def _missing(store: SqliteStore, client_ids: Iterable[str], advance: Callable[[int], None]) -> Iterator[str]:
    for client_id in client_ids:
        if store.find([client_id]):
            advance(1)
        else:
            yield client_id


def _call(dataset_fn: DatasetFn, client_id: str) -> tf.data.Dataset:
    try:
        return dataset_fn(client_id)
    except Exception as error:  # The user's own error stays what it is. Python 3.11 and later print the note.
        note = f"While building the client {client_id!r}. Pass resume=True to continue from it."
        vars(error).setdefault("__notes__", []).append(note)
        raise


def _fit_client(dataset_fn: DatasetFn, options: _options.WriterOptions, client_id: str, shared: Any) -> Encoded:
    """Runs on a worker that writes the client itself, in the spec whose JSON is `shared`."""
    dataset = _call(dataset_fn, client_id)
    with arguments.naming(client_id):
        datasets.check_is_dataset(dataset)
        own, client = encoding.encode(encoding.fit(dataset, shared), options)
        return Encoded(own if shared is None else shared, client)


def _encode_client(dataset_fn: DatasetFn, client_id: str, options: _options.WriterOptions) -> Encoded:
    """Runs on a worker, and returns bytes because a dataset does not pickle."""
    dataset = _call(dataset_fn, client_id)
    with arguments.naming(client_id):
        spec_document, client = encoding.encode(dataset, options)
        return Encoded(spec_document, client.joined())
