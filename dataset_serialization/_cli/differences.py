"""Finds the differences between two blobs or two stores for the `diff` command, without running either.

Each pipeline is first reduced to an `_Outline`. In the lines that come out, `<` marks what only the first has, and `>`
what only the second has.
"""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dataset_serialization import _inspection, _presentation, _reader
from dataset_serialization._container import notes
from dataset_serialization._fingerprint import digest_of
from dataset_serialization._graph.ir import ops
from dataset_serialization._graph.ir.pipeline import (
    Node,
    Pipeline,
    copy_function,
    function_references,
    topological_order,
)
from dataset_serialization._io import file_io
from dataset_serialization._saved_model import file_members, tensor_members
from dataset_serialization._saved_model.tensor_members import ASSETS
from dataset_serialization._saved_model.traits import Traits
from dataset_serialization._store import opening
from dataset_serialization._store.core.source import ClientSource, Entry
from dataset_serialization._store.core.stored import Stored
from dataset_serialization._store.datasets import decoding
from dataset_serialization._tensorflow import protos, runtime, tensors

_FUNCTION_DIFFERS = "its function differs"
# The attributes that follow from the rest of the graph, or that the reader makes up.
_IGNORED_ATTRS = frozenset({"output_shapes", "output_types", "Toutput_types", "container", "shared_name", "metadata"})


@dataclasses.dataclass(frozen=True)
class _Line:
    """One stage of an outline.

    Attributes:
        call: its name and arguments, as `inspect` shows them.
        parts: digests of all that decides its elements. Each key is the message to show if that digest differs.
        place: its depth in the tree, and the line on which it first appears.
    """

    name: str
    call: str
    parts: dict[str, bytes]
    place: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _Outline:
    """All that `diff` compares of a pipeline. `files` has the digest of each embedded file, by its path."""

    elements: str
    stages: list[_Line]
    files: dict[str, bytes]
    attributes: dict[str, Any]


def between_blobs(first: Any, second: Any) -> list[str]:
    """Returns a line for each difference between two blobs, each given as a buffer or a binary file."""
    with runtime.on_host():
        return list(_between(*(_of_blob(file) for file in (first, second))))


def _of_blob(file: Any) -> _Outline:
    """Returns the outline of a blob."""
    contents = _reader.read_contents(file)
    _reader.load(contents, None, unpack=False, mapped=True)
    files = {
        f"{entry.path}/{entry.inside}".rstrip("/"): digest_of(contents.archive.chunks(f"{ASSETS}/{place}"))
        for entry, place in file_members.check_present(contents.archive, contents.manifest.files)
    }
    return _outline(contents.pipeline, files, contents.traits())


def _of_client(client: Stored) -> _Outline:
    """Returns the outline of a stored client."""
    if not client.graph:
        return _of_blob(client.data)
    decoded = decoding.decode(client)
    return _outline(decoded.pipeline(None, stand_ins=True, unpack_files=False), {}, decoded.traits())


def _between(first: _Outline, second: _Outline) -> Iterator[str]:
    """Yields a line for each difference between two outlines."""
    if first.elements != second.elements:
        yield from (f"< elements {first.elements}", f"> elements {second.elements}")
    yield from _between_stages(first.stages, second.stages)
    yield from _between_named("embedded file", first.files, second.files)
    yield from _between_named("attribute", first.attributes, second.attributes)


def _between_stages(first: list[_Line], second: list[_Line]) -> Iterator[str]:
    """Aligns two lists of stages by name, and yields the stages that were added, removed or changed."""
    names = [[line.name for line in lines] for lines in (first, second)]
    for kind, start, end, other_start, other_end in difflib.SequenceMatcher(
        None, names[0], names[1], False
    ).get_opcodes():
        left, right = first[start:end], second[other_start:other_end]
        if kind != "equal":
            yield from (f"< {line.call}" for line in left)
            yield from (f"> {line.call}" for line in right)
            continue
        for one, other in zip(left, right, strict=True):
            differing = [words for words, digest in one.parts.items() if other.parts.get(words, digest) != digest]
            if one.call != other.call:
                yield from (f"< {one.call}", f"> {other.call}")
                differing = [words for words in differing if words == _FUNCTION_DIFFERS]
            elif names[0] == names[1] and one.place != other.place:
                differing = ["it is connected differently"]
            yield from (f"{one.call}: {words}" for words in differing)


def _between_named(kind: str, first: Mapping[Any, Any], second: Mapping[Any, Any]) -> Iterator[str]:
    """Yields a line for each key that only one mapping has, or whose values differ. `kind` says what the keys name."""
    for name in sorted(first.keys() | second.keys()):
        if name not in first or name not in second:
            yield f"{'<' if name in first else '>'} {kind} {name!r}"
        elif first[name] != second[name]:
            yield f"{kind} {name!r} differs"


def between_stores(first_path: str, second_path: str) -> list[str]:
    """Returns a line for each client and pinned round that differs between two stores."""
    with (
        contextlib.closing(opening.open_source(first_path)) as first,
        contextlib.closing(opening.open_source(second_path)) as second,
        runtime.on_host(),
    ):
        return first.consistently(lambda: second.consistently(lambda: list(_between_sources(first, second))))


