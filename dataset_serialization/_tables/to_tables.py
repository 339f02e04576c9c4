"""Finds the elements of rows, a dataset or a store, for `exporting`. Only a dataset or a view needs TensorFlow."""

from collections.abc import Iterator
from typing import Any

from dataset_serialization import _misuse
from dataset_serialization._arrow.exporting import Elements
from dataset_serialization._errors import warn
from dataset_serialization._rows.rows import Rows
from dataset_serialization._rows.table import Table
from dataset_serialization._store.array_store import ArrayStore
from dataset_serialization._store.core import arguments, stored, stored_rows
from dataset_serialization._store.core.selection import ClientMapping


def elements_of(source: Any) -> Elements:
    """Returns the elements of what `to_arrow` was given. None is read yet."""
    if isinstance(source, Rows):
        document, table, attributes = source._contents()
        return Elements(document, [(None, table)], table.count, attributes=attributes)
    if isinstance(source, ClientMapping):
        return _of_clients(source)
    if any(cls.__module__.startswith("tensorflow.") and cls.__name__ == "DatasetV2" for cls in type(source).__mro__):
        from dataset_serialization._tables import dataset_rows

        return dataset_rows.elements_of(source)
    raise _misuse.wrong_type("to_arrow takes a tf.data.Dataset, Rows, or a store or a view of one", source)


def _of_clients(mapping: Any) -> Elements:
    """Returns the elements of all the clients of an `ArrayStore` or a `ClientView`, in the order of the ids."""
    source, entries = mapping._clients.source, mapping._clients.entries()
    sides = tuple(mapping._sides())
    document, attributes = source.spec_document(), stored.unpack_metadata(source.metadata_bytes())
    is_view = not isinstance(mapping, ArrayStore)
    is_as_stored = not is_view or (not mapping._loader.last_preprocessing and mapping._loader.own_spec is None)
    if not is_as_stored:
        from dataset_serialization._structure import codec

        document, attributes = codec.encode(mapping.element_spec), {}
    if document is None:
        raise ValueError("The store has no clients yet, so its elements have no spec, and a table has no columns.")
    plain = ArrayStore(mapping._clients, sides)

    def tables_of(client_id: str, client: stored.Stored) -> Iterator[Table]:
        if is_as_stored and (not is_view or stored_rows.of_graph(client.graph)):
            yield plain._rows(client_id, client, sides)._contents()[1]
            return
        from dataset_serialization._tables import dataset_rows

        dataset = mapping._loader.load(client_id, client)
        with arguments.naming(client_id):
            yield from dataset_rows.tables_of(dataset)

    def tables() -> Iterator[tuple[str, Table]]:
        empty = []
        for entry, client in source.fetch_each(entries):
            count = 0
            for table in tables_of(entry.client_id, client):
                count += table.count
                yield entry.client_id, table
            if not count:
                empty.append(entry.client_id)
        if empty:
            warn(f"The clients {arguments.some_of(empty)} have no elements, so the table does not have their ids.")

    counts = [entry.facts.cardinality for entry in entries] if is_as_stored and not sides else [-1]
    return Elements(document, tables(), sum(counts) if min(counts, default=0) >= 0 else None, True, attributes)
