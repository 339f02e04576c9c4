"""Turns tables of rows into a stream of Arrow batches. It needs no TensorFlow."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_serialization._arrow import layout, refusals
from dataset_serialization._arrow.layout import CLIENT_ID, FieldPath, Node, Notes
from dataset_serialization._errors import SerializationError
from dataset_serialization._progress import progress
from dataset_serialization._rows import checking
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.form import Form
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.strings import Array, Strings
from dataset_serialization._rows.table import Stacked, Table
from dataset_serialization._rows.writing import TableWriter

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ARROW_DTYPES = frozenset({*_INTEGERS, "bool", "float16", "float32", "float64", leaf_kinds.STRING})


@dataclasses.dataclass(frozen=True)
class Elements:
    """The elements to export.

    Attributes:
        document: the JSON of their spec.
        tables: their rows, each with its client's id or None. A table need only be valid until the next is taken.
        count: the number of rows, if it is known.
        are_clients: whether they come from a store, and so gain the column `client_id`.
        attributes: those of their dataset, or their store's metadata, which may have `text_fields` and `class_names`.
    """

    document: Any
    tables: Iterable[tuple[str | None, Table]]
    count: int | None = None
    are_clients: bool = False
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The rows of one batch. The clients, if any, have `sizes` of them in turn."""

    table: Table
    client_ids: Sequence[Any] = ()
    sizes: Sequence[int] = ()


def reader_of(elements: Elements, text: Iterable[str]) -> pa.RecordBatchReader:
    """Returns the elements as a stream that reads them as it goes. `text` names the string fields that are text."""
    try:
        leaves, root = Form(elements.document).leaves, layout.of_spec(elements.document)
    except SerializationError as error:
        raise TypeError(f"Arrow has no type for the elements. {error}") from error
    tensors = dict(_tensors_under(root, ()))
    _check_arrow_has(tensors)
    blocks = _blocks(leaves, elements.tables)
    # The schema comes before the rows, so only the first ones can show that a field needs its shape beside it.
    first = list(itertools.islice(blocks, any(map(_may_lose_sizes, tensors.values()))))
    shaped = {path for path, node in tensors.items() if _needs_its_shape(node, first)}
    converter = _Converter(root, _text_paths(tensors, text, elements), shaped, elements.are_clients)
    schema = converter.batch(_Block(TableWriter(leaves).finish()), 0).schema
    adds_ids = elements.are_clients and CLIENT_ID not in root.children
    schema = schema.with_metadata(Notes(root, adds_ids, _class_names(elements.attributes)).to_metadata(schema))

    def batches() -> Iterator[pa.RecordBatch]:
        first_row = 0
        with progress("Writing rows", elements.count) as advance:
            for block in itertools.chain(first, blocks):
                checking.check(leaves, block.table)
                yield converter.batch(block, first_row).replace_schema_metadata(schema.metadata)
                first_row += block.table.count
                advance(block.table.count)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _tensors_under(node: Node, path: FieldPath) -> Iterator[tuple[FieldPath, Node]]:
    """Yields each node that is not a struct, with its path."""
    for name, child in node.children.items():
        yield from _tensors_under(child, (*path, name)) if child.children else [((*path, name), child)]


def _check_arrow_has(tensors: Mapping[FieldPath, Any]) -> None:
    """Raises `TypeError` for a field that Arrow has no type for."""
    if not tensors:
        raise TypeError("The elements hold no tensor, so a table of them would have no column.")
    for path, node in tensors.items():
        if node.leaf.kind == leaf_kinds.DATASET:
            raise TypeError(f"The field {layout.dotted(path)!r} is a dataset. Batch or flatten it first.")
        if node.leaf.dtype not in _ARROW_DTYPES:
            raise TypeError(
                f"The field {layout.dotted(path)!r} has the dtype {node.leaf.dtype}, which Arrow lacks. Cast it, or "
                "leave it out, with a map first."
            )


