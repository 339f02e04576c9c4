"""Exports a store's clients to a temporary SQLite file, in which TensorFlow ops can look up a symbolic id.

TensorFlow must not open the store itself. It links its own copy of SQLite, and two copies of SQLite that share one file
in one process lose writes.
"""

import base64
import concurrent.futures
import contextlib
import hashlib
import os
import pathlib
import threading
from typing import Any

import tensorflow as tf

from dataset_serialization._io import temporary
from dataset_serialization._progress import progress
from dataset_serialization._store.core import arguments
from dataset_serialization._store.core.selection import Selection
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.sqlite import contents
from dataset_serialization._store.sqlite.connection import Connection

# The path of each export. The files stay until the process ends, since a traced computation holds only the path.
_exports: dict[tuple[Any, ...], str] = {}
_lock = threading.Lock()
_MORE_THAN_ANY_GRAPHS_CHUNKS = 1024


def export(clients: Selection, loader: Loader) -> str:
    """Exports the clients as they are now, with the loader's preprocessing applied, and returns the file's path."""
    # The caller may be tracing a graph. A new thread runs eagerly, outside that graph.
    with _lock, concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(clients.source.consistently, lambda: _export(clients, loader)).result()


def dataset_for(path: str, client_id: Any, element_spec: Any) -> tf.data.Dataset:
    """Returns a client's dataset from the export at `path`. It uses only TensorFlow ops, so the id may be symbolic."""
    # Base64 has no quote, so the id cannot change the query.
    key = tf.io.encode_base64(client_id, pad=True)
    query = ["SELECT data FROM clients JOIN chunks USING (content) WHERE key = '", key, "' ORDER BY start"]
    rows = tf.data.experimental.SqlDataset("sqlite", path, tf.strings.join(query), tf.string)
    # The empty piece makes a batch even for an id that has no rows.
    pieces = rows.concatenate(tf.data.Dataset.from_tensors("")).batch(_MORE_THAN_ANY_GRAPHS_CHUNKS).get_single_element()
    is_known = tf.debugging.Assert(tf.size(pieces) > 1, ["The store has no client with this id:", client_id])
    with tf.control_dependencies([is_known]):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=tf.strings.reduce_join(pieces))
    return tf.data.experimental.from_variant(variant, element_spec)


def _export(clients: Selection, loader: Loader) -> str:
    """Returns the path of an earlier export of the same clients and preprocessing, or else writes a new one."""
    state = hashlib.sha256(ascii(clients.source.location).encode())
    for entry in clients.entries():
        state.update(ascii(entry).encode())
    key = state.digest(), loader.allow, loader.steps
    if key not in _exports:
        with contextlib.ExitStack() as on_failure:
            folder, remove = temporary.new_folder(_export)  # It lasts until the process ends.
            on_failure.callback(remove)
            path = os.path.join(folder, "graphs.sqlite")
            with contextlib.closing(Connection(pathlib.Path(path).as_uri(), path, timeout=0)) as copy:
                _copy(clients, loader, copy)
            on_failure.pop_all()
        _exports[key] = path
    return _exports[key]


def _copy(clients: Selection, loader: Loader, copy: Connection) -> None:
    """Fills the export's tables with a self-contained graph for each client. Equal clients share one graph."""
    copy.run("PRAGMA journal_mode = OFF")
    copy.run("PRAGMA synchronous = OFF")
    copy.run("BEGIN")
    copy.run("CREATE TABLE clients (key TEXT PRIMARY KEY, content INTEGER) WITHOUT ROWID")
    copy.run("CREATE TABLE chunks (content INTEGER, start INTEGER, data BLOB, PRIMARY KEY (content, start))")
    copied: dict[Any, int] = {}
    with progress("Exporting clients", len(clients)) as advance:
        for entry in clients.entries():
            same = entry if loader.steps else entry.key  # A step may depend on the id.
            if same not in copied:
                copied[same] = len(copied)
                with arguments.naming(entry.client_id, "cannot be exported for TensorFlow Federated"):
                    graph = loader.self_contained_graph(entry.client_id, clients.source.fetch([entry])[0])
                for start, chunk in contents.into_chunks([graph]):
                    copy.run("INSERT INTO chunks VALUES (?, ?, ?)", copied[same], start, chunk)
            key = base64.urlsafe_b64encode(arguments.encode(entry.client_id)).decode()
            copy.run("INSERT INTO clients VALUES (?, ?)", key, copied[same])
            advance(1)
    copy.run("COMMIT")
