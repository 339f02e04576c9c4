"""Finds out what a blob holds and which permissions it needs, without running it."""

import collections
import contextlib
import dataclasses
import html
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dataset_serialization import _misuse, _pickling, _presentation, _reader
from dataset_serialization._container.zip_reader import Archive
from dataset_serialization._errors import parsing
from dataset_serialization._graph.analysis import arguments
from dataset_serialization._graph.ir import stage_table
from dataset_serialization._graph.ir.pipeline import Node, Pipeline, topological_order
from dataset_serialization._graph.read import grants
from dataset_serialization._graph.read.audit import Audit, is_remote
from dataset_serialization._io import file_io, urls
from dataset_serialization._options import NETWORK
from dataset_serialization._saved_model import saved_model
from dataset_serialization._tensorflow import runtime


@dataclasses.dataclass(frozen=True)
class Stage:
    """One line of the tree of stages.

    Attributes:
        name: the name that users know, such as `shuffle`.
        op: TensorFlow's op.
        depth: 0 for the last stage, 1 for its inputs, and so on.
        inner: the stages inside its functions.
        repeated: whether it is an input that was listed before. Its own inputs are not listed again.
        arguments: what it was called with, by TensorFlow's names. Functions, data and defaults are left out.
    """

    name: str
    op: str
    depth: int
    inner: tuple[str, ...] = ()
    repeated: bool = False
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __reduce__(self) -> Any:
        return _pickling.unpickle_inspected, ("Stage", vars(self))


@dataclasses.dataclass(frozen=True)
class File:
    """A file that the pipeline reads. Its size is None for a URL, or if the writer did not have it."""

    path: str
    size: int | None
    embedded: bool

    def __reduce__(self) -> Any:
        return _pickling.unpickle_inspected, ("File", vars(self))


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """What `inspect_dataset` found. It prints as a summary, in a terminal and in a notebook.

    Attributes:
        format_version: 0 for a blob of TensorFlow Federated.
        writer: the version of each package that wrote the blob, by its name.
        element_spec: the spec, with a placeholder for each class that is not loaded.
        cardinality: as `tf.data.Dataset.cardinality`: -1 is infinite, and -2 is unknown.
        stages: the tree of stages, from the last one, each before its inputs. Each has `name`, `op`, `depth`,
            `inner`, `repeated` and `arguments`.
        sizes: the stored bytes of the "graph", the "tensors", the "files" and the "other" parts. They add up to
            the size of the blob.
        recorded: the names of the stages whose output was stored.
        files: the known files that the pipeline reads. Each has `path`, `size` and `embedded`.
        needs: what `allow` must hold. An op that is never allowed is listed too.
        metadata: the writer's own notes.
        read_from: the folders of the outside files that are known. A reader that is given these needs no
            "read_files", unless the pipeline computes other paths as it runs.
    """

    __module__ = "dataset_serialization"

    format_version: int
    writer: dict[str, str]
    element_spec: Any
    cardinality: int
    stages: tuple[Stage, ...]
    sizes: dict[str, int]
    recorded: tuple[str, ...]
    files: tuple[File, ...]
    needs: tuple[str, ...]
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    read_from: tuple[str, ...] = ()

    def __rich__(self) -> Any:
        return _presentation.summary(self)

    def __str__(self) -> str:
        return _presentation.as_text(self.__rich__())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def inspect_dataset(
    bytes_or_path: file_io.Buffer | file_io.Path, *, storage_options: urls.StorageOptions = None
) -> DatasetInfo:
    """Describes a blob or a saved file. It runs nothing, and reads neither the tensors nor the embedded files.

    Args:
        storage_options: for a URL, as for `load_dataset`.

    Raises:
        CorruptDataError: the parts that it reads are damaged, or are not a blob.

    Example:
        >>> info = ds.inspect_dataset(ds.serialize_dataset(tf.data.Dataset.range(10).batch(4)))
        >>> info.cardinality, [stage.name for stage in info.stages]
        (3, ['batch', 'range'])
    """
    with opened(bytes_or_path, "inspect_dataset", storage_options, read_ahead=False) as file:
        return _inspect(file)