def _text_paths(tensors: Mapping[FieldPath, Any], text: Iterable[str], elements: Elements) -> set[FieldPath]:
    """Returns the string fields that are text: those that `text` names, and those that came from text."""
    if not isinstance(text, Iterable):
        raise TypeError(f"text must be a list of fields' names, not {text!r:.100}.")
    strings = [path for path, node in tensors.items() if node.leaf.dtype == leaf_kinds.STRING]
    noted = elements.attributes.get("text_fields")
    noted = [tuple(path) for path in noted if isinstance(path, (list, tuple))] if isinstance(noted, list) else []
    found = {path for path in strings if path in noted or (elements.are_clients and path == (CLIENT_ID,))}
    for name in map(layout.name_of, [text] if isinstance(text, (str, bytes)) else text):
        named = [path for path in strings if any(layout.dotted(path[: n + 1]) == name for n in range(len(path)))]
        if not named and not (elements.are_clients and name == CLIENT_ID):
            raise ValueError(
                f"text has {name!r}, but the string fields are {list(map(layout.dotted, strings))!r:.500}."
            )
        found.update(named)
    return found


def _class_names(attributes: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the class names that came from a table. Those that Keras sets are a list, and name no field."""
    noted = attributes.get("class_names")
    return {
        label: names
        for label, names in (noted.items() if isinstance(noted, dict) else ())
        if isinstance(label, str) and isinstance(names, list) and all(isinstance(name, str) for name in names)
    }


def _may_lose_sizes(node: Any) -> bool:
    """Returns whether a dense field could have a shape such as (0, 5), of which lists keep only the 0."""
    return node.leaf.kind == leaf_kinds.DENSE and None in (node.leaf.shape or ())[1:]


def _needs_its_shape(node: Any, blocks: Sequence[_Block]) -> bool:
    """Returns whether a field is written as a struct of its flat values and its shape, in place of nested lists."""
    if not _may_lose_sizes(node):
        return node.leaf.shape is None
    shapes = (_shapes_of(block.table.columns[node.position], len(node.leaf.shape)) for block in blocks)
    return any(layout.first_shape_that_lists_lose(each, node.leaf.shape) for each in shapes)


def _blocks(leaves: Sequence[Leaf], tables: Iterable[tuple[str | None, Table]]) -> Iterator[_Block]:
    """Copies tables of any sizes into blocks of the usual size."""
    writer, size, client_ids, sizes = TableWriter(leaves), 0, [], []
    for client_id, table in tables:
        for piece in table.pieces(layout.BATCH_BYTES // 2) if table.count else ():
            writer.append(piece)
            client_ids.append(client_id)
            sizes.append(piece.count)
            size += piece.nbytes + piece.count * (4 + len(client_id or ""))
            if size >= layout.BATCH_BYTES // 2:
                table.forget_pages()
                yield _Block(writer.finish(), client_ids, sizes)
                writer, size, client_ids, sizes = TableWriter(leaves), 0, [], []
    if writer.count:
        yield _Block(writer.finish(), client_ids, sizes)


@dataclasses.dataclass(frozen=True)
class _Converter:
    """Converts blocks of rows to Arrow batches.

    Attributes:
        root: the tree of the elements.
        text: the string fields that are text.
        shaped: the fields that are written as their flat values and their shape.
        has_clients: whether a batch has the column `client_id`.
    """

    root: Node
    text: set[FieldPath]
    shaped: set[FieldPath]
    has_clients: bool

    def batch(self, block: _Block, first_row: int) -> pa.RecordBatch:
        """Converts a block. `first_row` is the number of its first row among all, for messages."""
        columns = {
            name: self._field(node, (name,), block.table, first_row) for name, node in self.root.children.items()
        }
        if self.has_clients:
            client_ids = _client_ids(block)
            if CLIENT_ID in columns:
                _check_are_the_ids(columns[CLIENT_ID], client_ids)
            else:
                columns = {CLIENT_ID: client_ids, **columns}
        return pa.record_batch(list(columns.values()), names=list(columns))

    def _field(self, node: Node, path: FieldPath, table: Table, first_row: int) -> pa.Array:
        if node.children:
            fields = [self._field(child, (*path, name), table, first_row) for name, child in node.children.items()]
            return pa.StructArray.from_arrays(fields, list(node.children))
        convert = functools.partial(self._tensors, node, path, table)
        return refusals.converted(convert, table.count, layout.dotted(path), first_row)

    def _tensors(self, node: Any, path: FieldPath, table: Table, count: int) -> pa.Array:
        """Converts the first `count` rows of a dense or ragged field."""
        fields = leaf_kinds.fields([node.leaf])
        own: list[Any] = [column[0:count] for column in table.columns[node.position : node.position + len(fields)]]
        flat, splits = _flat_array(own[0].values, path in self.text), own[1:]
        if path in self.shaped:
            return _with_shapes(flat, own[0])
        known = fields[0].shape or ()
        array = layout.as_tensors(flat, _shapes_of(own[0], len(known)), known, first_axis=1 if splits else 0)
        for column in reversed(splits):
            row_splits, offsets = checking.as_vectors(column)
            array = layout.as_lists(array, np.delete(np.diff(row_splits), offsets[1:-1] - 1))  # Not across two rows.
        return layout.as_lists(array, checking.lengths(splits[0]) - 1) if splits else array


def _flat_array(values: Array, is_text: bool) -> pa.Array:
    """Returns all the values of an array of any shape as one Arrow array."""
    if not isinstance(values, Strings):
        return pa.array(values.reshape(-1))
    values = values.trimmed()
    buffers = [None, pa.py_buffer(layout.narrow_offsets(values.offsets)), pa.py_buffer(values.data)]
    binary = pa.Array.from_buffers(pa.binary(), values.size, buffers)
    try:
        return binary.cast(pa.string()) if is_text else binary
    except pa.ArrowInvalid:
        raise refusals.Unfit("bytes that are not UTF-8 text", "Leave it out of text=, to keep it as bytes.") from None


def _shapes_of(column: Any, rank: int) -> np.ndarray:
    """Returns a matrix with the shape of each row of a column."""
    if isinstance(column, Stacked):
        return np.broadcast_to(np.array(column.values.shape[1:], np.int64), (len(column.values), rank))
    if column.shapes is None:
        return np.diff(column.offsets)[:, None]
    return checking.as_vectors(column.shapes)[0].reshape(len(column.offsets) - 1, rank)


def _with_shapes(flat: pa.Array, column: Any) -> pa.Array:
    """Returns a struct of each row's flat values and its shape. The rows may differ in rank."""
    if isinstance(column, Stacked) or column.shapes is None:
        shapes = _shapes_of(column, len(column.values.shape) - 1 if isinstance(column, Stacked) else 1)
        sizes, ranks, lengths = shapes.reshape(-1), np.full(*shapes.shape), shapes.prod(axis=1)
    else:
        sizes, ranks, lengths = (
            checking.as_vectors(column.shapes)[0],
            checking.lengths(column.shapes),
            np.diff(column.offsets),
        )
    parts = [layout.as_lists(flat, lengths), layout.as_lists(pa.array(sizes), ranks)]
    return pa.StructArray.from_arrays(parts, layout.SHAPED_PARTS)


def _client_ids(block: _Block) -> pa.Array:
    """Returns the id of each row's client."""
    try:
        client_ids = pa.array(block.client_ids, pa.string())
    except UnicodeError as error:
        raise ValueError(f"The id {error.args[1]!r} has a lone surrogate, which Arrow's text cannot hold.") from None
    return client_ids.take(np.repeat(np.arange(len(client_ids)), np.array(block.sizes, np.int64)))


def _check_are_the_ids(own: pa.Array, client_ids: pa.Array) -> None:
    """Refuses elements that have a field `client_id` of their own, unless it holds their clients' ids."""
    can_be_ids = pa.types.is_string(own.type) or pa.types.is_integer(own.type)
    if not can_be_ids or not own.cast(pa.string()).equals(client_ids):
        raise ValueError(
            f"The elements have a field {CLIENT_ID!r} with other values than their clients' ids, and a table cannot "
            "have two columns of that name. Rename it with preprocess() first."
        )
