"""Turns the pseudo-stages into TensorFlow's own.

before:  each_epoch(stages that use `epoch`, count=3)
after:   range(3).flat_map(lambda epoch: those stages)
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from dataset_serialization._graph.ir import build, functions, integers, layouts, pseudo_stages, stage_table
from dataset_serialization._graph.ir.integers import Int
from dataset_serialization._graph.ir.pipeline import Library, Node, Pipeline, constant, make, topological_order
from dataset_serialization._graph.read.seeding import keys
from dataset_serialization._tensorflow import stages as tensorflow_stages

_FLAGS_AT_ONCE = 1024
_LONGEST_LISTED_PERIOD = 2**16


def lowered(roots: Sequence[Node], library: Library) -> list[Node]:
    """Returns `roots` without pseudo-stages. It adds functions, and changes no node."""
    if not any(node.op in _LOWERINGS for node in topological_order(roots)):
        return list(roots)
    return build.rewritten(roots, lambda node: _LOWERINGS[node.op](node, library) if node.op in _LOWERINGS else node)


def lowered_pipeline(pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline without pseudo-stages."""
    [root] = lowered([pipeline.root], pipeline.library)
    return pipeline if root is pipeline.root else dataclasses.replace(pipeline, root=root)


def _lower_pass(node: Node, library: Library) -> Node:
    body, draw, seed = node.inputs
    inputs: list[Int] = [seed, keys.PASS_SALT, make(tensorflow_stages.NEW_SEED_GENERATOR)]
    draws = build.stage(stage_table.RANDOM.op, inputs, [build.NUMBER], rerandomize_each_iteration=True)
    return build.flat_map(build.after(draws, stage_table.TAKE.op, 1), [draw], body, "each_pass", library)


def _lower_epochs(node: Node, library: Library) -> Node:
    """Returns a `flat_map` over the numbers of the epochs."""
    body, count, epoch, first = node.inputs
    numbers = build.numbers(first, integers.if_negative(integers.of(count), integers.MAX, count))
    if not node.attr("ends_if_empty").b:
        return build.flat_map(numbers, [epoch], body, "each_epoch", library)
    # `repeat()` ends at an empty epoch, where `flat_map` would search for ever. So a marker follows each epoch's
    # elements, and the stage stops at a marker that comes first.
    flat = layouts.flat_specs(body)
    fillers = [*(_filler(spec.dtype) for spec in flat), constant(False)]
    marker = build.one_element(fillers, [tf.TensorSpec(None, spec.dtype) for spec in (*flat, build.FLAG)])
    marked = build.after(build.zipped(body, _always(True)), stage_table.CONCATENATE.op, marker)
    is_finite = make("GreaterEqual", [count, integers.node_of(0)], T=tf.int64)
    may_be_first = build.one_element([is_finite], [build.FLAG])
    marked = build.zipped(marked, build.after(may_be_first, stage_table.CONCATENATE.op, _always(True)))
    epochs = build.flat_map(numbers, [epoch], marked, "each_epoch", library)
    arguments = build.arguments_for(epochs)
    name = functions.add(library, "epoch_has_elements", arguments, [make("LogicalOr", arguments[-2:])])
    epochs = build.after(epochs, stage_table.TAKE_WHILE.op, predicate=build.function_attr(name), Targuments=[])
    return build.first_tensors(build.filtered(epochs, -2, library), len(flat), library)


def _filler(dtype: tf.DType) -> Node:
    if dtype == tf.variant:
        return make("OptionalNone")
    node = make("Const", dtype=dtype)
    node.definition.attr["value"].tensor.dtype = dtype.as_datatype_enum  # With no values, it is a scalar zero.
    return node


def _always(value: bool) -> Node:
    return build.endless(build.flags(value, _FLAGS_AT_ONCE))


def _lower_counted(node: Node, library: Library) -> Node:
    """Returns the input with a known cardinality.

    `repeat()` of an empty stage of unknown size is empty, but counts as endless. `take` then sets any size.
    """
    source, count = node.inputs[0], integers.of(node.inputs[1])
    flat = layouts.flat_specs(node)
    batch_size = node.attr("batch_size").i
    nothing = build.no_batches(flat, batch_size, library) if batch_size else build.no_elements(flat, library)
    endless = build.after(source, stage_table.CONCATENATE.op, build.endless(nothing))
    if count == build.INFINITE:
        return endless
    if not node.attr("reads_to_end").b:
        return build.after(endless, stage_table.TAKE.op, count)
    # `zip` asks its first input for another element before it finds that the second has ended.
    bound = build.after(_always(True), stage_table.TAKE.op, count)
    return build.first_tensors(build.zipped(endless, bound), len(flat), library)


def _lower_select(node: Node, library: Library) -> Node:
    source = node.inputs[0]
    start, origin, width, period = pseudo_stages.positions_of(node)
    phase = integers.remainder(integers.subtract(start, origin), period)
    mask = build.skipped(build.endless(_periods(width, period)), phase)
    if node.attr("can_skip").b:
        source = build.skipped(source, start)
    else:
        mask = build.after(build.after(_always(False), stage_table.TAKE.op, start), stage_table.CONCATENATE.op, mask)
    chosen = build.filtered(build.zipped(source, mask), -1, library)
    return build.first_tensors(chosen, len(layouts.flat_layout(node)), library)


def _periods(width: int, period: int) -> Node:
    """Returns whole periods of flags. Every element pays for each stage here, so a short period is one tensor."""
    if period > _LONGEST_LISTED_PERIOD:
        block = build.after(_always(True), stage_table.TAKE.op, width)
        return build.after(
            block, stage_table.CONCATENATE.op, build.after(_always(False), stage_table.TAKE.op, period - width)
        )
    bounds = map(integers.node_of, (0, period * -(-_FLAGS_AT_ONCE // period), 1))
    places = integers.remainder(make("Range", list(bounds), Tidx=tf.int64), period)
    return build.slices([make("Less", [integers.node_of(places), integers.node_of(width)], T=tf.int64)], [build.FLAG])


def _lower_counter(node: Node, library: Library) -> Node:
    start = keys.counted_from(integers.of(node.inputs[0]))
    # The range never runs out. `repeat` only tells `zip` so, which keeps the other input's cardinality.
    return build.endless(build.numbers(start, integers.MAX))


_LOWERINGS = {
    pseudo_stages.PASS: _lower_pass,
    pseudo_stages.EPOCHS: _lower_epochs,
    pseudo_stages.COUNTED: _lower_counted,
    pseudo_stages.SELECT: _lower_select,
    pseudo_stages.COUNTER: _lower_counter,
    pseudo_stages.TWO_WAYS: lambda node, library: node.inputs[0],
}
