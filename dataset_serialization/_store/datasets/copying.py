"""Copies a whole store: `publish_store`, and the command `convert`."""

import contextlib
import dataclasses
import errno
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization import _reader
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._graph.write.recording import plain_rows, planning
from dataset_serialization._io import file_io, temporary, urls
from dataset_serialization._options import WriterOptions
from dataset_serialization._progress import progress
from dataset_serialization._store import opening
from dataset_serialization._store.core import arguments, stored
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import encoding
from dataset_serialization._store.datasets.client_store import ClientStore
from dataset_serialization._store.published import copying
from dataset_serialization._store.sqlite import store_file
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._tensorflow import runtime


def convert(source: ClientSource, target: file_io.Path, options: WriterOptions, overwrite: bool = True) -> None:
    """Copies `source` to the store `target`, all or nothing. With `overwrite`, that may be the one that it reads.

    Raises:
        FileExistsError: something is at `target`, and `overwrite` is false.
    """
    if opening.names_a_folder(name := file_io.as_text(target)):
        return copying.publish(source, urls.Location(name), overwrite, functools.partial(rewritten, options=options))
    path = os.path.realpath(target)
    parent = os.path.dirname(path)
    if os.path.exists(path):
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "The file exists. Pass --overwrite to replace it", name)
        return _fill(source, path, options)
    if not os.path.isdir(parent):
        raise FileNotFoundError(errno.ENOENT, "The folder for the store does not exist", name)
    # In a temporary folder until it is whole. A later write in `parent` removes what a killed one left.
    folder, remove_folder = temporary.new_folder(source, parent)
    try:
        _fill(source, unfinished := os.path.join(folder, "store"), options)
        if store_file.size_at(f"{unfinished}-wal"):
            raise OSError(errno.EIO, "The new store could not be closed: the disk may be full or failing", name)
        if not os.path.exists(path):  # Other programs would replay a deleted store's log into the new one.
            store_file.remove(*(path + ending for ending in store_file.SIDE_FILE_ENDINGS))
        file_io.rename(unfinished, path, overwrite)
        file_io.sync_folder(parent)
    finally:
        remove_folder()


def _fill(source: ClientSource, path: str, options: WriterOptions) -> None:
    with contextlib.closing(SqliteStore(path, writable=True, create=True)) as store:
        # The read begins under the write's lock, so converting a store in place loses nobody's change.
        store.atomically(lambda writer: source.consistently(lambda: _copy(source, writer, options)))
        if store.storage_facts()["unused"]:
            store.database.vacuum(wait=False)


def _copy(source: ClientSource, writer: Writer, options: WriterOptions) -> None:
    writer.erase()
    if (document := source.spec_document()) is not None:
        writer.set_spec(document)
    if notes := source.metadata_bytes():
        writer.set_metadata(notes)
    copied: dict[Any, Entry] = {}

    def copies_of(entries: Iterable[Entry]) -> Iterator[Entry]:
        for group in source.groups(entries):
            for entry, client in source.fetch_each(entry for entry in group if entry.key not in copied):
                with arguments.naming(entry.client_id):
                    copied[entry.key] = writer.keep(entry.client_id, rewritten(client, options))
            yield from (copied[entry.key]._replace(client_id=entry.client_id) for entry in group)

    with progress("Converting clients", source.count()) as advance:
        for entry in copies_of(source.scan()):
            writer.assign(entry)
            advance(1)
    for run in source.runs():
        for number in source.rounds(run):
            pin = source.pinned(run, number)
            writer.pin(run, number, dataclasses.replace(pin, clients=list(copies_of(pin.clients))))


def rewritten(client: Stored, options: WriterOptions) -> Stored:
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
        pipeline.outside_files = described.outside_files
        pipeline.reads_outside_files = described.reads_outside_files
        if plain_rows.only_decodes_rows(pipeline):
            planning.record_all(pipeline, WriterOptions(None, max_recorded_elements=None))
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
        >>> publish_store("clients.store", "s3://bucket/clients", overwrite=True)
    """
    if not isinstance(store, (ClientStore, str, os.PathLike)):
        raise TypeError(f"publish_store takes a whole ClientStore, or its path or URL, not a {type(store).__name__}.")
    location = urls.Location(file_io.as_text(url), storage_options)
    if isinstance(store, ClientStore):
        store._clients.source.check_open()
        return copying.publish(store._clients.source, location, overwrite, _checked)
    is_alike = file_io.as_text(store).partition("://")[0] == location.url.partition("://")[0]
    with contextlib.closing(
        opening.open_source(store, storage_options=storage_options if is_alike else None)
    ) as source:
        copying.publish(source, location, overwrite, _checked)


def _checked(client: Stored) -> Stored:
    if client.graph:
        stored.unpack(client.graph, client.data)
    else:
        Archive(client.data).check_the_rest()
    return client
