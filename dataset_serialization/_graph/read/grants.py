"""The files that a pipeline reads, judged against the reader's `read_from`.

Names that are constants are judged before anything runs. Every op also gets a check that judges its names as it runs,
since a computed name is known no sooner, and since a graph can misdescribe its own tensors.
"""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence

from dataset_serialization._graph.analysis import effects, file_names
from dataset_serialization._graph.analysis.file_names import PathUse
from dataset_serialization._graph.ir import path_functions, path_grants, stage_table
from dataset_serialization._graph.ir.path_grants import Grant, Kind
from dataset_serialization._graph.ir.pipeline import Node, Pipeline
from dataset_serialization._options import READ_FILES, Policy, resolved_path
from dataset_serialization._tensorflow import protos

_MOST_FOLDERS_NAMED = 8
_KINDS = {
    **dict.fromkeys([*file_names.READING_ONE_FILE, "GenerateVocabRemapping", "SnapshotChunkDataset"], Kind.FILE),
    **dict.fromkeys(["ListSnapshotChunksDataset", file_names.FOLDER_READER, "SnapshotDatasetReader"], Kind.FOLDER),
    **dict.fromkeys(stage_table.SQL, Kind.DATABASE),
    **dict.fromkeys([*file_names.LISTINGS, "Restore", "RestoreSlice"], Kind.PATTERN),
}


@dataclasses.dataclass(frozen=True)
class Read:
    """One place where a pipeline reads files outside its blob.

    Attributes:
        stage: the name of the stage that runs the op.
        names: the names that it is known to open.
        examples: made-up names that begin as its computed ones do.
        is_computed: whether it can open other names too, apart from those that a listing finds.
        hides_errors: whether it computes names before an `ignore_errors`, which would swallow a refusal.
    """

    op: str
    stage: str
    kind: Kind
    names: Sequence[bytes]
    examples: Sequence[bytes] = ()
    is_computed: bool = False
    hides_errors: bool = False

    def refused(self, read_from: tuple[str, ...]) -> list[bytes]:
        """Returns the known names that lie outside `read_from`. An empty name opens nothing."""
        names = [name for name in self.names if name]
        if self.kind is Kind.FILE:  # Most names need no resolving, which is the slow part.
            names = Grant(read_from, Kind.RESOLVED_FILE).refused(names)
        return Grant(read_from, self.kind, os.getcwd()).refused(names)


def kind_of(op: str) -> Kind:
    """Returns what an op does with its names. The strictest kind is for checkpoints, and for any op not listed."""
    return _KINDS.get(op, Kind.PREFIX)


def readable(policy: Policy | None, paths: list[str]) -> list[str]:
    """Returns the files that a pipeline under the policy may read. It does not ask whether a URL has "network"."""
    if policy is None or READ_FILES in policy.allow:
        return paths
    refused = set(Grant(policy.read_from, Kind.FILE, os.getcwd()).refused(list(map(os.fsencode, paths))))
    return [path for path in paths if os.fsencode(path) not in refused]


def wanted_folders(reads: Iterable[Read], read_from: tuple[str, ...] = ()) -> list[str]:
    """Returns a few folders that hold all that the reads are known to want beyond `read_from`."""
    folders = set()
    for read in reads:
        folders |= folders_of(map(os.fsdecode, read.refused(read_from)), read.kind)
        examples = list(map(os.fsdecode, dataclasses.replace(read, names=read.examples).refused(read_from)))
        kind = Kind.FILE if read.kind is Kind.FOLDER else read.kind
        folders |= folders_of(examples, kind) - {"/", *examples}  # Those would tell nothing.
    return summarized(folders)


def folders_of(names: Iterable[str], kind: Kind = Kind.FILE) -> set[str]:
    """Returns the folder to grant for each name. A file that lies in no folder but the root stands for itself."""
    folders = set()
    for name in names:
        if kind in (Kind.PATTERN, Kind.PREFIX):
            name = _before_first_wildcard(name)
        folder, slash, last = name.rpartition("/")
        stands_for_itself = kind is Kind.FOLDER or last == ".." or (slash and _is_root(folder))
        folders.add(name if stands_for_itself else folder or ".")
    return {resolved_path(folder) for folder in folders if "\0" not in folder}


def _before_first_wildcard(pattern: str) -> str:
    """Returns the one name that a pattern matches, or else the folder of all its matches, with a slash at the end."""
    pattern = resolved_path(pattern)
    literal = re.match(r"(?:\\.|\[[*?[]\]|[^*?[\\])*", pattern, re.DOTALL).group()  # type: ignore[union-attr]
    unescaped = re.sub(r"\\(.)|\[([*?[])\]", r"\1\2", literal, flags=re.DOTALL)
    return unescaped if literal == pattern else unescaped[: unescaped.rfind("/") + 1]


def _is_root(folder: str) -> bool:
    return not folder or folder.endswith(":/")


def summarized(folders: Iterable[str]) -> list[str]:
    """Returns folders that hold the given ones: few enough to read, where they have parents other than the root."""
    outermost = _outermost(folders)
    while len(outermost) > _MOST_FOLDERS_NAMED:
        held = collections.Counter(parent for folder in outermost for parent in _parents(folder))
        shared = [parent for parent, count in held.items() if count > 1]
        if not shared:
            break
        deepest = max(parent.count("/") for parent in shared)
        outermost = _outermost([*outermost, *(parent for parent in shared if parent.count("/") == deepest)])
    return outermost


def _outermost(folders: Iterable[str]) -> list[str]:
    found = set(folders)
    return ["/"] if "/" in found else sorted(folder for folder in found if found.isdisjoint(_parents(folder)))


def _parents(folder: str) -> Iterable[str]:
    while not _is_root(folder := folder.rpartition("/")[0]):
        yield folder


def confine_use(pipeline: Pipeline, use: PathUse, read_from: tuple[str, ...]) -> None:
    """Puts the check before an op, unless this process has put the same one there already."""
    source, kind = use.node.inputs[use.position], kind_of(use.node.op)
    if source.op.startswith(path_grants.CONFINED_PATH) and path_grants.is_own(pipeline.library[source.op], read_from):
        return
    quickest = Grant(read_from, Kind.RESOLVED_FILE)
    if kind is Kind.FILE and use.names.complete and not quickest.refused(use.names.values):
        function = quickest.function()
    elif kind is not Kind.DATABASE and use.is_made_absolute:
        function = Grant(read_from, kind).function()
    else:
        function = Grant(read_from, kind, os.getcwd()).function()
    pipeline.library[function.signature.name] = function
    path_functions.insert(pipeline.library, function.signature.name, use.node, use.position, use.function)


def confine_attribute(node: Node, path: str, read_from: tuple[str, ...], is_in_function: bool) -> None:
    """Makes an op that names a file in an attribute open the path that was judged."""
    if not is_in_function:  # Copies of the pipeline's own nodes share their definitions.
        shared, node.definition = node.definition, protos.NodeDef()
        node.definition.CopyFrom(shared)
    [judged] = Grant(read_from, Kind.FILE, os.getcwd()).judge([os.fsencode(path)])
    node.definition.attr[effects.FILE_ATTRS[node.op][0]].s = judged
