"""Moves a choice of positions, which is what `shard` and `skip` make, up toward the source.

before:  files.map(decode).batch(32), of which every 8th batch is wanted
after:   files.select(32 of every 256).map(decode).batch(32)
"""

import math
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.analysis.effects import Purity
from dataset_serialization._graph.analysis.sizes import Sizes
from dataset_serialization._graph.ir import build, integers, layouts, ops, pseudo_stages, row_sources, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.passes import Steps, recurse
from dataset_serialization._graph.ir.pipeline import Node
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import COUNTED, COUNTER, EPOCHS, PASS, Positions
from dataset_serialization._graph.read.seeding import stateless_ops
from dataset_serialization._graph.runtime import mapped_arrays

_ALWAYS_PASSED = stage_table.TUNING | stage_table.PARSE_EXAMPLE | {PASS, COUNTED}
_REMOVABLE = stage_table.having(stage_table.Fact.REMOVED_IF_IDLE)
_PASSED = (
    _ALWAYS_PASSED | stage_table.MAPS | stage_table.EVEN_BATCHES | stage_table.SKIP | stage_table.TAKE | stage_table.ZIP
)
_LARGE_ROW_BYTES = 4096  # Reading such a row from a mapped file costs more than choosing it does.
_MOST_LIGHT_OPS, _MOST_LIGHT_VALUES = 32, 2**14
_MOST_POSITIONS = 2**60  # Beyond it, the arithmetic in the graph could overflow.


def select(program: ProgramIndex, positions: Positions) -> Node:
    """Returns a stage that gives only these positions of the pipeline. It changes no node."""
    return recurse(_Selector(program).select(program.pipeline.root, positions, counted_later=False))


