"""Finds random values that are drawn once and then shared by many elements, as a permutation of the rows is.

A value that is drawn for one element can only change that element. A shared one can decide which example comes where,
although no stage that chooses or orders ever sees it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from dataset_serialization._graph.analysis import dataflow
from dataset_serialization._graph.analysis.dataflow import VALUE, Place
from dataset_serialization._graph.ir import functions, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._graph.ir.program_index import ProgramIndex

SizeOf = Callable[[Node], int | None]
_DEEPEST = 4  # Beyond it, a tensor counts as shared whatever comes before it, so that the search ends.
# For each op that takes some rows of a tensor, the position of that tensor among its inputs.
_CUTTING = {"Slice": 0, "StridedSlice": 0, "Split": 1, "SplitV": 0, "Unpack": 0, "DynamicPartition": 0}
_CUTTING |= dict.fromkeys(("Gather", "GatherV2", "GatherNd"), 0)


class _Use(NamedTuple):
    """How a tensor reaches the pipeline's elements.

    Attributes:
        depth: how often it is spread over several elements on the way. At 0 it belongs to one element.
        is_marked: what each of the two searches below tracks.
    """

    depth: int
    is_marked: bool = False

    def deeper(self, step: int = 1) -> "_Use":
        return self if self.depth == _DEEPEST else self._replace(depth=max(self.depth + step, 0))


class _Spreading(dataflow.Dataflow):
    """Follows the elements' values backward, and counts the stages that spread one tensor over several elements."""

    def uses(self) -> dict[Any, set[Node]]:
        return self.reached([(self._program.pipeline.root, None, _Use(0))])

    def _of_dataset(self, stage: Node, aspect: Any) -> list[Place]:
        if not isinstance(aspect, _Use):
            return super()._of_dataset(stage, aspect)
        return [(stage, index, aspect) for index in range(len(layouts.flat_layout(stage)))]

    def _of_elements(self, stage: Node, tensor: int, aspect: Any) -> list[Place]:
        if isinstance(aspect, _Use) and (stage.op in stage_table.UNBATCHING or stage.op in stage_table.FROM_CONSTANTS):
            aspect = aspect.deeper()
        elif isinstance(aspect, _Use) and stage.op in stage_table.BATCHING:
            aspect = aspect.deeper(-1)
        return super()._of_elements(stage, tensor, aspect)

    def _argument(self, argument: Node, caller: Node, tensor: int | None, aspect: Any) -> list[Place]:
        if isinstance(aspect, _Use) and caller.is_stage and self._outlives_a_call(argument, caller):
            aspect = aspect.deeper()
        return super()._argument(argument, caller, tensor, aspect)

    def _outlives_a_call(self, argument: Node, stage: Node) -> bool:
        """Whether the argument is a captured tensor, or a state of a `scan` that is more than a running total."""
        if captured := self._program.passed_as(argument, stage):
            return not captured.is_stage
        state = ops.input_positions(stage.definition, "initial_state")
        first = stage.inputs[state[argument.index]] if argument.index < len(state) else None
        return first is not None and not (first.op == "Const" and first.tensor().shape.rank == 0)


class _Picking(_Spreading):
    """Marks the tensors that may pick among values: integers, flags and strings that an op takes, and their sources."""

    def _choosing(self, aspect: Any) -> Any:
        return aspect._replace(is_marked=True) if isinstance(aspect, _Use) and not aspect.depth else VALUE

    def _of_op(self, node: Node, aspect: Any) -> list[Place]:
        if not isinstance(aspect, _Use):
            return super()._of_op(node, aspect)
        if node.op in dataflow.READING_SHAPES:
            return []
        places = []
        for source, tensor, use in super()._of_op(node, aspect):
            if aspect.is_marked or not self._is_float(source):
                use = VALUE if aspect.depth and node.op not in ops.ELEMENTWISE else aspect._replace(is_marked=True)
            places.append((source, tensor, use))
        return places

    def _is_float(self, node: Node) -> bool:
        dtype = tf.as_dtype(functions.output_type(node, self._program.library))
        return dtype.is_floating or dtype.is_complex


