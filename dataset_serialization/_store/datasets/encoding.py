"""Encodes a dataset as a stored client, in the smallest of the three forms that holds it. `decoding` lists them."""

import base64
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization import _writer
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import arrays, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.ir.row_sources import Batches, RowSource
from dataset_serialization._graph.write.capture import from_stages
from dataset_serialization._graph.write.recording import plain_rows
from dataset_serialization._options import WriterOptions
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Table
from dataset_serialization._saved_model import traits
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._store.core import arguments, stored, stored_rows
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.datasets import batches, decoding, graph_form, loading
from dataset_serialization._store.sqlite.store import SqliteStore, Writer
from dataset_serialization._structure import codec
from dataset_serialization._structure.coercion import coerce_dataset_elements
from dataset_serialization._tensorflow import datasets, runtime

_RECORD_ALL = WriterOptions(None, record="all", max_recorded_elements=None)


class Encoded(NamedTuple):
    """A client, and the JSON of its element spec."""

    spec_document: Any
    client: Stored


def put(
    store: SqliteStore,
    writer: Writer,
    client_id: str,
    dataset: tf.data.Dataset,
    options: WriterOptions,
    first_spec: Any = None,
) -> Facts:
    """Stores the dataset, and returns its facts. The first client sets the shared spec: `first_spec`, or its own."""
    client_id = arguments.client_id(client_id)
    shared = store.spec_document()
    with arguments.naming(client_id):
        datasets.check_is_dataset(dataset)
        encoded = encode(fit(dataset, shared, first_spec), options)
        if shared is None:
            writer.set_spec(encoded.spec_document)
        writer.put(client_id, encoded.client)
    return encoded.client.facts


def put_encoded(store: SqliteStore, writer: Writer, client_id: str, encoded: Encoded, options: WriterOptions) -> None:
    """Stores a client that a worker has encoded. It is not audited, since the worker is this user's own."""
    shared = store.spec_document()
    if shared is None:
        writer.set_spec(encoded.spec_document)
    with arguments.naming(client_id):
        client = encoded.client if shared is None else refit(encoded, shared, options)
        writer.put(client_id, client)


def refit(encoded: Encoded, shared: Any, options: WriterOptions) -> Stored:
    """Returns a client that this user's own worker wrote, in the spec whose JSON is `shared`."""
    if shared == encoded.spec_document:
        return encoded.client
    dataset = loading.as_written(decoding.decode(encoded.client), allow=None)
    return encode(fit(dataset, shared), options).client


def fit(dataset: tf.data.Dataset, shared: Any, first_spec: Any = None) -> tf.data.Dataset:
    """Returns the dataset in the spec whose JSON is `shared` or, if there is none, in `first_spec`."""
    if shared is None:
        return dataset if first_spec is None else _coerced(dataset, first_spec)
    encoder = codec.Encoder()
    if encoder.encode(dataset.element_spec) == shared:
        return dataset
    return _coerced(dataset, codec.decode(shared, known=encoder.classes))


def _coerced(dataset: tf.data.Dataset, element_spec: Any) -> tf.data.Dataset:
    """Returns the dataset in another spec, with its attributes."""
    return traits.copied(dataset, coerce_dataset_elements(dataset, element_spec))


def encode(dataset: tf.data.Dataset, options: WriterOptions, spec_document: Any = None) -> Encoded:
    """Returns a dataset as a stored client. Pass `spec_document` if it has stand-ins for its elements' classes."""
    datasets.check_is_dataset(dataset)
    document = codec.encode(dataset.element_spec) if spec_document is None else spec_document
    own = Traits.of(dataset, options)
    with runtime.on_host():
        pipeline, cardinality = _writer.prepare(dataset, options)
        return Encoded(document, of_pipeline(pipeline, document, cardinality, options, own))