def _between_sources(first: ClientSource, second: ClientSource) -> Iterator[str]:
    clients = [{entry.client_id: entry for entry in source.scan()} for source in (first, second)]
    only = [dict.fromkeys(own.keys() - others.keys()) for own, others in (clients, clients[::-1])]
    yield from _between_named("client", *only)
    common = [
        [entry for entry in own.values() if entry.client_id in others] for own, others in (clients, clients[::-1])
    ]
    yield from _between_clients(first, second, *common)
    pins = [
        {
            f"{number} of the run {run!r}": source.pinned(run, number)
            for run in source.runs()
            for number in source.rounds(run)
        }
        for source in (first, second)
    ]
    for name in {**pins[0], **pins[1]}:
        if name not in pins[0] or name not in pins[1]:
            yield f"{'<' if name in pins[0] else '>'} round {name}"
            continue
        one, other = (each[name] for each in pins)
        if _settings(one) != _settings(other) or any(_between_clients(first, second, one.clients, other.clients)):
            yield f"round {name} differs"


def _settings(pin: Any) -> Any:
    """Returns what defines a pinned round besides its clients' data: their ids, the preprocessing and the seed."""
    return [entry.client_id for entry in pin.clients], [(step.graph, bytes(step.data)) for step in pin.steps], pin.seed


def _between_clients(
    first: ClientSource, second: ClientSource, entries: Iterable[Entry], others: Iterable[Entry]
) -> Iterator[str]:
    """Compares two lists of clients pair by pair, and yields a line for each difference.

    Clients with different bytes are compared by their outlines, since compression or the format's version may be all
    that differs.
    """
    for (entry, one), (_, other) in zip(first.fetch_each(entries), second.fetch_each(others), strict=True):
        if (one.graph, one.data) != (other.graph, other.data):
            yield from (f"client {entry.client_id!r}: {line}" for line in _between(_of_client(one), _of_client(other)))


def _outline(pipeline: Pipeline, files: dict[str, bytes], traits: Traits) -> _Outline:
    """Returns the outline of a pipeline, given its embedded files' digests and the attributes set on its dataset."""
    attributes = {name: notes.node_of(value, name) for name, value in traits.decoded().items()}
    return _Outline(_presentation.describe_spec(pipeline.element_spec), _lines(pipeline), files, attributes)


def _lines(pipeline: Pipeline) -> list[_Line]:
    digests = _Digests(pipeline)
    first_lines: dict[Node, int] = {}
    lines: list[_Line] = []
    for node, stage in _inspection.stage_tree(pipeline):
        place = stage.depth, first_lines.setdefault(node, len(lines))
        parts = {} if stage.repeated else digests.of_stage(node)
        lines.append(_Line(stage.name, _presentation.describe_call(stage), parts, place))
    return lines


class _Digests:
    """Computes digests of a pipeline's stages, which do not depend on the names of nodes and functions."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._library = pipeline.library
        self._of_constant = functools.cache(_of_constant)

    def of_stage(self, stage: Node) -> dict[str, bytes]:
        """Returns the digests of a stage's functions, tensors and settings, as `_Line.parts` holds them."""
        others = [node for node in topological_order(stage.inputs, lambda node: node.is_stage) if not node.is_stage]
        positions = {node: position for position, node in enumerate(others)}
        wiring = [[positions.get(source) for source in (*node.inputs, *node.controls)] for node in (*others, stage)]
        constants = [self._of_constant(node) for node in others if node.op == "Const"]
        callers = [*(node for node in others if node.op != "Const"), stage]
        names = {name: f"function_{index}" for index, name in enumerate(self._library.reachable(callers))}
        settings = [_anonymous(node.definition, names) for node in callers]
        return {
            _FUNCTION_DIFFERS: digest_of(self._of_function(name, names) for name in names),
            "its tensors differ": digest_of(constants),
            "its settings differ": digest_of([repr(wiring).encode(), *map(_serialized, settings)]),
        }

    def _of_function(self, name: str, names: dict[str, str]) -> bytes:
        """Returns the digest of a function, with the functions that it calls renamed by `names`."""
        function = copy_function(self._library[name])
        function.signature.name = ""
        for definition in function.node_def:
            _rename(definition, names)
        return digest_of([_serialized(function)])


def _serialized(message: Any) -> bytes:
    return message.SerializeToString(deterministic=True)


def _anonymous(definition: protos.NodeDef, names: dict[str, str]) -> protos.NodeDef:
    """Returns a copy of a node's op and attributes, without its name and inputs, and changed by `_rename`."""
    copy = protos.NodeDef(op=definition.op, attr=definition.attr)
    _rename(copy, names)
    return copy


def _rename(definition: protos.NodeDef, names: dict[str, str]) -> None:
    """Renames the functions that a node calls, and drops the attributes that differ between two loads of one blob."""
    if definition.op in names:
        definition.op = names[definition.op]
    elif ops.signature(definition.op):
        for reference in function_references(definition):
            reference.name = names[reference.name]
    for key in _IGNORED_ATTRS.intersection(definition.attr):
        del definition.attr[key]


def _of_constant(node: Node) -> bytes:
    """Returns the digest of a constant, which is the same whether it was stored in the graph or beside it."""
    if node.dtype == ops.RESOURCE:
        return b""
    encoded = tensor_members.Encoded(node.value if isinstance(node.value, tensors.Deferred) else node.tensor(), False)
    parts: list[file_io.Buffer] = [repr(encoded.entry).encode()]
    parts += [digest_of(encoded.member(0, part).chunks()) for part in range(encoded.entry.parts)]
    return digest_of(parts)
