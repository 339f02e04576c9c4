"""Follows data backward through stages and functions, to find the nodes that something may depend on."""

import collections
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, layouts, ops, stage_table
from dataset_serialization._graph.ir.pipeline import ARGUMENT, OUTPUT, Node
from dataset_serialization._graph.ir.program_index import LOOPS, ProgramIndex


class Aspect(enum.Enum):
    """What is followed of a tensor or a dataset."""

    VALUE = enum.auto()
    SHAPE = enum.auto()
    ORDER = enum.auto()  # Of a dataset's elements, or of a tensor's rows.


VALUE, SHAPE, ORDER = Aspect
# An aspect of a node's output. With a number, the output is a dataset, and this is that tensor of each element.
Place = tuple[Node, int | None, Any]  # A subclass of `Dataflow` may follow aspects of its own.

READING_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# Ops whose output takes its shape from the values of these inputs.
_SHAPED_BY = {
    **dict.fromkeys(("Where", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "Fill"), slice(1)),
    **dict.fromkeys(("Range", "RaggedRange", "LinSpace", "ListDiff", "Bincount", "DenseBincount"), slice(None)),
    **dict.fromkeys(("RaggedGather", "RaggedTensorToTensor", "StringSplitV2", "UnicodeDecode"), slice(None)),
    **dict.fromkeys(("Reshape", "Tile", "BroadcastTo", "Pad", "PadV2", "MirrorPad", "TopKV2"), slice(1, 2)),
    **dict.fromkeys(("DynamicPartition", "SplitV", "SparseToDense", "TensorListReserve"), slice(1, 2)),
    **dict.fromkeys(("ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"), slice(1, 2)),
    "Slice": slice(2, 3),
    "StridedSlice": slice(1, None),
}
# Ops whose output takes the order of its rows from the values of these inputs.
_ORDERED_BY = {
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd", "ResourceGather", "Roll", "StatelessShuffle"), slice(1, 3)),
    "TopKV2": slice(1),
}
_SEED_INPUTS = ("seed", "key", "counter")
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_BY_POSITION = stage_table.giving(stage_table.Gives.SOME_BY_POSITION)
_BY_VALUE = stage_table.UNIQUE | stage_table.FILTER_BY_FLAG | stage_table.CHOOSE  # By the values of the first input.
# Each tensor of their elements comes from the same one of an input's elements.
_KEEPING_TENSORS = stage_table.UNCHANGED | stage_table.BATCHING | stage_table.UNBATCHING | stage_table.WINDOW
_KEEPING_TENSORS -= stage_table.MAP_AND_BATCH
_SETTINGS = frozenset(
    {"count", "start", "stop", "step", "index", "num_shards", "size", "shift", "stride", "rate", "filenames"}
)
_DATA_INPUTS = frozenset({"components", "initial_state", "padding_values", "tensors"})


