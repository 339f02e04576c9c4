"""Implements `add_partitioned`. It sorts pooled examples into clients with no work by TensorFlow for each client."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization._graph.ir import arrays
from dataset_serialization._graph.runtime import restored
from dataset_serialization._io import memory
from dataset_serialization._options import WriterOptions
from dataset_serialization._progress import progress
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows import strings, writing
from dataset_serialization._rows import table as tables
from dataset_serialization._rows.table import Table
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._store.core import arguments, stored_rows
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.core.stored_rows import RowsFormat
from dataset_serialization._store.datasets import batches, decoding, encoding, keys, loading, pooled, splitting
from dataset_serialization._store.datasets.loading import Loader
from dataset_serialization._store.datasets.pooled import Pooled
from dataset_serialization._store.partitioning.schemes import Partition, Partitioner
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._structure import codec, coercion
from dataset_serialization._tensorflow import datasets, runtime, specs

_GATHERED_BYTES = 2**22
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
        examples, client_ids, partition = _assign(given, key_fn, drop_key)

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
                for rows, bounds in _grouped(table, partition):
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


def _assign(given: Any, key_fn: Any, drop_key: bool) -> tuple[Pooled, list[str], Partition]:
    """Returns the examples to store, the ids in sorted order, and the examples of each."""
    if datasets.is_dataset(given):
        pooled.check_dataset(given)
        count = int(given.cardinality())
    else:
        given = pooled.of_arrays(given)
        count = given.table.count
    if isinstance(key_fn, Partitioner):
        labels = None if key_fn.label is None else keys.Reader(given.element_spec, key_fn.label, "label")
        if count >= 0:
            key_fn.check_count(count)
        examples = given if isinstance(given, Pooled) else pooled.of_dataset(given)
        key_fn.check_count(examples.table.count)
        classes, ranks = labels.read(examples) if labels else ([], np.zeros(examples.table.count, np.int64))
        keys.check_are_classes(classes)
        return examples, key_fn.client_ids(), key_fn.partition(classes, ranks)
    reader = keys.Reader(given.element_spec, key_fn, "key_fn")
    examples = given if isinstance(given, Pooled) else pooled.of_dataset(given)
    values, ranks = reader.read(examples)
    field = None if callable(key_fn) else reader.field
    times = examples.times.get(examples.column_of(field)) if field else None
    if times is not None and times.dtype.kind == "M":
        values = np.char.encode(np.datetime_as_string(np.array(values, "M8[ns]"), "auto")).tolist()
    names = list(map(keys.to_id, values))
    # In the order of the store's index, where 7 and "7" are one client.
    positions = {name: position for position, name in enumerate(sorted(set(names)))}
    owners = np.array([positions[name] for name in names], np.int64)[ranks]
    partition = Partition.of_owners(owners, len(positions))
    return examples.without(field) if field and drop_key else examples, list(positions), partition


def _fitted(store: SqliteStore, writer: Writer, examples: Pooled, own_spec: Any) -> tuple[Table, RowsFormat]:
    """Returns the rows in the store's spec, which they set if it has none."""
    spec, table, shared = examples.element_spec, examples.table, store.spec_document()
    if codec.encode(spec) != shared and (shared is not None or own_spec is not None):
        target = encoding.fit(pooled.to_dataset(table[0:0], spec), shared, own_spec).element_spec
        picks = coercion.leaf_order(spec, target)
        columns = iter(table.columns)
        groups = [[next(columns) for _ in leaf_kinds.fields(arrays.leaves_of(leaf))] for leaf in specs.flatten(spec)]
        spec, table = target, Table(table.count, [column for pick in picks for column in groups[pick]])
    if shared is None:
        shared = codec.encode(spec)
        writer.set_spec(shared)
    return table, stored_rows.for_spec(shared, arrays.leaves_of(spec))


def _grouped(table: Table, partition: Partition) -> Iterator[tuple[Table, list[int]]]:
    """Yields the rows of the next few clients, with the bounds between those clients."""
    order, offsets, clients = partition.rows, strings.offsets_of(partition.sizes), len(partition.sizes)
    rows_at_once = max(1, _GATHERED_BYTES * table.count // max(table.nbytes, 1))
    first = 0
    with progress("Writing clients", clients) as advance:
        while first < clients:
            last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + rows_at_once, "right")) - 1)
            gathered = table[order[offsets[first] : offsets[last]]]
            _forget_pages(table)
            yield gathered, (offsets[first : last + 1] - offsets[first]).tolist()
            advance(last - first)
            first = last


def _forget_pages(table: Table) -> None:
    """Keeps the temporary files out of the process's resident memory."""
    for array in tables.describe(table)[1]:
        if mapped := memory.map_behind(array.data if isinstance(array, strings.Strings) else array):
            mapped.forget(0, len(mapped))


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