@contextlib.contextmanager
def opened(
    bytes_or_path: file_io.Buffer | file_io.Path, caller: str, storage_options: urls.StorageOptions, read_ahead: bool
) -> Iterator[Any]:
    """Yields a buffer as it is, or opens a path as a binary file. `caller` is the public function, for messages."""
    if isinstance(bytes_or_path, (bytes, bytearray, memoryview)):
        yield bytes_or_path
        return
    if not isinstance(bytes_or_path, (str, os.PathLike)):
        raise _misuse.wrong_type(f"{caller} takes a blob or a path", bytes_or_path)
    path = file_io.as_text(bytes_or_path)
    with _misuse.expecting("blob", path), file_io.open_for_reading(path, storage_options, read_ahead) as file:
        yield file


def _inspect(file: Any) -> DatasetInfo:
    contents = _reader.read_contents(file)
    described, pipeline = contents.manifest, contents.pipeline
    with runtime.on_host(), parsing("the graph"):
        audit = _reader.audit_of(pipeline)
        stages = tuple(stage for _, stage in stage_tree(pipeline))
        read_from = _wanted_folders(audit, described.outside_files)
    needs = {*audit.needs, *audit.never_allowed}
    # The audit does not see the names in a long list, which is a tensor that is not read here.
    if any(map(is_remote, described.outside_files)):
        needs.add(NETWORK)
    return DatasetInfo(
        format_version=described.format_version,
        writer=dict(described.writer),
        element_spec=pipeline.element_spec,
        cardinality=described.cardinality,
        stages=stages,
        sizes=_sizes(contents.archive),
        recorded=tuple(described.recorded),
        files=(
            *(File(path, size, False) for path, size in described.outside_files.items()),
            *(File(f"{e.path}/{e.inside}" if e.inside else e.path, e.size, True) for e in described.files),
        ),
        needs=tuple(sorted(needs)),
        metadata=contents.metadata(),
        read_from=read_from,
    )


def _wanted_folders(audit: Audit, outside_files: Iterable[str]) -> tuple[str, ...]:
    """Returns the folders that a reader would have to pass as `read_from`."""
    # A long list of file names is a tensor, which is not read here. The manifest lists the same names.
    has_unread_names = any(read.is_computed for read in audit.reads)
    listed = grants.folders_of(outside_files if has_unread_names else ())
    return tuple(grants.summarized([*grants.wanted_folders(audit.reads), *listed]))


def stage_tree(pipeline: Pipeline) -> Iterator[tuple[Node, Stage]]:
    """Yields each stage's node and description, starting from the last stage, and each before its inputs."""

    def stages_in(nodes: list[Node]) -> list[Node]:
        return [node for node in topological_order(nodes, lambda node: node.is_stage) if node.is_stage]

    pending, seen = [(stage, 0) for stage in stages_in([pipeline.root])], set()
    while pending:
        stage, depth = pending.pop()
        inner_ops = (definition.op for definition in pipeline.library.inside([stage]))
        inner = dict.fromkeys(stage_table.name_of(op) for op in inner_ops if Node(op).is_stage)
        yield (
            stage,
            Stage(pipeline.stage_name(stage), stage.op, depth, tuple(inner), stage in seen, arguments.of(stage)),
        )
        if stage not in seen:
            seen.add(stage)
            pending += [(found, depth + 1) for source in reversed(stage.inputs) for found in stages_in([source])]


def _sizes(archive: Archive) -> dict[str, int]:
    """Returns how many of the blob's bytes go to the graph, the tensors, the embedded files and everything else."""
    stored: dict[str, int] = collections.Counter()
    for name, member in archive.members.items():
        stored["/".join(name.split("/")[:2])] += member.compress_size
    sizes = {"graph": stored[saved_model.NAME], "tensors": stored["assets/tensors"], "files": stored["assets/files"]}
    return {**sizes, "other": archive.size - sum(sizes.values())}
