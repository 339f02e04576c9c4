"""Finds the file names that a pipeline opens."""

import dataclasses
import functools
import os
import re
import sys
import urllib.parse
from collections.abc import Callable

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.analysis import effects, string_sources
from dataset_serialization._graph.analysis.string_sources import Strings, Tracer
from dataset_serialization._graph.ir import ops, path_functions, path_grants, path_maps, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline
from dataset_serialization._io import file_io
from dataset_serialization._tensorflow import tensors

# Ops that open the named files and no others.
READING_ONE_FILE = stage_table.READING_RECORDS | {"InitializeTableFromTextFileV2", "ReadFile"}
FOLDER_READER = stage_table.LOAD.op
EMBEDDABLE = READING_ONE_FILE | {FOLDER_READER}
LISTINGS = string_sources.LISTINGS
_OWN_FUNCTIONS = (path_functions.ABSOLUTE_PATH, path_maps.MAPPED_PATH, path_grants.CONFINED_PATH)


@dataclasses.dataclass
class PathUse:
    """One input of one op that holds file names.

    Attributes:
        node: the op, in the pipeline or in a function.
        position: which of its inputs.
        function: the function that the op is in, if any.
        stages: the stages that run the op.
        embedded: whether it opens only the blob's own copies.
        names: the names that it is known to open.
    """

    node: Node
    position: int
    function: str | None
    stages: list[Node]
    embedded: bool
    names: Strings

    @property
    def is_made_absolute(self) -> bool:
        """Whether one of the package's functions has already made the names absolute."""
        return self.node.inputs[self.position].op.startswith(_OWN_FUNCTIONS)

    @functools.cached_property
    def paths(self) -> list[str]:
        encoding, errors = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
        return [name.decode(encoding, errors) for name in self.names.values]  # Twice as fast as `os.fsdecode`.


def opens_files(pipeline: Pipeline) -> bool:
    """Whether any op of the pipeline is of a kind that can name a file, in an input or in an attribute."""
    return not pipeline.op_names().isdisjoint({*ops.PATH_INPUTS, *effects.FILE_ATTRS})


def find(pipeline: Pipeline, tracer: Tracer, with_names: bool = True) -> list[PathUse]:
    """Returns each input that holds file names. Without `with_names`, their values are not looked for."""
    return [
        _describe(pipeline, tracer, node, ops.input_positions(node.definition, name)[0], with_names)
        for node in tracer.program.nodes
        if node.op in ops.PATH_INPUTS and not is_memory_cache(node)
        for name in ops.PATH_INPUTS[node.op]
    ]


def is_memory_cache(node: Node) -> bool:
    """Whether the node is a `cache` with no file."""
    return node.op in stage_table.CACHE and _is_empty_string(node.inputs[1])


def _is_empty_string(node: Node) -> bool:
    return node.op == "Const" and node.dtype == ops.STRING and tensors.strings(node.tensor()) == [b""]


def _describe(pipeline: Pipeline, tracer: Tracer, node: Node, position: int, with_names: bool) -> PathUse:
    source = node.inputs[position]
    embedded = source.op in pipeline.embedded
    names = _names(pipeline.library, tracer, node, source) if with_names and not embedded else Strings([], embedded)
    return PathUse(
        node, position, tracer.program.owners.get(node), tracer.program.stages_running(node), embedded, names
    )


def _names(library: Library, tracer: Tracer, node: Node, source: Node) -> Strings:
    """Returns the names that reach `node` from `source`, through the package's own path functions."""
    if source.op not in library or not source.op.startswith(_OWN_FUNCTIONS):
        names = tracer.strings(source)
        return (
            _changed(names, lambda values: list(map(_without_sqlite_uri, values)))
            if node.op in stage_table.SQL
            else names
        )
    names, function = _names(library, tracer, node, source.inputs[0]), library[source.op]
    if source.op.startswith(path_maps.MAPPED_PATH):
        return _changed(names, functools.partial(path_maps.apply, path_maps.rules_of(function)))
    if source.op.startswith(path_grants.CONFINED_PATH):
        return dataclasses.replace(names, values=path_grants.grant_of(function).judge(names.values))
    folder = path_functions.parameter_of(function).string_val[0]
    kept = (b"", b":memory:") if node.op in stage_table.SQL else (b"",)

    def absolute(name: bytes) -> bytes:
        return name if name in kept or file_io.is_absolute(os.fsdecode(name)) else folder + name

    return _changed(names, lambda values: list(map(absolute, values)))


def _changed(names: Strings, change: Callable[[list[bytes]], list[bytes]]) -> Strings:
    return dataclasses.replace(names, values=change(names.values), examples=change(names.examples))


class MissingFileError(SerializationError, FileNotFoundError):
    """A file to be embedded does not exist."""


def missing_file(reader: str, path: str) -> MissingFileError:
    """Returns the error for a file that cannot be embedded."""
    return MissingFileError(
        f"{reader} reads {path!r}, which is missing or is not a file, so it cannot be embedded. Restore it, or leave "
        "it out of the pipeline."
    )


def _without_sqlite_uri(name: bytes) -> bytes:
    """Returns the path in the name of a database, which `SqlDataset` also takes as a `file:` URI."""
    return (
        urllib.parse.unquote_to_bytes(re.sub(path_functions.SQLITE_URI.encode(), rb"\2", name))
        if name.startswith(b"file:")
        else name
    )
