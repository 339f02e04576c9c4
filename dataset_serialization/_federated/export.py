"""A private copy of a store's graphs, which TensorFlow can look up by a symbolic id.

TensorFlow links its own SQLite, and two SQLites on one file in one process lose writes. So it reads this copy.
"""

import atexit
import base64
import concurrent.futures
import contextlib
import hashlib
import os
import pathlib
import shutil
import tempfile
import threading
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._progress import progress
from dataset_serialization._store import arguments, chunks, clients, contents
from dataset_serialization._store.connection import Connection
from dataset_serialization._store.database import Database

# Kept until the process ends, since a traced computation holds only the path. Equal stores share one.
_exports: dict[tuple[bytes, frozenset[str]], str] = {}
_lock = threading.Lock()
_MORE_THAN_ANY_GRAPHS_CHUNKS = 1024


def export(database: Database, allow: frozenset[str]) -> str:
    """Returns the path of a copy of the store as it is now."""
    # The caller is tracing, and a new thread is outside its graph.
    with _lock, concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_export, database, allow).result()


def dataset_for(path: str, client_id: Any, element_spec: Any) -> tf.data.Dataset:
    """Returns the client's dataset with TensorFlow ops alone."""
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


def _export(database: Database, allow: frozenset[str]) -> str:
    with database.reading() as store:
        state = hashlib.sha256()
        for client_and_content in clients.scan(database):
            state.update(ascii(client_and_content).encode())
        key = state.digest(), allow
        if key not in _exports:
            with contextlib.ExitStack() as on_failure:
                folder = tempfile.mkdtemp(prefix="dataset_serialization_")
                on_failure.callback(shutil.rmtree, folder)
                path = os.path.join(folder, "graphs.sqlite")
                with contextlib.closing(Connection(pathlib.Path(path).as_uri(), path, timeout=0)) as copy:
                    _copy(database, store, copy, allow)
                on_failure.pop_all()
            atexit.register(_remove, folder, os.getpid())
            _exports[key] = path
        return _exports[key]


def _copy(database: Database, store: Connection, copy: Connection, allow: frozenset[str]) -> None:
    copy.run("PRAGMA journal_mode = OFF")
    copy.run("PRAGMA synchronous = OFF")
    copy.run("BEGIN")
    copy.run("CREATE TABLE clients (key TEXT PRIMARY KEY, content INTEGER) WITHOUT ROWID")
    copy.run("CREATE TABLE chunks (content INTEGER, start INTEGER, data BLOB, PRIMARY KEY (content, start))")
    with progress("Exporting clients", clients.count(store)) as advance:
        for client_id, content in clients.scan(database):
            key = base64.urlsafe_b64encode(arguments.encode(client_id)).decode()
            copy.run("INSERT INTO clients VALUES (?, ?)", key, content)
            if not copy.value("SELECT 1 FROM chunks WHERE content = ?", content):
                with arguments.naming(client_id, "cannot be exported for TensorFlow Federated"):
                    graph = _reader.self_contained_graph(contents.open_blob(store, content), allow)
                for start, chunk in chunks.regroup([graph]):
                    copy.run("INSERT INTO chunks VALUES (?, ?, ?)", content, start, chunk)
            advance(1)
    copy.run("COMMIT")


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
