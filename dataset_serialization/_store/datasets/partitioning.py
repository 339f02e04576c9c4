"""Implements `add_partitioned`. It sorts pooled examples into clients with no work by TensorFlow for each client."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.runtime import restored
from dataset_serialization._options import WriterOptions
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import writing
from dataset_serialization._rows.table import Table
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._store.core import arguments, stored, stored_rows
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.core.stored_rows import RowsFormat
from dataset_serialization._store.datasets import batches, decoding, encoding, keys, loading, pooled, splitting
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.datasets.pooled import Pooled
from dataset_serialization._store.partitioning import grouping
from dataset_serialization._store.partitioning.grouping import Assignment
from dataset_serialization._store.partitioning.schemes import Partitioner
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import datasets, runtime, specs

_CHOICES = 'Pass if_exists="replace" to replace them, or "append" to add to them.'


def add(
    store: SqliteStore,
    given: Any,
    key_fn: Any,
    drop_key: bool,
    if_exists: str,
    options: WriterOptions,
    loader: Loader,
) -> None:
    """Writes one client for each key, in one transaction. The arguments are those of `add_partitioned`."""
    _check_options(key_fn, drop_key, if_exists)
    with runtime.on_host():
        examples, assignment = _assign(given, key_fn, drop_key)
        client_ids = assignment.client_ids

        def write(writer: Writer) -> None:
            if isinstance(key_fn, Partitioner):
                _check_replaces_whole_partition(store, client_ids)
            existing = [entry.client_id for entry in store.find(client_ids)]
            if existing and if_exists == "error":
                raise ValueError(f"The store has the clients {arguments.some_of(existing)} already. {_CHOICES}")
            table, rows_format = _fitted(store, writer, examples, loader.own_spec)
            extended = set(existing if if_exists == "append" else ())

            def clients() -> Iterator[tuple[str, Stored]]:
                remaining = iter(client_ids)
                for rows, bounds in grouping.by_client(rows_format.leaves, table, assignment):
                    fresh = rows_format.write_runs(rows, bounds, options)
                    for (start, stop), client_id in zip(itertools.pairwise(bounds), remaining, strict=False):
                        try:
                            client = next(fresh)
                            if client_id in extended:
                                client = _appended(
                                    store.read(client_id), rows[start:stop], rows_format, options, loader
                                )
                        except Exception as error:  # Not `arguments.naming`, which is slow for so many.
                            raise arguments.about(client_id, error) or error from error
                        yield client_id, client

            writer.put_many(clients())
            _note_class_names(store, writer, examples)

        if client_ids:
            store.atomically(write)


def _check_replaces_whole_partition(store: SqliteStore, client_ids: list[str]) -> None:
    """Refuses a store with other numbered clients. They come from an earlier partition, whose examples would stay."""
    own = set(client_ids)
    others = [name for name, _, _ in store.scan() if name.isascii() and name.isdigit() and name not in own]
    if others and any(name.isascii() and name.isdigit() for name in own):
        raise ValueError(
            f"The store has the numbered clients {arguments.some_of(others)}, which are not among the partitioner's "
            f"{client_ids[0]!r} to {client_ids[-1]!r}, so it would hold two partitions at once. Call clear() first, "
            "or use another store."
        )


def _check_options(key_fn: Any, drop_key: bool, if_exists: str) -> None:
    if if_exists not in ("error", "replace", "append"):
        kind = ValueError if isinstance(if_exists, str) else TypeError
        raise kind(f"if_exists must be 'error', 'replace' or 'append', not {if_exists!r}.")
    if not isinstance(drop_key, bool):
        raise TypeError(f"drop_key must be True or False, not {drop_key!r}.")
    if drop_key and (callable(key_fn) or isinstance(key_fn, Partitioner)):
        raise ValueError("drop_key removes the field that is the key, so key_fn must be the name of a field.")


def _assign(given: Any, key_fn: Any, drop_key: bool) -> tuple[Pooled, Assignment]:
    """Returns the examples to store, and the client of each. A dataset is read only once `key_fn` has been checked."""
    if datasets.is_dataset(given):
        pooled.check_dataset(given)
    elif not isinstance(given, Pooled):
        given = pooled.of_data(given)
    return _by_partitioner(given, key_fn) if isinstance(key_fn, Partitioner) else _by_key(given, key_fn, drop_key)


def _by_partitioner(given: Pooled | tf.data.Dataset, partitioner: Partitioner) -> tuple[Pooled, Assignment]:
    """Lets a partitioner deal out the examples."""
    labels = None if partitioner.label is None else keys.Reader(given.element_spec, partitioner.label, "label")
    if not isinstance(given, Pooled) and (count := int(given.cardinality())) >= 0:
        partitioner.check_count(count)
    examples = given if isinstance(given, Pooled) else pooled.of_dataset(given)
    partitioner.check_count(examples.table.count)
    classes, ranks = labels.read(examples) if labels else ([], np.zeros(examples.table.count, np.uint8))
    keys.check_are_classes(classes)
    partition = partitioner.partition(classes, ranks.astype(np.int64))
    return examples, Assignment.of_partition(partitioner.client_ids(), partition, examples.table.count)


def _by_key(given: Pooled | tf.data.Dataset, key_fn: Any, drop_key: bool) -> tuple[Pooled, Assignment]:
    """Gives each example to the client that its key names."""
    reader = keys.Reader(given.element_spec, key_fn, "key_fn")
    examples = given if isinstance(given, Pooled) else pooled.of_dataset(given)
    values, ranks = reader.read(examples)
    field = None if callable(key_fn) else reader.field
    if field and field.name in examples.as_keys:
        values = examples.as_keys[field.name](values)
    names = list(map(keys.to_id, values))
    # In the order of the store's index, where 7 and "7" are one client.
    positions = {name: position for position, name in enumerate(sorted(set(names)))}
    owners = keys.renumbered(ranks, [positions[name] for name in names])
    return examples.without(field) if field and drop_key else examples, Assignment(list(positions), owners)


def _note_class_names(store: SqliteStore, writer: Writer, examples: Pooled) -> None:
    """Adds the names of a table's classes to the store's metadata, unless the user has other `class_names` there."""
    if examples.imported is not None and (class_names := examples.imported.class_names()):
        notes = stored.unpack_metadata(store.metadata_bytes())
        if isinstance(earlier := notes.get("class_names", {}), dict):
            writer.set_metadata(stored.pack_metadata({**notes, "class_names": {**earlier, **class_names}}))


def _fitted(store: SqliteStore, writer: Writer, examples: Pooled, own_spec: Any) -> tuple[Table, RowsFormat]:
    """Returns the rows in the store's spec, which they set if it has none."""
    spec, table, shared = examples.element_spec, examples.table, store.spec_document()
    document = examples.spec_document()
    if document != shared and (shared is not None or own_spec is not None):
        target = encoding.fit(pooled.to_dataset(table[0:0], spec), shared, own_spec).element_spec
        picks = coercion.leaf_order(spec, target)
        columns = iter(table.columns)
        groups = [[next(columns) for _ in leaf_kinds.fields(arrays.leaves_of(leaf))] for leaf in specs.flatten(spec)]
        spec, table = target, Table(table.count, [column for pick in picks for column in groups[pick]])
        document = codec.encode(spec) if shared is None else shared
    if shared is None:
        shared = document
        writer.set_spec(shared)
    return table, stored_rows.for_spec(shared, arrays.leaves_of(spec))


