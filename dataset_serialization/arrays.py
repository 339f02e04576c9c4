"""Stored elements as NumPy arrays. Nothing here imports TensorFlow."""

import os as _os

from dataset_serialization import _misuse
from dataset_serialization._container import rows as _blob_rows
from dataset_serialization._io import file_io, urls
from dataset_serialization._rows.rows import Ragged, Rows, Sparse
from dataset_serialization._store import opening as _opening
from dataset_serialization._store.array_store import ArrayStore
from dataset_serialization._store.core.selection import Selection as _Selection

__all__ = ["ArrayStore", "Ragged", "Rows", "Sparse", "load_arrays", "open_store"]


def load_arrays(bytes_or_path: file_io.Buffer | file_io.Path, *, verify: bool = True) -> Rows:
    """Returns the elements of a blob or a local file, by number. A file is mapped, not copied, unless it is compressed.

    Args:
        bytes_or_path: a pipeline that is nothing but its elements: `from_tensor_slices`, or one with `record="all"`.
        verify: whether to read the data once for its checksums. Without that, opening takes the same time at any size.

    Raises:
        CorruptDataError: the bytes are damaged, or are not a blob.
        SerializationError: the pipeline is more than its elements, or the blob is of version 1.

    Example:
        >>> blob = ds.serialize_dataset(tf.data.Dataset.from_tensor_slices({"x": [1, 2, 3]}))
        >>> rows = ds.arrays.load_arrays(blob)
        >>> len(rows), rows[1:]["x"].tolist()
        (3, [2, 3])
    """
    if isinstance(bytes_or_path, (bytes, bytearray, memoryview)):
        return _blob_rows.of_bytes(bytes(bytes_or_path), verify)
    if not isinstance(bytes_or_path, (str, _os.PathLike)):
        raise _misuse.wrong_type("load_arrays takes a blob or a path", bytes_or_path)
    with _misuse.expecting("blob", bytes_or_path):
        return _blob_rows.of_file(file_io.as_text(bytes_or_path), verify)


def open_store(path_or_url: file_io.Path, *, storage_options: urls.StorageOptions = None) -> ArrayStore:
    """Returns a read-only mapping from a store's ids to their `Rows`.

    A URL or a folder is a published store, and `storage_options` goes to fsspec.
    Reading a client that is more than its elements, or that version 1 of the store wrote, is a `SerializationError`.

    Raises:
        FileNotFoundError: there is no such store.
        CorruptDataError: the file is not a store, or is damaged.

    Example:
        >>> with ds.ClientStore("clients.store", "w") as store:
        ...     store.add_partitioned({"user": ["ann", "ann", "bo"], "stars": [5, 3, 4]}, "user")
        >>> with ds.arrays.open_store("clients.store") as clients:
        ...     list(clients), clients["ann"][:]["stars"].tolist()
        (['ann', 'bo'], [5, 3])
    """
    return ArrayStore(_Selection(_opening.open_source(path_or_url, storage_options=storage_options)))
