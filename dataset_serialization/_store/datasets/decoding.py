"""Decodes a client's bytes. A store holds a client in one of three forms, and `decode` tells them apart.

    RowsClient    nothing but its elements, as a table
    GraphClient   a graph that many clients share, and this client's own constants
    BlobClient    a whole blob: a client with embedded files, a very large one, or one from version 1 of the store

Each form gives a pipeline that has been checked and audited as a blob's is. `loading` makes the dataset from that.
"""

import abc
import base64
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dataset_serialization import _reader
from dataset_serialization._container.manifest import Manifest
from dataset_serialization._errors import CorruptDataError, parsing
from dataset_serialization._graph.ir import arrays, build, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, constant, make
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._io import memory
from dataset_serialization._reader import Allow
from dataset_serialization._rows import checking, writing
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.table import Stacked, Table
from dataset_serialization._saved_model import file_members
from dataset_serialization._saved_model.traits import NO_TRAITS, Traits
from dataset_serialization._store.core import stored, stored_rows
from dataset_serialization._store.core.stored import Facts, Stored
from dataset_serialization._store.core.stored_rows import RowsFormat
from dataset_serialization._store.datasets import batches, graph_form
from dataset_serialization._structure import codec
from dataset_serialization._tensorflow import protos, variants


def decode(form: Stored) -> "Client":
    """Returns the client that the bytes hold. Its data is read, and its checksum checked, when it is first needed."""
    if rows_format := stored_rows.of_graph(form.graph):
        return RowsClient(form, rows_format)
    return GraphClient(form) if form.graph else BlobClient(form)


class Client(abc.ABC):
    """A stored client in any form.

    Attributes:
        form: the bytes that it was decoded from.
    """

    def __init__(self, form: Stored) -> None:
        self.form = form

    @property
    def header(self) -> dict[str, Any]:
        """The header of the graph that it shares with other clients. A blob shares none, so its header is empty."""
        return stored.open_graph(self.form.graph)[0] if self.form.graph else {}

    @property
    def writer(self) -> str:
        """The TensorFlow that wrote it, for messages."""
        return graph_form.writer_of(self.header)

    def spec_document(self) -> Any:
        """Returns the JSON of its element spec."""
        header = self.header
        if header["kind"] not in (stored.ROWS, stored.PIPELINE) or "element_spec" not in header:
            raise CorruptDataError("The store is damaged: the graph is not a client's.")
        return header["element_spec"]

    def traits(self) -> Traits:
        """Returns the attributes and the batch size that its dataset had."""
        if not self.header.get("traits"):
            return NO_TRAITS
        return Traits.unpacked(stored.unpack(self.form.graph, self.form.data)[1][-1])

    @abc.abstractmethod
    def cardinality(self) -> int:
        """Returns the cardinality that its own bytes state. Their checksum covers it, unlike the store's record."""

    @abc.abstractmethod
    def pipeline(self, allow: Allow, stand_ins: bool, unpack_files: bool = True) -> Pipeline:
        """Returns a new, audited pipeline of the client as it was written.

        Args:
            allow: the load policy.
            stand_ins: whether a class of the elements that is not loaded gets a stand-in.
            unpack_files: whether to write embedded files to disk. A pipeline that will not run needs none.
        """


class RowsClient(Client):
    """A client that is nothing but its elements. It holds no graph of the writer's, so there is nothing to audit."""

    def __init__(self, form: Stored, rows_format: RowsFormat) -> None:
        super().__init__(form)
        self.format = rows_format
        self._table: Table | None = None

    @classmethod
    def of_tables(cls, like: RowsFormat, tables: Sequence[Table]) -> "RowsClient":
        """Returns one client with the rows of tables that are checked already. It has no options or attributes."""
        rows_format = stored_rows.for_spec(like.element_spec, like.leaves)
        table = _concatenated(like.leaves, tables)
        client = cls(Stored(rows_format.graph, b"", Facts(table.count)), rows_format)
        client._table = table
        return client

    def table(self) -> Table:
        """Returns its rows, which are read and checked once."""
        if self._table is None:
            table, _ = self.format.read(self.form.data)
            checking.check(self.format.leaves, table)
            self._table = table
        return self._table

    @property
    def is_batched(self) -> bool:
        """Whether its header says that the rows are recorded batches."""
        return batches.FIELD in self.format.header

    def has_misstated_batches(self) -> bool:
        """Returns whether the header describes other batches than the rows are."""
        return self.is_batched and batches.are_misstated(self.format, self.table())

    def cardinality(self) -> int:
        return self.table().count

    def pipeline(self, allow: Allow, stand_ins: bool, unpack_files: bool = True) -> Pipeline:
        return self.pipeline_of(self.table(), stand_ins, shows_batch_size=not self.has_misstated_batches())

    def pipeline_of(self, table: Table, stand_ins: bool, shows_batch_size: bool) -> Pipeline:
        """Returns a pipeline of some or all of its rows. With `shows_batch_size`, it batches as the header says."""
        source = source_of(self.format.leaves, table)
        if shows_batch_size:
            source = dataclasses.replace(source, batches=batches.stated(self.format, table.count))
        pipeline = rows_pipeline(self.format, source, constant(table.count, tf.int64))
        pipeline.element_spec = codec.decode(self.format.element_spec, stand_ins=stand_ins)
        return pipeline


