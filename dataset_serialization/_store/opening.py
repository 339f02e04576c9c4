"""Opens a store with the backend that its path or URL calls for."""

import errno
import os
from collections.abc import Mapping
from typing import Any

from dataset_serialization import _misuse
from dataset_serialization._io import file_io, urls
from dataset_serialization._store.core.source import ClientSource
from dataset_serialization._store.published.folder import ROOT, Folder
from dataset_serialization._store.published.store import PublishedStore
from dataset_serialization._store.sqlite import database
from dataset_serialization._store.sqlite.store import SqliteStore


def names_a_folder(name: str) -> bool:
    """Returns whether a store with this name is a published one."""
    return urls.is_url(name) or name.endswith(("/", os.sep)) or os.path.isdir(name)


def is_store(path: file_io.Path) -> bool:
    """Returns whether the path holds a store, even a damaged one, so that an error about it comes from the store."""
    name = file_io.as_text(path)
    if not names_a_folder(name):
        return database.is_sqlite_file(name)
    try:
        location = urls.Endpoint(name)
    except (ImportError, ValueError):  # TensorFlow may still have a file system for it.
        return file_io.size_of(f"{name.rstrip('/')}/{ROOT}") is not None
    try:
        return Folder(location).root_bytes() is not None
    except PermissionError:  # Also for a name that does not exist, from a server that hides its names.
        return not location.read(lambda filesystem: filesystem.isfile(location.path))


def open_source(
    path: file_io.Path,
    mode: str = "r",
    timeout: float = database.DEFAULT_TIMEOUT,
    storage_options: urls.StorageOptions = None,
) -> ClientSource:
    """Opens a store. The arguments are those of `ClientStore`, but mode "w" empties nothing yet."""
    name = file_io.as_text(path)
    if not names_a_folder(name):
        with _misuse.expecting("store", name):
            return SqliteStore(path, writable=mode != "r", create=mode != "r", timeout=timeout)
    location = urls.Endpoint(name, storage_options)
    if mode == "r":
        with _misuse.expecting("store", name):
            return PublishedStore(location)
    if not urls.is_url(name) and not os.path.exists(os.path.join(name, ROOT)):
        raise IsADirectoryError(errno.EISDIR, "A store that can be changed is a file, and the path is a folder", name)
    raise _read_only(location.shown)


def reopen(state: Mapping[str, Any]) -> ClientSource:
    """Opens the store that `ClientSource.state` described. It neither creates nor empties one."""
    if "url" in state:
        return PublishedStore(urls.Endpoint(state["url"], state["storage_options"]), state["root"])
    return SqliteStore(state["path"], writable=state["writable"], timeout=state["timeout"])


def for_writing(source: ClientSource) -> SqliteStore:
    """Returns the source as a store that can be changed, or raises `PermissionError`."""
    if not isinstance(source, SqliteStore):
        raise _read_only(source.location)
    source.database.check_writable()
    return source


def _read_only(shown: str) -> PermissionError:
    return PermissionError(
        f"{shown!r} names a published store, which is read-only. Make the change in a local file "
        "(`dataset-serialization convert URL FILE` copies one), then call publish_store(store, url, overwrite=True)."
    )
