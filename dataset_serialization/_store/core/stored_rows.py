"""Writes and reads a client that is nothing but its elements. Neither needs TensorFlow."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from dataset_serialization._errors import parsing
from dataset_serialization._io.file_io import CHUNK_BYTES, Buffer
from dataset_serialization._options import WriterOptions
from dataset_serialization._rows import leaves as leaf_kinds
from dataset_serialization._rows.leaves import Leaf
from dataset_serialization._rows.packing import Packer
from dataset_serialization._rows.table import Table
from dataset_serialization._store.core import stored
from dataset_serialization._store.core.stored import Facts, Stored


class RowsFormat:
    """Writes and reads the clients that share one graph.

    Attributes:
        header: that of the graph, with its `element_spec` as JSON.
    """

    def __init__(self, graph: bytes) -> None:
        self.graph = graph
        self.header = stored.open_graph(graph)[0]
        with parsing("the clients' columns"):
            self.element_spec = self.header["element_spec"]
            self.leaves = leaf_kinds.from_json(self.header["leaves"])
            self._packer = Packer(self.leaves)

    def write(self, table: Table, options: WriterOptions, attributes: Buffer = b"") -> Stored:
        """Returns the table as a stored client. `attributes` is what `Traits.packed` returns."""
        return self._of_pieces(self._packer.chunks(table), table.count, options, attributes)

    def write_runs(self, table: Table, bounds: Sequence[int], options: WriterOptions) -> Iterator[Stored]:
        """Yields a client for the rows between each two bounds."""
        runs = zip(self._packer.chunks_of_runs(table, bounds), itertools.pairwise(bounds), strict=True)
        return (self._of_pieces(pieces, stop - start, options, b"") for pieces, (start, stop) in runs)

    def _of_pieces(self, pieces: list[Buffer], count: int, options: WriterOptions, attributes: Buffer) -> Stored:
        """Returns a stored client from the packed pieces of its rows."""
        size = sum(map(len, pieces))
        if size < CHUNK_BYTES and not attributes and options.compression is None:
            data = stored.pack_one(self.graph, pieces)
            options.check_size(len(data))
            return Stored(self.graph, data, Facts(count))
        parts: list[Sequence[Buffer]] = [pieces, [attributes]] if attributes else [pieces]
        chunks = stored.pack(self.graph, parts, deflate=options.compression is not None)
        return Stored(self.graph, within_limit(chunks, options), Facts(count))

    def read(self, data: Buffer) -> tuple[Table, Buffer]:
        """Returns views of the data: the rows, and the dataset's attributes."""
        _, parts = stored.unpack(self.graph, data)
        return self._packer.unpack(parts[0] if parts else b""), parts[1] if len(parts) > 1 else b""


def for_spec(element_spec: Any, leaves: Sequence[Leaf], **more: Any) -> RowsFormat:
    """Returns the format for elements whose spec has that JSON. `more` goes into the graph's header."""
    header = {"kind": stored.ROWS, "element_spec": element_spec, "leaves": leaf_kinds.to_json(leaves), **more}
    return for_header(header)


def for_header(header: dict[str, Any]) -> RowsFormat:
    """Returns the format whose graph has this header."""
    return _for_header(json.dumps(header))


@functools.lru_cache(maxsize=16)
def _for_header(header: str) -> RowsFormat:
    return RowsFormat(stored.make_graph(json.loads(header)))


@functools.lru_cache(maxsize=16)
def of_graph(graph: bytes) -> RowsFormat | None:
    """Returns the format of the clients that share this graph, or None if they are not rows."""
    return RowsFormat(graph) if graph and stored.open_graph(graph)[0]["kind"] == stored.ROWS else None


def within_limit(chunks: Iterator[Buffer], options: WriterOptions, size: int = 0) -> Iterator[Buffer]:
    """Passes the chunks on, and raises once they pass the size limit. `size` bytes count as written already."""
    for chunk in chunks:
        size += len(chunk)
        options.check_size(size)
        yield chunk