def of_pipeline(
    pipeline: Pipeline, spec_document: Any, cardinality: int, options: WriterOptions, own: Traits = traits.NO_TRAITS
) -> Stored:
    """Returns the stored form of a pipeline that the writer has prepared: rows, else a graph, else a blob."""
    attributes = own.packed()
    marks: dict[str, Any] = {"traits": True} if attributes else {}
    if rows := _plain_rows_of(pipeline):
        header = {"options": base64.b64encode(rows.options).decode()} if rows.options else {}
        if rows.batches:
            marks[batches.FIELD] = batches.to_field(rows.batches, rows.table.count)
        rows_format = stored_rows.for_spec(spec_document, arrays.leaves_of(pipeline.element_spec), **header, **marks)
        return rows_format.write(rows.table, options, attributes)
    is_unseeded = bool(randomness.unseeded_ops(pipeline.nodes(), pipeline.library))
    facts = Facts(cardinality, pipeline.reads_outside_files, is_unseeded)
    if not pipeline.embedded:
        try:
            graph, own_header, parts = graph_form.write(
                pipeline, {"kind": stored.PIPELINE, "element_spec": spec_document, **marks}
            )
        except graph_form.TooLargeError:
            pass
        else:
            pieces = [[part] for part in (*parts, *filter(None, [attributes]))]
            chunks = stored.pack(
                graph, pieces, {**own_header, "cardinality": cardinality}, deflate=options.compression is not None
            )
            return Stored(graph, stored_rows.within_limit(chunks, options, len(graph)), facts)
    return Stored(b"", _writer.archive(pipeline, spec_document, cardinality, options, own).chunks, facts)


class _PlainRows(NamedTuple):
    """A pipeline that is nothing but its elements.

    Attributes:
        table: the elements.
        options: the dataset's `tf.data.Options`, as a message.
        batches: set if the elements are recorded batches.
    """

    table: Table
    options: bytes = b""
    batches: Batches | None = None


def table_of(dataset: tf.data.Dataset) -> Table:
    """Returns a dataset's elements as a table. It makes one pass, unless they are in memory already."""
    rows = None if datasets.overrides_iteration(dataset) else _plain_rows_of(from_stages.capture(dataset))
    rows = rows or _plain_rows_of(_writer.prepare(dataset, _RECORD_ALL)[0])
    if rows is None:
        raise TypeError(f"The elements {dataset.element_spec} hold no tensor.")
    return rows.table


def _plain_rows_of(pipeline: Pipeline) -> _PlainRows | None:
    """Returns the rows of a pipeline that is nothing but its elements and options, or None."""
    stage, options = pipeline.root, b""
    while stage.op in stage_table.OPTIONS and not stage.controls:
        options = stage.attr("serialized_options").s + options  # Messages merge, as the stages' options do.
        stage = stage.inputs[0]
    table = None if stage.controls else _table_of_stage(stage, arrays.leaves_of(pipeline.element_spec))
    return None if table is None else _PlainRows(table, options, row_sources.batches_of(stage))


def _table_of_stage(stage: Node, leaves: tuple[Leaf, ...]) -> Table | None:
    """Returns the table whose rows a source stage yields, all and in order, or None."""
    if stage.op in stage_table.MAP:
        source = RowSource.read_by(stage)
        is_whole = source and row_sources.is_every_number(stage.inputs[0], source.count)
        return source.table() if source and is_whole and _stored_alike(source.leaves, leaves) else None
    # Those two attributes steer tf.distribute, and rows have no place for them.
    if stage.op not in stage_table.FROM_SLICES or stage.attr("is_files").b or stage.attr("replicate_on_split").b:
        return None
    return plain_rows.table_of_slices(stage, leaves)


def _stored_alike(own: tuple[Leaf, ...], wanted: tuple[Leaf, ...]) -> bool:
    """Returns whether both kinds of leaves have the same columns."""
    # Shapes are not compared, since a store's spec may leave a size open that the client's has.
    return len(own) == len(wanted) and all(
        (one.kind, one.dtype) == (other.kind, other.dtype) and _stored_alike(one.parts, other.parts)
        for one, other in zip(own, wanted, strict=True)
    )
