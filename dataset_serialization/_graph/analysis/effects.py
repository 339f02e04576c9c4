"""Says what a node does besides computing its outputs, and so which nodes may run more or less often."""

import os
import re
from collections.abc import Iterable

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, ops, pseudo_stages, stage_table
from dataset_serialization._graph.ir.pipeline import Library, Node
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._options import READ_FILES, WRITE_FILES
from dataset_serialization._tensorflow import protos

# Ops that only compute, unless an attribute names a file: the attribute, the values that do not, and the effect.
FILE_ATTRS = {
    "DecodeProtoV2": ("descriptor_source", re.compile(rb"(local://)?\Z|bytes://"), READ_FILES),
    "EncodeProto": ("descriptor_source", re.compile(rb"(local://)?\Z|bytes://"), READ_FILES),
    "FixedUnigramCandidateSampler": ("vocab_file", re.compile(rb"\Z"), READ_FILES),
    "PrintV2": ("output_stream", re.compile(rb"(stdout|stderr|log\((info|warning|error)\))\Z"), WRITE_FILES),
}
# The only ops whose resource outputs are resource inputs, so that none can be made up from a name.
_PASSING_HANDLES = ops.CALLS | ops.BRANCHES | {"Identity", "IdentityN", "While", "StatelessWhile"}
_PASSING_HANDLES |= {"Enter", "Exit", "Merge", "NextIteration", "Switch", "FakeParam"}
_LEAVING_TRACES = frozenset({"IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync", "Print", "PrintV2"})


def why_never(definition: protos.NodeDef, library: Library) -> str | None:
    """Returns why no permission covers a node, or None."""
    op = definition.op
    if op in ops.PYTHON:
        return "calls Python"
    if op == ops.FROM_GRAPH:
        return "runs a graph that is computed at run time"
    if op in ops.NEVER:
        return "reaches outside the pipeline"
    return "takes a handle to the state of the process" if _makes_up_handle(definition, library) else None


def _makes_up_handle(definition: protos.NodeDef, library: Library) -> bool:
    """Whether the node could get a resource's handle from data, and so reach one of the receiver's."""
    known = ops.signature(definition.op)
    if known is None or definition.op in _PASSING_HANDLES:
        return False
    for name in known.output_type_attrs:
        value = ops.attr(definition, name)
        if value.type == ops.RESOURCE or ops.RESOURCE in value.list.type:
            return True
    # A stage does not check its elements, so a function could receive a handle that was read from a file.
    for name in library.called_by(definition) if known.function_attrs else ():
        taken = [argument.type for argument in library[name].signature.input_arg].count(ops.RESOURCE)
        lists = (ops.attr(definition, argument.type_list_attr).list.type for argument in known.definition.input_arg)
        if taken and taken > sum(list(types).count(ops.RESOURCE) for types in lists):
            return True
    return False


def only_computes(nodes: list[Node], library: Library) -> bool:
    """Whether running the nodes leaves no trace, and gives the same elements each time."""
    op_names = library.op_names(nodes) - library.keys()
    if not op_names <= ops.COMPUTE - ops.MUTATIONS - _LEAVING_TRACES:
        return False
    by_default = randomness.races_by_default(nodes)
    return not any(map(randomness.is_random, op_names)) and not any(
        randomness.races(node, library, by_default) for node in nodes
    )


def file_in_attribute(definition: protos.NodeDef) -> str | None:
    """Returns the file that a node names in one of `FILE_ATTRS`, if any."""
    if definition.op not in FILE_ATTRS:
        return None
    name, harmless, _ = FILE_ATTRS[definition.op]
    value = ops.attr(definition, name).s
    if harmless.match(value):
        return None
    return os.fsdecode(value.removeprefix(b"file://") if definition.op == "PrintV2" else value)


_ONLY_READING = (ops.COMPUTE | ops.BY_EFFECT[READ_FILES]) - ops.BY_EFFECT[WRITE_FILES] - {"Print", "PrintV2"}
_ONLY_READING -= {"IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync"}
_OPENING_ONCE = stage_table.OPENING_ONCE | stage_table.SHUFFLE | {pseudo_stages.PASS, pseudo_stages.COUNTED}


def keeps_state(node: Node) -> bool:
    """Whether an op's result depends on how often it has run."""
    return node.op in ops.MUTATIONS or (randomness.is_random(node.op) and not node.is_stage)


def hides_state(stage: Node, library: Library) -> bool:
    """Whether the stage's functions keep state, but only where tf.data's optimizer does not see it.

    TensorFlow traces a `tf.switch_case` as a stateless op, although its branches may draw random numbers.
    """
    cases = [Node(inner.op, definition=inner) for inner in library.inside([stage]) if inner.op == ops.STATELESS_CASE]
    own = (inner for name in library.called_by(stage.definition) for inner in library[name].node_def)
    return any_keeps_state(library.inside(cases)) and not any_keeps_state(own)


def any_keeps_state(definitions: Iterable[protos.NodeDef]) -> bool:
    """Answers `keeps_state` for the ops of a function, as the library holds them."""
    return any(keeps_state(Node(definition.op, definition=definition)) for definition in definitions)


def shares_state_in_parallel(stage: Node, library: Library) -> bool:
    """Whether calls of the stage's function that run at the same time race for a random op or a variable."""
    if ops.input_positions(stage.definition, "num_parallel_calls"):
        return any_keeps_state(library.inside([stage]))
    return stage.op in stage_table.MAP and hides_state(stage, library)  # The optimizer gives it parallel calls.


def leaves_traces(node: Node, library: Library) -> bool:
    """Whether the op writes, prints or moves an iterator, or is one of which nothing is known."""
    if node.op in stage_table.CACHE:
        return node.scalar("filename") != b""
    return ops.signature(node.op) is not None and node.op not in _ONLY_READING


class Purity:
    """Sorts the nodes of a pipeline by whether anyone could tell that they ran on fewer elements.

    Attributes:
        impure: the nodes whose functions must see every element.
        with_epochs: the stages that give the next of a fixed series of orders each time that they are opened.
        reopening: the stages that may open one of those more than once.
        with_history: the stages that depend on how much earlier epochs or passes have read, or that leave traces.
    """

    def __init__(self, program: ProgramIndex) -> None:
        changes_state = any(node.op in ops.MUTATIONS for node in program.owners)
        impure = {node for node in program.nodes if leaves_traces(node, program.library)}
        for node in program.owners:
            # Nobody can tell how many values an unseeded op has drawn.
            is_stateful = keeps_state(node) and not randomness.is_unseeded(node)
            is_resource = not node.is_op and node.attr("dtype").type == ops.RESOURCE
            if is_stateful or (changes_state and is_resource):
                impure.add(node)
        self.impure = program.with_callers(impure)
        self.with_epochs: set[Node] = set()
        self.reopening: set[Node] = set()
        self.with_history: set[Node] = set()
        for node in program.top_level:
            opened_once = build.dataset_inputs(node) if node.op in _OPENING_ONCE else ()
            reopens = any(source in self.with_epochs for source in node.inputs if source not in opened_once)
            has_epochs = node.is_stage and randomness.has_epochs(node)
            if has_epochs or not self.with_epochs.isdisjoint(node.inputs):
                self.with_epochs.add(node)
            if reopens:
                self.reopening.add(node)
            if reopens and node.op in stage_table.PER_ELEMENT:  # Its function has captured a reshuffle.
                self.impure.add(node)
            is_fused = has_epochs and node.op in stage_table.SHUFFLE_AND_REPEAT
            if reopens or is_fused or node in self.impure or not self.with_history.isdisjoint(node.inputs):
                self.with_history.add(node)
