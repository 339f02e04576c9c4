"""Stages that TensorFlow lacks. The rewrites build with them, and `lowering` at last turns them into its own.

A stage takes its seeds when it is built. So stages that need new seeds for each pass or each epoch are built again each
time, by the function of a `flat_map`. Those stages are in the *scope* of that pass or epoch. Until the lowering, they
stay ordinary nodes that other rewrites can change.
"""

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from dataset_serialization._graph.ir import build, functions, integers, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Node, make

# No op has a space in its name. After each pseudo-stage come its inputs.
VARIABLE = "scope variable"  # A number that a `PASS` or an `EPOCHS` gives to its stages.
PASS = "each pass"  # stages, variable, seed. The variable is drawn anew for each iterator.
EPOCHS = "each epoch"  # stages, count, variable, first. A `repeat` that numbers its epochs, and starts at `first`.
COUNTED = "with cardinality"  # input, cardinality. Unlike `assert_cardinality`, it raises no error.
SELECT = "select positions"  # input, start, origin. See `Positions`.
COUNTER = "count from"  # start. An endless source.
TWO_WAYS = "two ways"  # slow, quick. Both give the same elements, but only the slow one shows their batch size.
PASSING_ELEMENTS = frozenset({PASS, EPOCHS, COUNTED, SELECT})  # Each yields elements of its first input, unchanged.
REPEATS = stage_table.REPEAT | {EPOCHS}
_SHOWING_INPUT = stage_table.having(stage_table.Fact.SHOWS_BATCH_SIZE) - stage_table.BATCHING | {TWO_WAYS}
MOST_SKIPPED = 2**31 - 1  # TensorFlow's `skip` and `shard` cut their count to 32 bits, and say nothing.


class Positions(NamedTuple):
    """The positions from `start` on that lie in a block. A block begins at `origin`, and every `period` around it."""

    start: Int
    origin: Int
    width: int
    period: int

    def shifted(self, offset: Int) -> "Positions":
        """Returns the same choice among elements that have `offset` others before them."""
        start = integers.maximum(integers.add(self.start, offset), 0)
        return self._replace(start=start, origin=integers.add(self.origin, offset))

    def scaled(self, factor: int) -> "Positions":
        """Returns the same choice among the rows of batches of `factor`."""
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
    """Whether the node gives a dataset, as one of TensorFlow's stages or as a pseudo-stage over one."""
    return node.is_stage or node.op in PASSING_ELEMENTS or node.op == TWO_WAYS


def in_scope(nodes: Iterable[Node]) -> set[Node]:
    """Returns the nodes that are made anew for each pass or epoch. It takes all nodes, each after its inputs."""
    variables: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        used = [variables[source] for source in (*node.inputs, *node.controls) if source in variables]
        found = frozenset([node] if node.op == VARIABLE else ()).union(*used)
        if node.op in (PASS, EPOCHS):
            found -= {node.inputs[1 if node.op == PASS else 2]}
        if found:
            variables[node] = found
    return set(variables)


def shows_batch_size_of_input(node: Node) -> bool:
    """Whether Keras and `tf.distribute` look through the stage for a batch size."""
    return node.op in _SHOWING_INPUT or (node.op == COUNTED and bool(node.attr("batch_size").i))


def two_ways(slow: Node, quick: Node) -> Node:
    """Returns a stage that is `slow`, except that the loaded dataset's own iterators run `quick`.

    The two may share their inputs, but the stages between must keep nothing from one pass to the next.
    """
    return build.after(slow, TWO_WAYS, quick)


def the_quick_way(root: Node) -> Node:
    """Returns the pipeline with the quick way of each `TWO_WAYS`. That is `root` itself if it has none."""
    return build.rewritten([root], lambda node: node.inputs[1] if node.op == TWO_WAYS else node)[0]


def variable() -> Node:
    """Returns a new node that stands for the number of a pass or an epoch."""
    return functions.argument(tf.int64.as_datatype_enum, VARIABLE)


def each_pass(body: Node, draw: Node, seed: Int) -> Node:
    """Returns a stage that builds `body` for each iterator, with the next number of the seed's series as `draw`."""
    return build.after(body, PASS, draw, seed)


def each_epoch(body: Node, count: Int, epoch: Node, first: Int = 0, ends_if_empty: bool = False) -> Node:
    """Returns a `repeat(count)` that builds `body` anew for each `epoch`, and leaves out those before `first`."""
    return build.after(body, EPOCHS, count, epoch, first, ends_if_empty=ends_if_empty)


def counted(source: Node, count: Int, reads_to_end: bool = False, batch_size: int = 0) -> Node:
    """Returns `source` with the cardinality `count`, which it has but may not show.

    Args:
        reads_to_end: whether to ask the input for another element after the last, as a plain pass does.
        batch_size: the one that the input shows, if it is to stay in sight.
    """
    if count == build.UNKNOWN:
        return source
    return build.after(source, COUNTED, count, sets_cardinality=True, reads_to_end=reads_to_end, batch_size=batch_size)


def selected(source: Node, positions: Positions, can_skip: bool) -> Node:
    """Returns a stage with only these positions of `source`. With `can_skip`, the start is at most `MOST_SKIPPED`."""
    start, origin, width, period = positions
    if can_skip and width == period:
        return build.skipped(source, start)
    if can_skip and width == 1:
        index = integers.remainder(integers.subtract(origin, start), period)
        return build.after(build.skipped(source, start), stage_table.SHARD.op, period, index)
    return build.after(source, SELECT, start, origin, width=width, period=period, can_skip=can_skip)


def positions_of(select: Node) -> Positions:
    """Returns the positions that a `SELECT` chooses."""
    start, origin = map(integers.of, select.inputs[1:])
    return Positions(start, origin, select.attr("width").i, select.attr("period").i)


def counter(start: Int) -> Node:
    """Returns an endless stage that counts from `start`."""
    return build.stage(COUNTER, [start], [build.NUMBER])


def cardinality(source: Node) -> Node:
    """Returns a node in which TensorFlow works out the stage's cardinality. It depends on no scope's variable."""

    def plain(node: Node) -> Node:
        if node.op == VARIABLE:
            return integers.node_of(1)
        if node.op == EPOCHS:
            return build.after(node.inputs[0], stage_table.REPEAT.op, node.inputs[1])
        return node.inputs[0] if node.op == PASS else node

    asked = source.inputs[1] if source.op == COUNTED else make("DatasetCardinality", [source])
    return build.rewritten([asked], plain)[0]


def cut(source: Node, workers: int, index: int) -> Node:
    """Returns a `shard` that is marked as the place where the workers' common stages end."""
    return build.after(source, stage_table.SHARD.op, workers, index, _is_cut=True)


def is_cut(node: Node) -> bool:
    """Whether `cut` made the node."""
    return node.attr("_is_cut").b