class _Selector:
    def __init__(self, program: ProgramIndex) -> None:
        self._program, self._purity, self._sizes = program, Purity(program), Sizes()
        # tf.data's optimizations change how often these open their inputs, or how far they run ahead.
        changing = {node for node in self._purity.reopening if not self._is_repeat_as_written(node)}
        self._unfit_for_scope = program.after(self._purity.impure | changing)

    def _is_repeat_as_written(self, node: Node) -> bool:
        """Whether this is a `repeat` that tf.data neither removes nor fuses with a shuffle."""
        if node.op not in stage_table.REPEAT or (integers.known(node.inputs[1]) or 0) < 2:
            return False
        while node.op in _REMOVABLE and not self._program.computes(node):
            node = node.inputs[0]
        return node.op not in stage_table.SHUFFLE

    def select(self, node: Node, positions: Positions, counted_later: bool) -> Steps:
        """Returns a stage that gives only `positions` of `node`, selecting as near the source as is safe and pays.

        With `counted_later`, a later stage sets the cardinality.
        """
        op, history = node.op, self._purity.with_history
        if op == COUNTER:
            first = pseudo_stages.counter(integers.add(integers.of(node.inputs[0]), positions.start))
            rest = positions._replace(start=0, origin=integers.subtract(positions.origin, positions.start))
            return self._here(first, rest, counted_later)
        if node in self._purity.impure or not self._can_pass(node, positions, counted_later):
            return self._here(node, positions, counted_later)
        if op in stage_table.EVEN_BATCHES and positions.width < positions.period and not self._saves_work(node):
            return (yield self._whole_batches(node, positions, counted_later))
        if op in pseudo_stages.REPEATS and integers.known(node.inputs[1]) != 1:
            return (yield self._repeat(node, positions, counted_later))
        inputs = list(node.inputs)
        if op == COUNTED or op in stage_table.TAKE:
            inputs[1] = integers.node_of(positions.among(integers.of(inputs[1])))
        elif op in stage_table.SKIP:
            return (yield self.select(inputs[0], positions.shifted(integers.of(inputs[1])), counted_later))
        elif op in stage_table.EVEN_BATCHES:
            positions = positions.scaled(build.batch_size(node) or 1)
        elif op == EPOCHS:
            counted_later = True
        for position in build.dataset_positions(node):
            inputs[position] = yield self.select(inputs[position], positions, counted_later or op in (COUNTED, PASS))
        if op == COUNTED:
            return pseudo_stages.counted(inputs[0], integers.of(inputs[1]), reads_to_end=node in history)
        return build.changed(node, inputs)

    def _whole_batches(self, node: Node, positions: Positions, counted_later: bool) -> Steps:
        """Chooses among the batches, as choosing among their rows would cost more than it saves. `skip` moves on."""
        if positions.width == 1 and positions.start != 0:
            node = yield self.select(node, Positions(positions.start, 0, 1, 1), counted_later)
            positions = Positions(0, integers.subtract(positions.origin, positions.start), 1, positions.period)
        return self._here(node, positions, counted_later)

    def _can_pass(self, node: Node, positions: Positions, counted_later: bool) -> bool:
        op, has_history = node.op, node in self._purity.with_history
        if op in _ALWAYS_PASSED:
            return True
        if (op in stage_table.MAPS or op in stage_table.MAP_AND_BATCH) and not node.attr("preserve_cardinality").b:
            return False  # Its function can end the dataset.
        if op in stage_table.EVEN_BATCHES:
            size = build.batch_size(node)
            if size is None or size * positions.period > pseudo_stages.MOST_SKIPPED:
                return False
            return isinstance(positions.start, Node) or size * positions.start < _MOST_POSITIONS
        if op in stage_table.SKIP:
            count = integers.known(node.inputs[1])
            return count is not None and 0 <= count < _MOST_POSITIONS
        if (
            op in stage_table.TAKE
        ):  # It would stop reading sooner, and in an epoch without positions not open its input.
            count = integers.known(node.inputs[1])
            is_noticed = has_history or (counted_later and node in self._purity.with_epochs)
            return count is not None and count < _MOST_POSITIONS and not is_noticed
        if op in stage_table.ZIP:
            return not has_history or all(self._is_counter(source) for source in node.inputs[1:])
        if op in pseudo_stages.REPEATS:
            return self._can_pass_repeat(node, positions)
        return op in stage_table.MAPS and not row_sources.has_batches(
            node
        )  # Selecting among recorded batches would hide their size.

    def _is_counter(self, node: Node) -> bool:
        while node.op in (COUNTED, PASS):
            node = node.inputs[0]
        return node.op == COUNTER

    def _can_pass_repeat(self, node: Node, positions: Positions) -> bool:
        source, count = node.inputs[0], integers.known(node.inputs[1])
        size = self._sizes.certain(source)
        if not size or size >= _MOST_POSITIONS or not count or count < build.INFINITE:
            return False
        if node.op == EPOCHS:
            return True
        # Each epoch is then built anew, and its batches too. A light function pays for that only by whole epochs.
        skips_epochs = not isinstance(positions.start, int) or positions.start >= size
        return source not in self._unfit_for_scope and self._saves_work(source, counts_light=skips_epochs)

    def _saves_work(self, node: Node, counts_light: bool = True) -> bool:
        """Whether the positions can get past a function that does something, or to large rows in a mapped file."""
        pending, seen = [node], set()
        while pending:
            stage = pending.pop()
            is_sized_repeat = stage.op in pseudo_stages.REPEATS and self._sizes.certain(stage.inputs[0])
            if stage in seen or stage in self._purity.impure:
                continue
            seen.add(stage)
            if stage.op in _PASSED or is_sized_repeat:
                if self._program.computes(stage) and (counts_light or not self._is_light(stage)):
                    return True
                pending += build.dataset_inputs(stage)
            elif _reads_large_mapped_rows(stage):
                return True
        return False

    def _is_light(self, stage: Node) -> bool:
        """Whether the stage's function is a little arithmetic on small tensors, which costs less than the call."""
        inside = [node for node in self._program.inside([stage]) if node.op not in ("Const", "Identity")]
        sizes = [spec.shape.num_elements() for spec in layouts.flat_specs(stage)]
        is_small = None not in sizes and sum(sizes) <= _MOST_LIGHT_VALUES and 0 < len(inside) <= _MOST_LIGHT_OPS
        return is_small and all(node.op in ops.ELEMENTWISE or stateless_ops.has_twin(node.op) for node in inside)

    def _repeat(self, node: Node, positions: Positions, counted_later: bool) -> Steps:
        source, count = node.inputs[0], integers.of(node.inputs[1])
        size = self._sizes.certain(source) or 1
        epoch = node.inputs[2] if node.op == EPOCHS else pseudo_stages.variable()
        has_history = node in self._purity.with_history
        shifted = positions.shifted(integers.multiply(epoch, -size))
        body = yield self.select(source, shifted._replace(start=integers.minimum(shifted.start, size)), True)
        first: Int = 0 if has_history else integers.divide(positions.start, size)
        if node.op != EPOCHS and source in self._purity.with_epochs and count != build.INFINITE:
            # After its last epoch, `repeat` opens its input once more, which uses up one of a reshuffle's orders.
            last = pseudo_stages.variable()
            opened = pseudo_stages.each_epoch(_only_opened(source, last), 1, last)
            epochs = build.after(pseudo_stages.each_epoch(body, count, epoch), stage_table.CONCATENATE.op, opened)
        else:
            epochs = pseudo_stages.each_epoch(body, count, epoch, first)
        epochs.controls = node.controls
        return epochs if counted_later else self._with_size(epochs, node, positions)

    def _here(self, node: Node, positions: Positions, counted_later: bool) -> Node:
        size = self._sizes.certain(node)
        if size is not None:
            positions = positions._replace(start=integers.minimum(positions.start, size))
        furthest = positions.start if isinstance(positions.start, int) else size
        chosen = pseudo_stages.selected(
            node, positions, furthest is not None and furthest <= pseudo_stages.MOST_SKIPPED
        )
        return (
            chosen if counted_later or chosen.op != pseudo_stages.SELECT else self._with_size(chosen, node, positions)
        )

    def _with_size(self, chosen: Node, whole: Node, positions: Positions) -> Node:
        size = self._sizes.reported(whole)
        count = positions.among(pseudo_stages.cardinality(whole) if size is None else size)
        return pseudo_stages.counted(chosen, count, reads_to_end=whole in self._purity.with_history)


def _reads_large_mapped_rows(stage: Node) -> bool:
    while stage.op in stage_table.CHOOSING or stage.op in pseudo_stages.PASSING_ELEMENTS:
        stage = stage.inputs[0]
    values: list[Any] = [source.value for source in stage.inputs if mapped_arrays.is_mapped(source)]
    if row_sources.has_batches(stage) or not row_sources.RowSource.read_by(stage) or not values:
        return False
    if stage.op in stage_table.MAP or any(value.dtype == tf.string for value in values):
        return True  # Rows of varying size are cut out one by one.
    return sum(math.prod(value.shape[1:]) * value.dtype.size for value in values) >= _LARGE_ROW_BYTES


def _only_opened(source: Node, number: Node) -> Node:
    """Returns an empty stage that opens `source`. `zip` would read from both inputs, but a chooser reads from none."""
    inputs = [build.numbers(number, number), source]
    return build.stage(stage_table.CHOOSE.op, inputs, layouts.flat_specs(source), N=1)