def may_arrange_examples(program: ProgramIndex) -> set[Node]:
    """Returns the nodes whose values may decide which example an element holds.

    A shared value is left out only where it reaches the elements through arithmetic on floats alone, as noise does.
    """
    found: set[Node] = set()
    for use, nodes in _Picking(program).uses().items():
        if use is VALUE:
            found |= nodes
        elif isinstance(use, _Use) and use.depth:
            found |= {node for node in nodes if use.is_marked or node.op == "RandomShuffle"}
    return found


class _Cutting(_Spreading):
    """Marks the tensors of which only some rows go on."""

    def __init__(self, program: ProgramIndex, cut_stages: set[Node], size_of: SizeOf) -> None:
        super().__init__(program)
        self._cut_stages, self._size_of = cut_stages, size_of

    def _of_op(self, node: Node, aspect: Any) -> list[Place]:
        if not isinstance(aspect, _Use) or node.op in dataflow.READING_SHAPES:
            return []
        cut = _CUTTING.get(node.op) if not _keeps_first_axis(node) else None
        if node.op == "TopKV2" and node.inputs[1].op == "Const":  # `argsort` computes its k.
            cut = 0
        return [
            (source, tensor, use._replace(is_marked=True) if position == cut else use)
            for position, (source, tensor, use) in enumerate(super()._of_op(node, aspect))
            if isinstance(use, _Use)
        ]

    def _of_elements(self, stage: Node, tensor: int, aspect: Any) -> list[Place]:
        if isinstance(aspect, _Use) and stage.op in stage_table.BATCHING:
            aspect = aspect._replace(is_marked=False)  # A batch's rows are whole elements.
        return super()._of_elements(stage, tensor, aspect)

    def _argument(self, argument: Node, caller: Node, tensor: int | None, aspect: Any) -> list[Place]:
        captured = self._program.passed_as(argument, caller) if caller.is_stage else None
        if isinstance(aspect, _Use) and captured and caller not in self._cut_stages:
            size = self._size_of(caller.inputs[0])
            if size is not None and size == _length(captured):  # The stage looks up every row.
                aspect = aspect._replace(is_marked=False)
        return super()._argument(argument, caller, tensor, aspect)


def permutations_that_are_cut(program: ProgramIndex, cut_stages: set[Node], size_of: SizeOf) -> Iterable[Place]:
    """Yields what decides a permutation of which only some rows become elements, as in `shuffle(rows)[:10]`.

    Args:
        cut_stages: the stages of whose elements a later stage keeps only some, by their position.
        size_of: gives the number of a stage's elements, if that is known.
    """
    for use, nodes in _Cutting(program, cut_stages, size_of).uses().items():
        for node in nodes if isinstance(use, _Use) and use.depth else ():
            if node.op == "RandomShuffle" and use.is_marked:
                yield node, None, dataflow.ORDER
            elif node.op == "TopKV2" and (use.is_marked or node.inputs[1].op == "Const"):
                yield node.inputs[0], None, VALUE


def _keeps_first_axis(node: Node) -> bool:
    """Whether the node is a slice such as `x[:, :10]` or `x[..., 0]`."""
    if node.op != "StridedSlice":
        return False
    strides = node.inputs[3]
    takes_all = node.attr("begin_mask").i & node.attr("end_mask").i & 1 and strides.op == "Const"
    return bool(node.attr("ellipsis_mask").i & 1 or (takes_all and abs(int(strides.tensor()[0])) == 1))


def _length(tensor: Node) -> int | None:
    """Returns the number of rows of a constant or a `tf.range`, or of a permutation of one."""
    while tensor.op in ("Cast", "Identity", "RandomShuffle"):
        tensor = tensor.inputs[0]
    if tensor.op == "Range" and all(bound.op == "Const" for bound in tensor.inputs):
        start, stop, step = (bound.tensor().numpy() for bound in tensor.inputs)
        return int(-((start - stop) // step))
    return next(iter(tensor.tensor().shape), None) if tensor.op == "Const" else None
