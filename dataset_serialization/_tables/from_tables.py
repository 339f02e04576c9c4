"""Makes a dataset, a blob or a store from a table."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from dataset_serialization import _writer
from dataset_serialization._arrow import importing, layout, sources
from dataset_serialization._arrow.importing import Imported
from dataset_serialization._container import notes
from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.ir.pipeline import Library, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._io import file_io
from dataset_serialization._options import Policy, WriterOptions
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._store import opening
from dataset_serialization._store.core import stored
from dataset_serialization._store.datasets import copying, partitioning, pooled
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import runtime


def to_dataset(table: Any, columns: Iterable[Any] | None) -> tf.data.Dataset:
    """Returns a dataset that holds a copy of the table."""
    imported = importing.read(sources.open_table(table, columns), open_file=None)
    document, rows = imported.elements()
    with runtime.on_host():
        dataset = pooled.to_dataset(rows, codec.decode(document))
    if class_names := imported.class_names():
        dataset.class_names = class_names
    return dataset


def save_blob(
    table: Any,
    path: file_io.Path,
    columns: Iterable[Any] | None,
    metadata: Mapping[str, Any] | None = None,
    compression: str | None = None,
    overwrite: bool = True,
) -> None:
    """Streams a table into a blob of rows. Its columns grow in hidden files beside the blob, as a recording's do."""
    notes.encode_metadata(metadata)  # Like the path, it is checked before a stream is spent.
    with file_io.replacing(path) as location:
        location.check_writable()
        imported = importing.read(sources.open_table(table, columns), location.new_spool)
        document, rows = imported.elements()
        attributes = _attributes_of(imported)
        traits = Traits(notes.to_bytes({name: notes.node_of(value, name) for name, value in attributes.items()}))
        if "class_names" in attributes:  # There `inspect` shows them.
            metadata = {"class_names": attributes["class_names"], **(metadata or {})}
        with runtime.on_host():
            spec, library = codec.decode(document, stand_ins=True), Library()
            pipeline = Pipeline(RowSource.of_table(arrays.leaves_of(spec), rows).to_stage(library), library, spec)
            options = WriterOptions(None, compression=compression)
            blob = _writer.archive(pipeline, document, rows.count, options, traits, notes.encode_metadata(metadata))
        location.replace(blob.chunks, overwrite=overwrite)


def _attributes_of(imported: Imported) -> dict[str, Any]:
    """Returns what a table knew about its columns that an element spec cannot say. `to_arrow` reads it back."""
    attributes = {"class_names": imported.class_names(), "text_fields": imported.text_fields()}
    return {name: value for name, value in attributes.items() if value}


def save_store(
    table: Any, target: str, key: str, columns: Iterable[str] | None, compression: str | None, overwrite: bool
) -> None:
    """Writes a store with a client for each value of the column `key`, all or nothing.

    The key stays in the elements, unless it is the column that was added when a store became this table.
    """
    source = sources.open_table(table, None if columns is None else dict.fromkeys([key, *columns]))
    if key not in source.names:
        raise ValueError(f"--key is {key!r}, but the table's columns are {source.names!r:.500}.")
    imported = importing.read(source, tempfile.TemporaryFile)
    drop_key = (key == layout.CLIENT_ID and source.notes.has_client_ids) or (columns is not None and key not in columns)
    attributes = _attributes_of(imported.without(key) if drop_key else imported)
    options = WriterOptions(None, compression=compression)

    def fill(store: SqliteStore, writer: Writer) -> None:
        partitioning.add(store, pooled.of_imported(imported), key, drop_key, "error", options, Loader(Policy()))
        if attributes:
            writer.set_metadata(stored.pack_metadata(attributes))

    if not opening.names_a_folder(target):
        copying.replace_file(target, overwrite, fill)
        return
    with tempfile.TemporaryDirectory() as folder:
        copying.replace_file(unpublished := os.path.join(folder, "store"), False, fill)
        copying.publish_store(unpublished, target, overwrite=overwrite)