class Dataflow:
    """A backward search through the stages and functions of one pipeline.

    Args:
        through_seeds: whether the output of a stateless random op counts as depending on its seed.
        hides_order: whether a stage gives an order in which its input's leaves no trace.
    """

    def __init__(
        self,
        program: ProgramIndex,
        through_seeds: bool = True,
        hides_order: Callable[[Node], bool] = lambda stage: False,
    ) -> None:
        self._program, self._through_seeds, self._hides_order = program, through_seeds, hides_order

    def reached(self, starts: Iterable[Place]) -> dict[Any, set[Node]]:
        """Returns, for each aspect, the nodes of which that aspect may reach one of the `starts`."""
        seen: set[Place] = set()
        pending = list(starts)
        while pending:
            place = pending.pop()
            if place not in seen:
                seen.add(place)
                pending += self._sources(*place)
        found: dict[Any, set[Node]] = collections.defaultdict(set)
        for node, _, aspect in seen:
            found[aspect].add(node.inputs[0] if node.op == OUTPUT else node)
        return found

    def choices(self) -> Iterator[Place]:
        """Yields what decides which elements pass."""
        program = self._program
        for node in program.nodes:
            if not node.is_stage:
                continue
            if node.op in stage_table.PREDICATES:
                yield from self._results(node, 0, None, VALUE)
                is_random = any(randomness.is_random(inner.op) for inner in program.inside([node]))
                if is_random or node.inputs[0].op in stage_table.ZIP:  # It may go by position, as after `enumerate`.
                    yield node.inputs[0], None, ORDER
            elif node.op in stage_table.GROUPING:
                for attr in ("key_func", "window_size_func"):
                    if name := node.attr(attr).func.name:
                        yield program.bodies[name].results[0], None, VALUE
            elif node.op in stage_table.FLATTENING:
                yield from self._results(node, 0, None, SHAPE)
            elif node.op in _BY_VALUE:
                yield node.inputs[0], None, VALUE
            elif node.op in stage_table.UNBATCHING:
                for index, (_, shape) in enumerate(layouts.flat_layout(node.inputs[0])):
                    if not shape or shape[0] is None:
                        yield node.inputs[0], index, SHAPE
            elif node.op in stage_table.FROM_SLICES:
                yield from ((source, None, SHAPE) for source in node.inputs)
            elif node.op in stage_table.IGNORE_ERRORS:
                before = program.inside(_stages_before(node))
                yield from ((check.inputs[0], None, VALUE) for check in before if check.op in _CHECKS)
            if node.op in _BY_POSITION:
                yield node.inputs[0], None, ORDER
            for name in _SETTINGS if node in program.owners else ():
                if setting := node.input(name):
                    yield setting, None, VALUE

    def settings(self) -> Iterator[Place]:
        """Yields every input of a stage that is neither a dataset nor a part of its elements, such as a seed."""
        for stage in self._program.nodes:
            known = ops.signature(stage.op)
            spans = ops.argument_spans(known.definition.input_arg, stage.definition) if known and known.is_stage else ()
            datasets = build.dataset_positions(stage) if spans else ()
            for name, span in spans:
                if name not in _DATA_INPUTS and "other_arg" not in name:
                    yield from ((stage.inputs[position], None, VALUE) for position in span if position not in datasets)

    def _choosing(self, aspect: Any) -> Any:
        """Returns what counts of a condition, where `aspect` counts of the results that it chooses between."""
        return VALUE

    def _results(self, caller: Node, index: int, tensor: int | None, aspect: Aspect) -> list[Place]:
        return [(self._program.bodies[name].results[index], tensor, aspect) for name in self._program.called_by(caller)]

    def _sources(self, node: Node, tensor: int | None, aspect: Aspect) -> list[Place]:
        """Returns the places on which a place depends directly."""
        program = self._program
        if node.op == ARGUMENT:
            callers = program.callers.get(program.owners.get(node, ""), ())
            return [place for caller in callers for place in self._argument(node, caller, tensor, aspect)]
        if node.is_stage:
            return self._of_dataset(node, aspect) if tensor is None else self._of_elements(node, tensor, aspect)
        source, index = (node.inputs[0], node.index) if node.op == OUTPUT else (node, 0)
        if source.op in ("Identity", "IdentityN"):
            return [(source.inputs[index], tensor, aspect)]
        if source.op in ops.CALLS or source.op in program.library:
            return self._results(source, index, tensor, aspect)
        if source.op in ops.BRANCHES:
            places = self._results(source, index, tensor, aspect)
            is_fixed = aspect is SHAPE and tensor is None and _has_fixed_shape(source, index)
            return places if is_fixed else [*places, (source.inputs[0], None, self._choosing(aspect))]
        if source.op in LOOPS:
            return self._loop_variable(source, index, tensor, aspect)
        return self._of_op(source, aspect)

    def _of_op(self, node: Node, aspect: Any) -> list[Place]:
        """Returns what an aspect of a plain op's output depends on."""
        inputs = node.inputs
        if node.op in READING_SHAPES:
            return [(source, None, SHAPE) for source in inputs]
        if not self._through_seeds and node.op.startswith("Stateless"):
            seeds = [node.input(name) for name in _SEED_INPUTS]
            inputs = [source for source in inputs if source not in seeds]
        places: list[Place] = [(source, None, aspect) for source in inputs]
        if aspect is ORDER:
            places += [(source, None, VALUE) for source in node.inputs[_ORDERED_BY.get(node.op, slice(0))]]
        if aspect is SHAPE:
            shaping = [node.input("shape"), *node.inputs[_SHAPED_BY.get(node.op, slice(0))]]
            places += [(source, None, VALUE) for source in shaping if source]
        for name in self._program.called_by(node):
            places += [(result, None, aspect) for result in self._program.bodies[name].results]
        if aspect is VALUE and (handle := node.input("resource") or node.input("table_handle")):
            places += [(source, None, VALUE) for writer in self._writers(handle) for source in writer.inputs[1:]]
        return places

    def _writers(self, handle: Node) -> list[Node]:
        program = self._program
        resources = program.resources_behind(handle)
        writers = (node for node in program.nodes if node.op in ops.MUTATIONS and node in program.owners)
        return [node for node in writers if resources & program.resources_behind(node.inputs[0])]

    def _loop_variable(self, loop: Node, index: int, tensor: int | None, aspect: Aspect) -> list[Place]:
        condition, body = (self._program.bodies[loop.attr(name).func.name] for name in ("cond", "body"))
        places: list[Place] = [(loop.inputs[index], tensor, aspect), (body.results[index], tensor, aspect)]
        is_fixed = aspect is SHAPE and _has_fixed_shape(loop, index)
        return places if is_fixed else [*places, (condition.results[0], None, self._choosing(aspect))]

    def _argument(self, argument: Node, caller: Node, tensor: int | None, aspect: Aspect) -> list[Place]:
        """Returns what one caller passes as an argument."""
        if caller.op in LOOPS:
            return self._loop_variable(caller, argument.index, tensor, aspect)
        if passed := self._program.passed_as(argument, caller):
            return [(passed, tensor, aspect)]
        if caller.op not in stage_table.PER_ELEMENT:
            return [(source, None, VALUE) for source in caller.inputs]
        state = ops.input_positions(caller.definition, "initial_state")
        if argument.index >= len(state):
            return [(caller.inputs[0], argument.index - len(state), aspect)]
        return [
            (caller.inputs[state[argument.index]], None, aspect),
            *self._results(caller, argument.index, None, aspect),
        ]

    def _of_dataset(self, stage: Node, aspect: Aspect) -> list[Place]:
        """Returns what an aspect of a stage as a whole depends on."""
        if aspect is VALUE:
            return [(stage, index, VALUE) for index in range(len(layouts.flat_layout(stage)))]
        if aspect is SHAPE or self._hides_order(stage):
            return []  # `choices` covers whatever decides a dataset's size.
        places: list[Place] = [(source, None, ORDER) for source in build.dataset_inputs(stage)]
        if stage.op in stage_table.UNBATCHING:
            places += [(stage.inputs[0], index, ORDER) for index in range(len(layouts.flat_layout(stage)))]
        elif stage.op in stage_table.FROM_SLICES:
            places += [(source, None, ORDER) for source in stage.inputs]
        elif stage.op in stage_table.FLATTENING:
            places += self._results(stage, 0, None, ORDER)
        return places

    def _of_elements(self, stage: Node, tensor: int, aspect: Aspect) -> list[Place]:
        """Returns what one tensor of a stage's elements depends on."""
        layout = layouts.flat_layout(stage)
        if aspect is SHAPE and tensor < len(layout):
            dtype, shape = layout[tensor]
            if dtype != ops.VARIANT and shape is not None and None not in shape:
                return []
        sources = build.dataset_inputs(stage)
        if stage.op in _KEEPING_TENSORS:
            return [(source, tensor, aspect) for source in sources[stage.op in stage_table.CHOOSE :]]
        if stage.op in stage_table.FROM_CONSTANTS:
            return [(source, None, aspect) for source in stage.inputs[tensor :: len(layout)]]
        if stage.op in stage_table.FLATTENING:
            return self._results(stage, 0, tensor, aspect)
        if stage.op in stage_table.PER_ELEMENT and tensor < len(layout):
            state = ops.input_positions(stage.definition, "initial_state")
            return self._results(stage, len(state) + tensor, None, aspect)
        if stage.op in stage_table.ZIP:
            parts = [(source, index) for source in sources for index in range(len(layouts.flat_layout(source)))]
            if len(parts) == len(layout) > tensor:
                return [(*parts[tensor], aspect)]
        results = [result for name in self._program.called_by(stage) for result in self._program.bodies[name].results]
        return [(source, None, VALUE) for source in (*stage.inputs, *results)]


def _has_fixed_shape(node: Node, index: int) -> bool:
    shapes = node.attr("output_shapes").list.shape
    types = node.attr("Tout").list.type or node.attr("T").list.type
    if index >= len(shapes) or types[index] == ops.VARIANT:
        return False
    return not shapes[index].unknown_rank and all(dimension.size >= 0 for dimension in shapes[index].dim)


def _stages_before(stage: Node) -> list[Node]:
    found = {stage: None}
    pending = [stage]
    while pending:
        sources = [source for source in build.dataset_inputs(pending.pop()) if source not in found]
        found.update(dict.fromkeys(sources))
        pending += sources
    return list(found)
