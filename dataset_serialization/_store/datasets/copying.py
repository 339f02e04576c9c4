"""Copies a whole store: `publish_store`, and the command `convert`."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable

from dataset_serialization import _misuse, _reader
from dataset_serialization._compat import version_1
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._io import file_io, temporary, urls
from dataset_serialization._options import WriterOptions
from dataset_serialization._store import opening
from dataset_serialization._store.core import sink, stored
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import encoding
from dataset_serialization._store.datasets.client_store import ClientStore
from dataset_serialization._store.published import store as published
from dataset_serialization._store.sqlite import store_file
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._tensorflow import runtime


def convert(source: ClientSource, target: file_io.Path, options: WriterOptions, overwrite: bool = True) -> None:
    """Copies `source` to the store `target`, all or nothing. With `overwrite`, that may be the one that it reads.

    Raises:
        FileExistsError: something is at `target`, and `overwrite` is false.
    """
    rewrite = functools.partial(_rewritten, options=options)
    if opening.names_a_folder(name := file_io.as_text(target)):
        return published.publish(source, urls.Endpoint(name), overwrite, rewrite)
    # The read begins under the write's lock, so converting a store in place loses nobody's change.
    replace_file(name, overwrite, lambda store, writer: sink.copy(source, writer, rewrite, "Converting clients"))


def replace_file(name: str, overwrite: bool, fill: Callable[[SqliteStore, Writer], object]) -> None:
    """Makes a store in a file, all or nothing. `fill` is given the empty store, inside one transaction."""
    path = os.path.realpath(name)
    parent = os.path.dirname(path)
    if os.path.exists(path):
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "The file exists. Pass --overwrite to replace it", name)
        return _fill(path, fill)
    if not os.path.isdir(parent):
        raise FileNotFoundError(errno.ENOENT, "The folder for the store does not exist", name)
    # In a temporary folder until it is whole. A later write in `parent` removes what a killed one left.
    folder, remove_folder = temporary.new_folder(fill, parent)
    try:
        _fill(unfinished := os.path.join(folder, "store"), fill)
        if store_file.size_at(f"{unfinished}-wal"):
            raise OSError(errno.EIO, "The new store could not be closed: the disk may be full or failing", name)
        if not os.path.exists(path):  # Other programs would replay a deleted store's log into the new one.
            store_file.remove(*(path + ending for ending in store_file.SIDE_FILE_ENDINGS))
        file_io.rename(unfinished, path, overwrite)
        file_io.sync_folder(parent)
    finally:
        remove_folder()


def _fill(path: str, fill: Callable[[SqliteStore, Writer], object]) -> None:
    """Replaces the contents of the SQLite store at `path`, in one transaction."""

    def replace_contents(writer: Writer) -> None:
        writer.erase()
        fill(store, writer)

    with contextlib.closing(SqliteStore(path, writable=True, create=True)) as store:
        store.atomically(replace_contents)
        if store.storage_facts()["unused"]:
            store.database.vacuum(wait=False)


def _rewritten(client: Stored, options: WriterOptions) -> Stored:
    """Returns the client in today's form. It checks the client's bytes, and runs none of the user's stages."""
    if client.graph:
        header, parts = stored.unpack(client.graph, client.data)
        deflate = options.compression is not None
        return client._replace(data=stored.pack(client.graph, [[part] for part in parts], header, deflate))
    with runtime.on_host():
        contents = _reader.read_contents(client.data)
        _reader.load(contents, None, unpack=False)
        pipeline, described = contents.pipeline, contents.manifest
        if pipeline.embedded:
            return client
        version_1.upgrade(pipeline, described)
        return encoding.of_pipeline(pipeline, described.element_spec, described.cardinality, options)


def publish_store(
    store: ClientStore | file_io.Path,
    url: file_io.Path,
    *,
    overwrite: bool = False,
    storage_options: urls.StorageOptions = None,
) -> None:
    """Copies a store's clients, pinned rounds and metadata to a read-only folder that many machines can read by range.

    Readers see the whole store or none of it, whenever this is interrupted.

    Args:
        store: a `ClientStore`, or its path or URL. It may be a published one.
        url: an fsspec URL, or a local folder.
        overwrite: whether to replace a store that is there. One who is reading that gets its data or a `RuntimeError`.
        storage_options: for fsspec. They also serve `store`, if it is a URL of the same protocol.

    Raises:
        FileExistsError: the folder holds other things than a store, or a store and `overwrite` is false, or another
            writer has changed the store meanwhile.
        CorruptDataError: a client of `store` is damaged.

    Example:
        >>> with ds.ClientStore("clients.store", "w") as store:
        ...     store["ann"] = tf.data.Dataset.range(3)
        ...     ds.publish_store(store, "published/")  # Or a URL, such as "s3://bucket/clients".
        >>> with ds.ClientStore("published/") as store:
        ...     store.counts()
        {'ann': 3}
    """
    if not isinstance(store, (ClientStore, str, os.PathLike)):
        raise _misuse.wrong_type("publish_store takes a whole ClientStore, or its path or URL", store)
    location = urls.Endpoint(file_io.as_text(url), storage_options)
    if isinstance(store, ClientStore):
        store._clients.source.check_open()
        return published.publish(store._clients.source, location, overwrite, _checked)
    is_alike = file_io.as_text(store).partition("://")[0] == location.url.partition("://")[0]
    with contextlib.closing(
        opening.open_source(store, storage_options=storage_options if is_alike else None)
    ) as source:
        published.publish(source, location, overwrite, _checked)


def _checked(client: Stored) -> Stored:
    """Returns the client as it is, after checking its checksums."""
    if client.graph:
        stored.unpack(client.graph, client.data)
    else:
        Archive(client.data).check_the_rest()
    return client
