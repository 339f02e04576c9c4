"""Writes a dataset as a blob.

`_graph.write.preparation` captures the dataset and runs the passes. `archive` then lays the pipeline out as the members
of a zip, which is made piece by piece as its consumer asks, so that large tensors are not copied.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from typing_extensions import Unpack

from dataset_serialization._container import limits, manifest, notes, zip_writer
from dataset_serialization._errors import SerializationError, SizeLimitError
from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write import preparation
from dataset_serialization._graph.write.recording import recorder
from dataset_serialization._io import file_io, urls
from dataset_serialization._options import (
    DEFAULT_MAX_BYTES,
    LaterKeywords,
    WriterKeywords,
    WriterOptions,
    shows_writer_options,
)
from dataset_serialization._rows.spooling import OpenFile
from dataset_serialization._saved_model import file_members, saved_model, tensor_members
from dataset_serialization._saved_model.traits import NO_TRAITS, Traits
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import datasets, runtime, variants
from dataset_serialization._version import VERSION

_WRITER = {"dataset_serialization": VERSION, "numpy": np.__version__, "tensorflow": tf.__version__}
_COUNTED_BYTES = 2**26  # A blob up to this size is finished even past the limit, so that the error has its size.


@dataclasses.dataclass
class Blob:
    """A blob that is ready to be written.

    Attributes:
        chunks: the bytes. They can be read once, and are views of the large tensors.
        recorded_counts: how many elements each recorded stage gave.
        code: the pickled Python functions that its stages call, which only a pickle carries.
    """

    manifest: manifest.Manifest
    chunks: Iterator[file_io.Buffer]
    recorded_counts: Sequence[int] = ()
    code: bytes = b""


@shows_writer_options(before="metadata")
def serialize_dataset(
    dataset: tf.data.Dataset,
    max_serialized_size_bytes: int | None = DEFAULT_MAX_BYTES,
    *,
    metadata: Mapping[str, Any] | None = None,
    **options: Unpack[LaterKeywords],
) -> bytes:
    """Returns a dataset as bytes: a zipped SavedModel of its graph.

    Args:
        dataset: an eager dataset, or one of a `tf.compat.v1` graph.
        max_serialized_size_bytes: the largest blob to write. None lifts the limit.
        record: "python" stores the output of the stages that cannot travel, with a `RecordedStageWarning`, and keeps
            the rest lazy. It refuses to freeze a shuffle or a random op in doing so, which "frozen" allows.
            "all" stores the elements of the whole pipeline. "never" refuses such a stage.
        max_recorded_elements: the most elements to record. None lifts the limit.
        embed_files: whether the blob carries the files that the pipeline reads, or only their paths.
        compression: None or "deflate".
        attributes: whether the dataset's public attributes travel, such as the `class_names` that Keras sets.
        metadata: your own notes, which `inspect_dataset` shows: a dict of what JSON can hold, and NumPy arrays.

    Raises:
        SerializationError: the pipeline cannot travel. The message names the stage.
        SizeLimitError: one of the two limits was passed.

    Example:
        >>> blob = ds.serialize_dataset(tf.data.Dataset.range(3).map(lambda x: 2 * x))
        >>> [int(number) for number in ds.deserialize_dataset(blob)]
        [0, 2, 4]
    """
    return b"".join(write_blob(dataset, WriterOptions(max_serialized_size_bytes, **options), metadata).chunks)


@shows_writer_options(before="metadata")
def save_dataset(
    dataset: tf.data.Dataset,
    path: file_io.Path,
    *,
    metadata: Mapping[str, Any] | None = None,
    storage_options: urls.StorageOptions = None,
    **options: Unpack[WriterKeywords],
) -> None:
    """Streams the bytes of `serialize_dataset` to a file or a URL, and takes the same options.

    The file is replaced atomically: a save that fails or is killed leaves the old one whole. A recording goes to the
    disk as it runs, so it may be larger than memory.

    Args:
        storage_options: for fsspec, which serves any URL that comes with them or that `tf.io.gfile` does not reach.

    Example:
        >>> ds.save_dataset(tf.data.Dataset.range(3), "numbers.zip", metadata={"split": "train"})
        >>> ds.inspect_dataset("numbers.zip").metadata
        {'split': 'train'}
    """
    checked = WriterOptions(**options)
    datasets.check_is_dataset(dataset)
    with file_io.replacing(path, storage_options) as location:
        location.check_writable()  # Before a generator is spent.
        location.replace(write_blob(dataset, checked, metadata, location.new_spool).chunks)


def write_blob(
    dataset: tf.data.Dataset,
    options: WriterOptions,
    metadata: Mapping[str, Any] | None = None,
    open_spool: OpenFile | None = None,
) -> Blob:
    """Returns the blob of a dataset. A large recording goes to files from `open_spool`, or else stays in memory."""
    datasets.check_is_dataset(dataset)
    element_spec, notes_of_user = _encoded_spec(dataset.element_spec), notes.encode_metadata(metadata)
    traits = Traits.of(dataset, options)
    with runtime.on_host(), recorder.spooling_to(open_spool):
        pipeline, cardinality = prepare(dataset, options)
        return archive(pipeline, element_spec, cardinality, options, traits, notes_of_user)


def _encoded_spec(element_spec: Any) -> Any:
    """Returns the JSON of an element spec. One with the user's classes is read back, before anything is recorded."""
    encoder = codec.Encoder()
    encoded = encoder.encode(element_spec)
    if encoder.classes:
        try:
            codec.decode(json.loads(json.dumps(encoded)), known=encoder.classes)
        except SerializationError as error:
            raise SerializationError(
                f"The element spec {element_spec!r:.200} could not be read back, even here: {error} Map the elements "
                "to plain dicts or tuples first."
            ) from error
    return encoded


