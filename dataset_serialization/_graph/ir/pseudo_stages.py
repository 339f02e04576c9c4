"""Stages that the rewrites build with, and that `lowering` at last turns into TensorFlow's own.

A stage takes its seeds when it is built. So stages that need new seeds for each pass or each epoch are built again each
time, by the function of a `flat_map`. Until the lowering, they stay ordinary nodes that other rewrites can change.
"""

from typing import NamedTuple

import tensorflow as tf

from dataset_serialization._graph.ir import build, functions, integers, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Node, make, topological_order

# No op has a space in its name. After each stand-in come its inputs.
VARIABLE = "scope variable"  # A number that a `PASS` or an `EPOCHS` gives to its stages.
PASS = "each pass"  # stages, variable, seed. The variable is drawn anew for each iterator.
EPOCHS = "each epoch"  # stages, count, variable, first. A `repeat` that numbers its epochs, and starts at `first`.
COUNTED = "with cardinality"  # input, cardinality. Unlike `assert_cardinality`, it raises no error.
SELECT = "select positions"  # input, start, origin. See `Positions`.
COUNTER = "count from"  # start. An endless source.
PASSING_ELEMENTS = frozenset({PASS, EPOCHS, COUNTED, SELECT})  # Each yields elements of its first input, unchanged.
REPEATS = stage_table.REPEAT | {EPOCHS}
MOST_SKIPPED = 2**31 - 1  # TensorFlow's `skip` and `shard` cut their count to 32 bits, and say nothing.


class Positions(NamedTuple):
    """The positions from `start` on that lie in a block. A block begins at `origin`, and every `period` around it."""

    start: Int
    origin: Int
    width: int
    period: int

    def shifted(self, offset: Int) -> "Positions":
        start = integers.maximum(integers.add(self.start, offset), 0)
        return self._replace(start=start, origin=integers.add(self.origin, offset))

    def scaled(self, factor: int) -> "Positions":
        start, origin = integers.multiply(self.start, factor), integers.multiply(self.origin, factor)
        return Positions(start, origin, self.width * factor, self.period * factor)

    def among(self, size: Int) -> Int:
        """Returns how many of `size` elements are chosen. A negative size stays as it is."""
        chosen = integers.subtract(self._before(size), self._before(self.start))
        return integers.if_negative(size, size, integers.maximum(chosen, 0))

    def _before(self, position: Int) -> Int:
        distance = integers.subtract(position, self.origin)
        in_whole_periods = integers.multiply(integers.divide(distance, self.period), self.width)
        return integers.add(in_whole_periods, integers.minimum(integers.remainder(distance, self.period), self.width))


def is_stage(node: Node) -> bool:
    return node.is_stage or node.op in PASSING_ELEMENTS


def is_in_scope(node: Node) -> bool:
    """Whether a node that is not a stage is made anew for each pass or epoch."""
    return any(source.op == VARIABLE for source in topological_order([node]))


def variable() -> Node:
    return functions.argument(tf.int64.as_datatype_enum, VARIABLE)


def each_pass(body: Node, draw: Node, seed: Int) -> Node:
    return build.after(body, PASS, draw, seed)


def each_epoch(body: Node, count: Int, epoch: Node, first: Int = 0, ends_if_empty: bool = False) -> Node:
    return build.after(body, EPOCHS, count, epoch, first, ends_if_empty=ends_if_empty)


def counted(source: Node, count: Int, reads_to_end: bool = False, batch_size: int = 0) -> Node:
    """Args:
    reads_to_end: whether to ask the input for another element after the last, as a plain pass does.
    batch_size: the one that the input shows, if it is to stay in sight.
    """
    if count == build.UNKNOWN:
        return source
    return build.after(source, COUNTED, count, sets_cardinality=True, reads_to_end=reads_to_end, batch_size=batch_size)


def selected(source: Node, positions: Positions, can_skip: bool) -> Node:
    """`can_skip` says that the start is at most `MOST_SKIPPED`."""
    start, origin, width, period = positions
    if can_skip and width == period:
        return build.skipped(source, start)
    if can_skip and width == 1:
        index = integers.remainder(integers.subtract(origin, start), period)
        return build.after(build.skipped(source, start), stage_table.SHARD.op, period, index)
    return build.after(source, SELECT, start, origin, width=width, period=period, can_skip=can_skip)


def positions_of(select: Node) -> Positions:
    start, origin = map(integers.of, select.inputs[1:])
    return Positions(start, origin, select.attr("width").i, select.attr("period").i)


def counter(start: Int) -> Node:
    return build.stage(COUNTER, [start], [build.NUMBER])


def cardinality(source: Node) -> Node:
    """Returns a node in which TensorFlow works out the stage's cardinality. It depends on no scope's variable."""

    def plain(node: Node) -> Node:
        if node.op == VARIABLE:
            return integers.node_of(1)
        if node.op == EPOCHS:
            return build.after(node.inputs[0], stage_table.REPEAT.op, node.inputs[1])
        return node.inputs[0] if node.op == PASS else node

    return make("DatasetCardinality", build.rewritten([source], plain))
