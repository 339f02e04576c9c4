"""`publish_store`: copying a store to a folder or a bucket."""

import contextlib
import os

from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._io import file_io, urls
from dataset_serialization._store import opening, stored
from dataset_serialization._store.datasets.client_store import ClientStore
from dataset_serialization._store.published import copying
from dataset_serialization._store.stored import Stored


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
