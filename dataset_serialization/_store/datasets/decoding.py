"""From a client's stored form to its pipeline. Each of the three forms is checked and audited as a blob is."""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._archive import file_members
from dataset_serialization._archive.traits import NO_TRAITS, Traits
from dataset_serialization._errors import CorruptDataError, SerializationError, parsing
from dataset_serialization._graph.loading import binding
from dataset_serialization._graph.model import arrays, row_sources
from dataset_serialization._graph.model.pipeline import Library, Node, Pipeline, constant, make
from dataset_serialization._graph.model.row_sources import RowSource
from dataset_serialization._reader import Allow
from dataset_serialization._rows import checking
from dataset_serialization._rows.table import Table
from dataset_serialization._store import stored, stored_rows
from dataset_serialization._store.datasets import batches, graph_form
from dataset_serialization._store.stored import Stored
from dataset_serialization._store.stored_rows import RowsFormat
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import protos, runtime, variants


def to_dataset(client: Stored, allow: Allow, stand_ins: bool = False) -> tf.data.Dataset:
    """Returns the client's dataset as it was written, with no step and no seed."""
    with runtime.on_host():
        pipeline = to_pipeline(client, allow, stand_ins)
        is_rows = stored_rows.of_graph(client.graph) is not None
        guarded = pipeline if is_rows else _reader.audit_of(pipeline).guarded(allow)
    return traits_of(client).give_to(bind(pipeline, guarded, client))


def bind(pipeline: Pipeline, guarded: Pipeline, client: Stored) -> tf.data.Dataset:
    """Builds a client's dataset. Its bytes have matched their checksum by now, so a failure here is not damage."""
    try:
        return binding.bind(pipeline, guarded)
    except tf.errors.OpError as error:
        raise SerializationError(
            f"TensorFlow {tf.__version__} cannot build its graph (the writer had {writer_of(client)}): {error.message}"
        ) from error


def traits_of(client: Stored) -> Traits:
    if not client.graph:
        return _reader.read_contents(client.data).traits()
    if not stored.open_graph(client.graph)[0].get("traits"):
        return NO_TRAITS
    return Traits.unpacked(stored.unpack(client.graph, client.data)[1][-1])


def to_pipeline(client: Stored, allow: Allow, stand_ins: bool, to_run: bool = True) -> Pipeline:
    """Returns a pipeline that has passed the audit. Only `to_run` unpacks embedded files."""
    if rows_format := stored_rows.of_graph(client.graph):
        table = table_of(rows_format, client)
        return rows_pipeline(rows_format, table, stand_ins, not batches.are_misstated(rows_format, table))
    if client.graph:
        pipeline, _ = graph_form.read(client)
        pipeline.element_spec = codec.decode(spec_document(client), stand_ins=stand_ins)
        _reader.approve(pipeline, allow, writer_of(client))
        files = pipeline.outside_files
    else:
        contents = _reader.read_contents(client.data, stand_ins=stand_ins)
        _reader.load(contents, allow, unpack=to_run)
        pipeline, files = contents.pipeline, contents.manifest.outside_files
    file_members.warn_about_outside(files)
    return pipeline


def spec_document(client: Stored) -> Any:
    if not client.graph:
        return _reader.read_manifest(client.data).element_spec
    header = stored.open_graph(client.graph)[0]
    if header["kind"] not in (stored.ROWS, stored.PIPELINE) or "element_spec" not in header:
        raise CorruptDataError("The store is damaged: the graph is not a client's.")
    return header["element_spec"]


def recorded_cardinality(client: Stored) -> int:
    """Returns the cardinality that the client's own bytes state, which their checksum covers."""
    if rows_format := stored_rows.of_graph(client.graph):
        return rows_format.read(client.data)[0].count
    if not client.graph:
        return _reader.read_manifest(client.data).cardinality
    with parsing("the stored data"):
        return stored.unpack(client.graph, client.data)[0]["cardinality"]


def writer_of(client: Stored) -> str:
    header = stored.open_graph(client.graph)[0] if client.graph else {}
    return f"TensorFlow {header.get('tensorflow', 'of an unknown version')}"


def table_of(rows_format: RowsFormat, client: Stored) -> Table:
    table, _ = rows_format.read(client.data)
    checking.check(rows_format.leaves, table)
    return table


def rows_pipeline(rows_format: RowsFormat, table: Table, stand_ins: bool, shows_batch_size: bool) -> Pipeline:
    """Returns a pipeline of the table's rows. With `shows_batch_size`, it batches them again as the header says."""
    source = _source(rows_format.leaves, table)
    if shows_batch_size:
        source = dataclasses.replace(source, batches=batches.stated(rows_format, table.count))
    pipeline = pipeline_over(rows_format, source, constant(table.count, tf.int64))
    pipeline.element_spec = codec.decode(rows_format.element_spec, stand_ins=stand_ins)
    return pipeline


def pipeline_over(rows_format: RowsFormat, source: RowSource, count: Node) -> Pipeline:
    """The source's arrays and the count of its rows need not be constants."""
    library, numbers = Library(), row_sources.numbers(0, 0)
    numbers.set_input("stop", count)
    root = source.to_stage(library) if source.is_stacked else source.look_up(numbers, library)
    if options := _checked_options(rows_format):
        root = make("OptionsDataset", [root], serialized_options=options, **variants.structure(source.flat_specs))
    return Pipeline(root, library, codec.decode(rows_format.element_spec, stand_ins=True))


def of_table(table: Table, element_spec: Any, seen_as: Any = None) -> tf.data.Dataset:
    """Returns a dataset of the rows. `seen_as` is another spec with the same flat tensors."""
    library = Library()
    root = _source(arrays.leaves_of(element_spec), table).to_stage(library)
    pipeline = Pipeline(root, library, element_spec if seen_as is None else seen_as)
    return binding.bind(pipeline, pipeline)


def _source(leaves: Sequence[Any], table: Table) -> RowSource:
    source = RowSource.of_table(leaves, table)
    # As tensors, so that the dataset does not also keep the bytes that they were copied from.
    return RowSource(source.leaves, source.layout, [Node("Const", value=node.tensor()) for node in source.constants])


@functools.lru_cache(maxsize=16)
def _checked_options(rows_format: RowsFormat) -> bytes:
    """Checks what all the clients of a format have in common, and returns their options."""
    with parsing("the clients' columns"):
        if arrays.leaves_of(codec.decode(rows_format.element_spec, stand_ins=True)) != rows_format.leaves:
            raise CorruptDataError("The store is damaged: the columns do not fit the element spec.")
        options = base64.b64decode(rows_format.header.get("options", ""))
        protos.DatasetOptions.FromString(options)
    return options
