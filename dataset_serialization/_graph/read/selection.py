"""Moves a choice of positions, which is what `shard` and `skip` make, up toward the source.

before:  files.map(decode).batch(32), of which every 8th batch is wanted
after:   files.select(32 of every 256).map(decode).batch(32)
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from dataset_serialization._graph.analysis.effects import Purity
from dataset_serialization._graph.analysis.sizes import Sizes, cardinality_of, is_endless
from dataset_serialization._graph.ir import (
    build,
    functions,
    integers,
    layouts,
    ops,
    pseudo_stages,
    row_sources,
    stage_table,
)
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.passes import Steps, recurse
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, make
from dataset_serialization._graph.ir.program_index import ProgramIndex
from dataset_serialization._graph.ir.pseudo_stages import COUNTED, COUNTER, EPOCHS, PASS, Positions
from dataset_serialization._graph.runtime import defer, mapped_arrays

_ALWAYS_PASSED = stage_table.TUNING | stage_table.PARSE_EXAMPLE | {PASS, COUNTED}
_REMOVABLE = stage_table.having(stage_table.Fact.REMOVED_IF_IDLE)
_PASSED = (
    _ALWAYS_PASSED | stage_table.MAPS | stage_table.EVEN_BATCHES | stage_table.SKIP | stage_table.TAKE | stage_table.ZIP
)
_LARGE_ROW_BYTES = 4096  # Reading such a row from a mapped file costs more than choosing it does.
_MOST_POSITIONS = 2**60  # Beyond it, the arithmetic in the graph could overflow.


def select(program: ProgramIndex, stage: Node, positions: Positions) -> Node:
    """Returns a stage that gives only these positions of one of the pipeline's. It changes no node."""
    return recurse(_Selector(program).select(stage, positions, counted_later=False))


def in_whole_groups(program: ProgramIndex, start: int, workers: int) -> Node:
    """Returns the pipeline from `start` on, without the last elements that would not give one to each worker.

    If the size is not known, each group of elements has to be seen to be whole before any of them is passed on. That
    is done where a later selection stops, so that the stages after it still compute only what is wanted.
    """
    root = program.pipeline.root
    if (size := Sizes().certain(root)) is not None:
        kept = max(size - start, 0) // workers * workers
        return build.skipped(build.after(root, stage_table.TAKE.op, min(start, size) + kept), min(start, size))
    rest = select(program, root, Positions(start, 0, 1, 1)) if start else root
    if is_endless(root, program):
        return rest
    program = ProgramIndex.for_rewriting(dataclasses.replace(program.pipeline, root=rest))
    whole = recurse(_Selector(program).whole_groups(rest, workers, workers))
    count = cardinality_of(rest)
    rounded = integers.multiply(integers.divide(count, workers), workers)
    return pseudo_stages.counted(whole, integers.if_negative(count, count, rounded), reads_to_end=True)


class _Selector:
    """Walks from a stage toward the source, with the positions that are wanted of each stage."""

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

    def whole_groups(self, node: Node, period: int, needed: int) -> Steps:
        """Returns `node` without its last group of `period` elements, if that has fewer than `needed`."""
        is_keyed = node.op in stage_table.ZIP and all(map(self._is_counter, node.inputs[1:]))
        is_one_each = node.op in _ALWAYS_PASSED or node.op in stage_table.MAPS or defer.makes_one_batch(node)
        can_pass = node not in self._purity.impure and self._can_pass(node, Positions(0, 0, 1, period), False)
        if not (can_pass and (is_keyed or is_one_each or node.op in stage_table.EVEN_BATCHES)):
            return _without_short_group(node, period, needed, self._program.library)
        if node.op in stage_table.EVEN_BATCHES:
            size, drops = build.batch_size(node) or 1, build.drops_remainder(node)
            if drops is None or not self._saves_work(node):
                return _without_short_group(node, period, needed, self._program.library)
            period, needed = period * size, needed * size if drops else (needed - 1) * size + 1
        source = yield self.whole_groups(node.inputs[0], period, needed)
        return source if node.op == COUNTED else build.with_input(node, source)

    def _whole_batches(self, node: Node, positions: Positions, counted_later: bool) -> Steps:
        """Chooses among the batches, as choosing among their rows would cost more than it saves. `skip` moves on."""
        if positions.width == 1 and positions.start != 0:
            node = yield self.select(node, Positions(positions.start, 0, 1, 1), counted_later)
            positions = Positions(0, integers.subtract(positions.origin, positions.start), 1, positions.period)
        return self._here(node, positions, counted_later)

    def _can_pass(self, node: Node, positions: Positions, counted_later: bool) -> bool:
        """Whether selecting from the stage's inputs gives the same as selecting from the stage."""
        op, has_history = node.op, node in self._purity.with_history
        if op in _ALWAYS_PASSED or defer.makes_one_batch(node):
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
        if op in stage_table.TAKE:
            # It would stop reading sooner, and in an epoch without positions not open its input.
            count = integers.known(node.inputs[1])
            is_noticed = has_history or (counted_later and node in self._purity.with_epochs)
            return count is not None and count < _MOST_POSITIONS and not is_noticed
        if op in stage_table.ZIP:
            return not has_history or all(self._is_counter(source) for source in node.inputs[1:])
        if op in pseudo_stages.REPEATS:
            return self._can_pass_repeat(node, positions)
        # Selecting among recorded batches would hide their size.
        return op in stage_table.MAPS and not row_sources.has_batches(node)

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
            if stage.op in _PASSED or is_sized_repeat or defer.makes_one_batch(stage):
                if self._program.computes(stage) if counts_light else self._program.works_hard(stage):
                    return True
                pending += build.dataset_inputs(stage)
            elif _reads_large_mapped_rows(stage):
                return True
        return False

    def _repeat(self, node: Node, positions: Positions, counted_later: bool) -> Steps:
        """Selects inside each epoch of a `repeat` of known size, and leaves out the epochs before the start."""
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
        """Selects right after `node`."""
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
        count = positions.among(cardinality_of(whole))
        return pseudo_stages.counted(chosen, count, reads_to_end=whole in self._purity.with_history)


def _without_short_group(source: Node, period: int, needed: int, library: Library) -> Node:
    """Reads `source` in windows of `period` elements, and passes on only those that have `needed` or more."""
    flat = layouts.flat_specs(source)
    columns = [functions.argument(ops.VARIANT) for _ in flat]  # A window is one dataset for each tensor.
    inputs: list[Int] = [source, period, period, 1, constant(False)]
    windows = build.stage(stage_table.WINDOW.op, inputs, [tf.TensorSpec([], tf.variant)] * len(flat))
    window = build.stage(stage_table.ZIP.op, columns, flat, N=len(flat))
    surplus = integers.subtract(make("DatasetCardinality", [window]), needed)
    kept = build.after(window, stage_table.TAKE.op, integers.if_negative(surplus, 0, period))
    return build.flat_map(windows, columns, kept, "whole_group", library)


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
