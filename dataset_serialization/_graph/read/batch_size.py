"""Keeps the batch size in sight of `tf.distribute` and Keras.

    before:  epochs.flat_map(lambda k: rows.batch(32))
    after:   epochs.flat_map(lambda k: rows.batch(32)).unbatch().batch(32)

They read it from the graph, from the last stage back through a few kinds of stage. Where a rewrite has put another kind
after the `batch`, the batches are taken apart and made again. That is slow, so `iter()` still takes the direct way.
"""

from typing import NamedTuple

import tensorflow as tf

from dataset_serialization._graph.analysis.sizes import Sizes, cardinality_of
from dataset_serialization._graph.ir import build, functions, integers, layouts, pseudo_stages, row_sources, stage_table
from dataset_serialization._graph.ir.pipeline import OUTPUT, Library, Node, constant, make, topological_order
from dataset_serialization._graph.ir.row_sources import unbatched
from dataset_serialization._tensorflow import variants

_SHOWING = stage_table.having(stage_table.Fact.SHOWS_BATCH_SIZE) & stage_table.BATCHING


class _Batches(NamedTuple):
    size: int
    may_be_short: bool


def kept(original: Node, root: Node, library: Library, may_run_ahead: bool) -> Node:
    """Returns a stage with the elements of `root`, and the batch size of `original`."""
    batches = _shown_by(original)
    if batches is None or _shown_by(root) or _is_in_shapes(root):
        return root
    if batches.may_be_short and not may_run_ahead:
        return root
    last = []
    while root.op in stage_table.TUNING:
        last.append(root)
        root = root.inputs[0]
    made_again = _with_short_batches if batches.may_be_short else _with_full_batches
    count = cardinality_of(root)
    again = made_again(root, batches.size, library)
    if root.attr("reads_to_end").b and isinstance(count, int) and count >= 0:
        again = build.after(again, stage_table.ASSERT_CARDINALITY.op, count)
    else:
        again = pseudo_stages.counted(again, count, batch_size=batches.size)
    root = pseudo_stages.two_ways(again, root)
    for stage in reversed(last):
        root = build.with_input(stage, root)
    return root


def read_from_stages(root: Node) -> int | None:
    """Returns the batch size, if Keras finds it only by reading the stages, since the shapes do not tell it."""
    batches = _shown_by(root)
    return None if batches is None or _is_in_shapes(root) else batches.size


def _is_in_shapes(root: Node) -> bool:
    return all(spec.shape.rank and spec.shape[0] for spec in layouts.flat_specs(root))


def _shown_by(root: Node) -> _Batches | None:
    """Returns the batches that `compute_batch_size` would find behind a stage, or None."""
    sizes = Sizes()
    shown: dict[Node, _Batches | None] = {}

    is_transparent = pseudo_stages.shows_batch_size_of_input
    for node in topological_order([root], lambda node: not is_transparent(node)):
        shown[node] = None
        if node.op in _SHOWING and (size := build.batch_size(node)):
            elements = sizes.certain(node.inputs[0])
            is_even = build.drops_remainder(node) or (elements is not None and elements % size == 0)
            shown[node] = _Batches(size, not is_even and sizes.reported(node) != build.INFINITE)
        elif row_sources.has_batches(node) and (rows := row_sources.RowSource.read_by(node)) and rows.batches:
            shown[node] = _Batches(rows.batches.size, bool(rows.batches.short))
        elif is_transparent(node):
            shown[node] = _joined(node, [shown[source] for source in build.dataset_inputs(node)], sizes)
    return shown[root]


def _joined(stage: Node, inputs: list[_Batches | None], sizes: Sizes) -> _Batches | None:
    known = [one for one in inputs if one]
    if len(known) < len(inputs) or len({one.size for one in known}) != 1:
        return None
    may_be_short = any(one.may_be_short for one in known)
    if may_be_short and stage.op in stage_table.ZIP:  # Its tensors can be taken apart only if they are equally short.
        lengths = {sizes.certain(one.inputs[0]) if one.op in _SHOWING else None for one in stage.inputs}
        if len(lengths) > 1 or None in lengths:
            return None
    return _Batches(known[0].size, may_be_short)


def _with_full_batches(source: Node, size: int, library: Library) -> Node:
    rows = unbatched(source, build.rows_of(source), library)
    return build.stage(stage_table.BATCH.op, [rows, size, constant(False)], layouts.flat_specs(source))


def _with_short_batches(source: Node, size: int, library: Library) -> Node:
    """Fills each batch up with gaps. `map_and_batch` cuts a batch short where its function raises `OutOfRange`."""
    numbered = _with_errors_counted(source, library)
    arguments = build.arguments_for(numbered)
    rows = build.rows_of(source)
    name = functions.add(library, "rows_and_gaps", arguments, [_rows_and_gaps(arguments, rows, size)])
    slots = build.stage(
        stage_table.FLAT_MAP.op, [numbered], [*rows, build.FLAG], f=build.function_attr(name), Targuments=[]
    )
    *row, is_row = arguments = build.arguments_for(slots)
    checked = make("IdentityN", row, T=[spec.dtype for spec in rows])  # tf.data would not call a plain identity.
    checked.controls = [_end_unless(is_row, library)]
    results = [checked, *(Node(OUTPUT, [checked], index=index) for index in range(1, len(row)))]
    name = functions.add(library, "row_or_end", arguments, results, checked.controls)
    inputs = [slots, integers.node_of(size), integers.node_of(size), constant(False)]
    return build.stage(
        stage_table.MAP_AND_BATCH.op, inputs, layouts.flat_specs(source), f=build.function_attr(name), Targuments=[]
    )


def _with_errors_counted(source: Node, library: Library) -> Node:
    """Adds to each batch the number of errors that came just before it. An error takes up a slot too."""
    numbered = build.zipped(source, pseudo_stages.counter(0))
    expected = functions.argument(tf.int64.as_datatype_enum)
    *batch, number = arguments = build.arguments_for(numbered)
    after, errors = integers.add(number, 1), integers.subtract(number, expected)
    results = [integers.node_of(after), *batch, integers.node_of(errors)]
    name = build.function_attr(functions.add(library, "count_errors", [expected, *arguments], results))
    return build.after(numbered, stage_table.SCAN.op, 0, f=name, Tstate=[tf.int64], Targuments=[])


def _rows_and_gaps(arguments: list[Node], rows: list[tf.TensorSpec], size: int) -> Node:
    *batch, errors = arguments
    slices = build.slices(batch, rows)
    length = make("DatasetCardinality", [slices])

    def flagged(is_row: bool, count: integers.Int) -> Node:
        return build.zipped(build.endless(slices), build.flags(is_row, count))

    after_errors = flagged(False, integers.remainder(integers.subtract(0, errors), size))
    filled = build.after(
        flagged(True, length), stage_table.CONCATENATE.op, flagged(False, integers.subtract(size, length))
    )
    return build.after(after_errors, stage_table.CONCATENATE.op, filled)


def _end_unless(is_row: Node, library: Library) -> Node:
    declared = variants.structure([build.NUMBER])
    iterator = make("AnonymousIteratorV3", **declared)
    past_the_end = make("IteratorGetNextSync", [iterator], **declared)
    past_the_end.controls = [make("MakeIterator", [build.numbers(0, 0), iterator])]
    branches = {
        "then_branch": build.function_attr(functions.add(library, "go_on", [], [integers.node_of(0)])),
        "else_branch": build.function_attr(functions.add(library, "end", [], [past_the_end])),
    }
    return make("If", [is_row], Tcond=tf.bool, Tin=[], Tout=[tf.int64], **branches)