def _appended(form: Stored, rows: Table, rows_format: RowsFormat, options: WriterOptions, loader: Loader) -> Stored:
    """Returns the client with `rows` after its own elements. It keeps its attributes."""
    client = decoding.decode(form)
    traits = client.traits()
    if isinstance(client, decoding.RowsClient) and client.format.leaves == rows_format.leaves:
        return _with_more_rows(client.format, client.table(), rows, traits, options)
    dataset = loading.as_written(client, loader.allow, stand_ins=True)
    is_infinite = form.facts.cardinality == tf.data.INFINITE_CARDINALITY
    is_unknown = form.facts.cardinality == tf.data.UNKNOWN_CARDINALITY
    if is_infinite or (is_unknown and splitting.repeats_for_ever(restored.pipeline_of(dataset))):
        raise ValueError("It is endless, so what is appended would never be read.")
    longer = Traits(traits.attributes).give_to(dataset.concatenate(pooled.to_dataset(rows, dataset.element_spec)))
    return encoding.encode(longer, options, rows_format.element_spec).client


def _with_more_rows(own_format: RowsFormat, own: Table, more: Table, traits: Traits, options: WriterOptions) -> Stored:
    """Joins two tables. Recorded batches go on reporting their size only if the new rows are such batches too."""
    table, header = writing.concatenate(own_format.leaves, [own, more]), dict(own_format.header)
    before = batches.stated(own_format, own.count)
    if before and (after := batches.measured(before.size, own_format.leaves, table)):
        header[batches.FIELD] = batches.to_field(after, table.count)
    elif not all(leaf.is_fixed for leaf in own_format.leaves):
        header.pop(batches.FIELD, None)
        traits = traits._replace(batch_size=0)
        if not any(traits):
            header.pop("traits", None)
    return stored_rows.for_header(header).write(table, options, traits.packed())
