"""Which nodes give the same result, and leave the same traces, however often they run."""

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.model import build, ops, stage_table, stand_ins
from dataset_serialization._graph.model.pipeline import Library, Node
from dataset_serialization._graph.model.program_index import ProgramIndex
from dataset_serialization._options import READ_FILES, WRITE_FILES

_ONLY_READING = (ops.COMPUTE | ops.BY_EFFECT[READ_FILES]) - ops.BY_EFFECT[WRITE_FILES] - {"Print", "PrintV2"}
_ONLY_READING -= {"IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync"}
_OPENING_ONCE = stage_table.OPENING_ONCE | stage_table.SHUFFLE | {stand_ins.PASS, stand_ins.COUNTED}


def keeps_state(node: Node) -> bool:
    return node.op in ops.MUTATIONS or (randomness.is_random(node.op) and not node.is_stage)


def leaves_traces(node: Node, library: Library) -> bool:
    """Whether the op writes, prints or moves an iterator, or is one of which nothing is known."""
    if node.op in stage_table.CACHE:
        return node.scalar("filename") != b""
    return ops.signature(node.op) is not None and node.op not in _ONLY_READING


class Purity:
    """Attributes:
    impure: the nodes whose functions must see every element.
    with_epochs: the stages that give the next of a fixed series of orders each time that they are opened.
    reopening: the stages that may open one of those more than once.
    with_history: the stages that depend on how much of them earlier epochs or passes have read, or that leave traces.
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