class GraphClient(Client):
    """A client that is a shared graph and its own constants. `graph_form` has the encoding."""

    def cardinality(self) -> int:
        with parsing("the stored data"):
            return stored.unpack(self.form.graph, self.form.data)[0]["cardinality"]

    def pipeline(self, allow: Allow, stand_ins: bool, unpack_files: bool = True) -> Pipeline:
        pipeline = graph_form.read(self.form)
        pipeline.element_spec = codec.decode(self.spec_document(), stand_ins=stand_ins)
        _reader.approve(pipeline, allow, self.writer)
        file_members.warn_about_outside(pipeline.outside_files)
        return pipeline


class BlobClient(Client):
    """A client that is a whole blob, as `serialize_dataset` writes one."""

    @functools.cached_property
    def _manifest(self) -> Manifest:
        return _reader.read_manifest(self.form.data)

    def spec_document(self) -> Any:
        return self._manifest.element_spec

    def traits(self) -> Traits:
        return _reader.read_contents(self.form.data).traits()

    def cardinality(self) -> int:
        return self._manifest.cardinality

    def pipeline(self, allow: Allow, stand_ins: bool, unpack_files: bool = True) -> Pipeline:
        contents = _reader.read_contents(self.form.data, stand_ins=stand_ins)
        _reader.load(contents, allow, unpack=unpack_files)
        file_members.warn_about_outside(contents.manifest.outside_files)
        return contents.pipeline


def _concatenated(leaves: Sequence[Leaf], tables: Sequence[Table]) -> Table:
    """Returns the tables as one. Numbers of fixed shapes are copied only once, to where TensorFlow can share them."""
    if len(tables) == 1:
        return tables[0]
    if not all(field.is_fixed and field.dtype != leaf_kinds.STRING for field in leaf_kinds.fields(leaves)):
        return writing.concatenate(leaves, tables)
    count, columns = sum(table.count for table in tables), []
    for pieces in zip(*(table.columns for table in tables), strict=True):
        values: list[Any] = [piece.values for piece in pieces]
        buffer = memory.aligned_buffer(sum(each.nbytes for each in values)).view(values[0].dtype)
        columns.append(Stacked(np.concatenate(values, out=buffer.reshape(count, *values[0].shape[1:]))))
    return Table(count, columns)


def source_of(leaves: Sequence[Leaf], table: Table) -> RowSource:
    """Returns a source whose constants hold a copy of the table."""
    source = RowSource.of_table(leaves, table)
    # As tensors, so that the dataset does not also keep the bytes that they were copied from.
    return RowSource(source.leaves, source.layout, [Node("Const", value=node.tensor()) for node in source.constants])


def rows_pipeline(rows_format: RowsFormat, source: RowSource, count: Node) -> Pipeline:
    """Returns a pipeline that yields the source's `count` rows. A template passes placeholders for both."""
    library, numbers = Library(), build.numbers(0, 0)
    numbers.set_input("stop", count)
    root = source.to_stage(library) if source.is_stacked else source.look_up(numbers, library)
    if options := _checked_options(rows_format):
        root = make(stage_table.OPTIONS.op, [root], serialized_options=options, **variants.structure(source.flat_specs))
    return Pipeline(root, library, codec.decode(rows_format.element_spec, stand_ins=True))


@functools.lru_cache(maxsize=16)
def _checked_options(rows_format: RowsFormat) -> bytes:
    """Checks what all the clients of a format have in common, and returns their options."""
    with parsing("the clients' columns"):
        if arrays.leaves_of(codec.decode(rows_format.element_spec, stand_ins=True)) != rows_format.leaves:
            raise CorruptDataError("The store is damaged: the columns do not fit the element spec.")
        options = base64.b64decode(rows_format.header.get("options", ""))
        protos.DatasetOptions.FromString(options)
    return options
