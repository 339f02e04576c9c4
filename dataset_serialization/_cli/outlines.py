"""A pipeline as a list of stages that can be compared, with digests in the place of functions and tensors."""

import dataclasses
import functools
from typing import Any

from dataset_serialization import _files, _inspection, _presentation
from dataset_serialization._archive import tensor_members
from dataset_serialization._archive.traits import Traits
from dataset_serialization._container import notes
from dataset_serialization._fingerprint import digest_of
from dataset_serialization._graph.model import ops
from dataset_serialization._graph.model.pipeline import Node, Pipeline, copy_function, function_references, in_order
from dataset_serialization._tensorflow import protos, tensors

FUNCTION_DIFFERS = "its function differs"
# The attributes that follow from the rest of the graph, or that the reader makes up.
_IGNORED_ATTRS = frozenset({"output_shapes", "output_types", "Toutput_types", "container", "shared_name", "metadata"})


@dataclasses.dataclass(frozen=True)
class Line:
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
class Outline:
    """All that `diff` compares of a pipeline. `files` has the digest of each embedded file, by its path."""

    elements: str
    stages: list[Line]
    files: dict[str, bytes]
    attributes: dict[str, Any]


def of(pipeline: Pipeline, files: dict[str, bytes], traits: Traits) -> Outline:
    """Returns the outline of a pipeline, given its embedded files' digests and the attributes set on its dataset."""
    attributes = {name: notes.node_of(value, name) for name, value in traits.decoded().items()}
    return Outline(_presentation.describe_spec(pipeline.element_spec), _lines(pipeline), files, attributes)


def _lines(pipeline: Pipeline) -> list[Line]:
    digests = _Digests(pipeline)
    first_lines: dict[Node, int] = {}
    lines: list[Line] = []
    for node, stage in _inspection.stage_tree(pipeline):
        place = stage.depth, first_lines.setdefault(node, len(lines))
        parts = {} if stage.repeated else digests.of_stage(node)
        lines.append(Line(stage.name, _presentation.describe_call(stage), parts, place))
    return lines


class _Digests:
    """Computes digests of a pipeline's stages, which do not depend on the names of nodes and functions."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._library = pipeline.library
        self._of_constant = functools.cache(_of_constant)

    def of_stage(self, stage: Node) -> dict[str, bytes]:
        """Returns the digests of a stage's functions, tensors and settings, as `Line.parts` holds them."""
        others = [node for node in in_order(stage.inputs, lambda node: node.is_stage) if not node.is_stage]
        positions = {node: position for position, node in enumerate(others)}
        wiring = [[positions.get(source) for source in (*node.inputs, *node.controls)] for node in (*others, stage)]
        constants = [self._of_constant(node) for node in others if node.op == "Const"]
        callers = [*(node for node in others if node.op != "Const"), stage]
        names = {name: f"function_{index}" for index, name in enumerate(self._library.reachable(callers))}
        settings = [_anonymous(node.definition, names) for node in callers]
        return {
            FUNCTION_DIFFERS: digest_of(self._of_function(name, names) for name in names),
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
    parts: list[_files.Buffer] = [repr(encoded.entry).encode()]
    parts += [digest_of(encoded.member(0, part).chunks()) for part in range(encoded.entry.parts)]
    return digest_of(parts)