def prepare(dataset: tf.data.Dataset, options: WriterOptions) -> tuple[Pipeline, int]:
    """Returns a pipeline that means the same in any process, and its cardinality."""
    pipeline = preparation.prepare(dataset, options)
    if rows := RowSource.of_whole(pipeline.root):
        return pipeline, rows.count
    return pipeline, variants.cardinality(evaluation.variant_of(pipeline.root, pipeline.library))


def archive(
    pipeline: Pipeline,
    element_spec: object,
    cardinality: int,
    options: WriterOptions,
    traits: Traits = NO_TRAITS,
    metadata: bytes = b"",
) -> Blob:
    """Lays a prepared pipeline out as a blob. `element_spec` is the JSON that `codec.encode` returns."""
    nodes = pipeline.nodes()
    functions = pipeline.library.reachable(nodes)
    rows = RowSource.of_whole(pipeline.root)
    large = tensor_members.choose(nodes, set(rows.constants) if rows else ())
    encoded = _encoded_tensors(large, nodes)
    entries = [tensor.entry for tensor in encoded]
    graph, names = saved_model.encode(pipeline, functions, large, entries, element_spec)
    embedded = {names[function]: group for function, group in pipeline.embedded.items() if function in names}
    groups = list(embedded.values())
    described = manifest.Manifest(
        element_spec,
        cardinality,
        tensors=entries,
        files=file_members.entries(groups),
        outside_files=pipeline.outside_files,
        path_functions=list(embedded),
        reads_outside_files=pipeline.reads_outside_files,
        recorded=pipeline.recorded,
        unseeded=randomness.unseeded_ops(nodes, pipeline.library),
        rows=rows.layout_among(large) if rows else None,
        batch_size=traits.batch_size or (rows.batches.size if rows and rows.batches else None),
        ends_in_batch=bool(traits.batch_size),
        writer=_WRITER,
    )
    small = _small_members(described, graph, traits.attributes, metadata)
    largest, others = tensor_members.in_order(encoded)
    members = itertools.chain(largest, small, others, file_members.members(groups))
    data_bytes = sum(sum(tensor.sizes) for tensor in encoded) + sum(file.size or 0 for g in groups for file in g)
    if options.compression is None and data_bytes > _COUNTED_BYTES:
        options.check_size(data_bytes)
    chunks = zip_writer.write(_on_host(members, pipeline), deflate=options.compression == "deflate")
    return Blob(described, _within_limit(chunks, options), pipeline.recorded_counts, pipeline.code)


def _encoded_tensors(large: Sequence[Node], nodes: Sequence[Node]) -> list[tensor_members.Encoded]:
    """Returns the large constants as members. Those that are the offsets of rows may be stored more compactly."""
    sources = filter(None, (RowSource.read_by(node) for node in nodes if node.op in stage_table.MAP))
    offsets = {node for source in sources for node in source.offsets}
    return [tensor_members.Encoded(node.value, node in offsets) for node in large]


def _small_members(
    described: manifest.Manifest, graph: bytes, attributes: bytes, metadata: bytes
) -> list[zip_writer.Member]:
    """Returns the members that hold no tensor and no file, after checking them against the reader's limits."""
    small = {manifest.NAME: described.to_bytes(), saved_model.NAME: graph, **saved_model.empty_checkpoint()}
    limits.check(f"bytes in {manifest.NAME}", len(small[manifest.NAME]), limits.MAX_MANIFEST_BYTES, SizeLimitError)
    for name, data in ((notes.ATTRIBUTES, attributes), (notes.METADATA, metadata)):
        if data:
            limits.check(f"bytes in {name}", len(data), notes.MAX_BYTES, SizeLimitError)
            small[name] = data
    return [zip_writer.member(name, data) for name, data in small.items()]


def _on_host(members: Iterator[zip_writer.Member], pipeline: Pipeline) -> Iterator[zip_writer.Member]:
    """Yields the members, and encodes each one on the CPU when its turn comes.

    `pipeline` is an argument only so that its tensors and embedded files stay alive until then.
    """
    yield from members if tf.executing_eagerly() else runtime.each_on_host(members)


def _within_limit(chunks: Iterator[file_io.Buffer], options: WriterOptions) -> Iterator[file_io.Buffer]:
    """Yields the chunks, and raises `SizeLimitError` if they add up to more than the caller allows."""
    size, limit = 0, options.max_serialized_size_bytes
    for chunk in chunks:
        size += len(chunk)
        if limit is None or size <= limit:
            yield chunk
        elif size > _COUNTED_BYTES:
            options.check_size(size)
    options.check_size(size, exact=True)
