"""Keeps a reshuffle live although a later stage has to be recorded, by moving it behind the recording.

    before: files -> shuffle -> map(load in Python)
    moved:  files -> map(load in Python) -> shuffle
    after:  range(n) -> shuffle -> map(look up the recorded row)

A shuffle picks by position and never looks at a value, so it gives the same order in each of the three.

A stage that gives any number of elements for each of its input's is first split in two, so that the shuffle fits
between. The map gives one dataset, a group, for each element. The group of a `filter` holds its element or nothing.

    before: shuffle -> flat_map(f)
    moved:  map(f) -> shuffle -> flat_map(identity)
"""

import dataclasses
import math

import tensorflow as tf

from dataset_serialization._graph.analysis import randomness
from dataset_serialization._graph.ir import build, graph_defs, layouts, ops, row_sources, stage_table
from dataset_serialization._graph.ir.build import NUMBER
from dataset_serialization._graph.ir.pipeline import (
    ARGUMENT,
    Library,
    Node,
    Pipeline,
    make,
    set_attr,
    topological_order,
)
from dataset_serialization._graph.ir.program_index import Consumers
from dataset_serialization._graph.ir.row_sources import RowSource
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.recording import places, recorder
from dataset_serialization._graph.write.recording.bounds import Bounds
from dataset_serialization._tensorflow import protos, variants

_SHUFFLES = stage_table.giving(stage_table.Gives.REORDERED)
_ONE_TO_ONE = (stage_table.TRANSPARENT - stage_table.CACHE) | stage_table.MAPS | stage_table.PARSE_EXAMPLE
_GROUPED = stage_table.FILTER | stage_table.FLAT_MAP | stage_table.INTERLEAVE | stage_table.PARALLEL_INTERLEAVE
_GROUP = tf.TensorSpec([], tf.variant)
_NO_REAL_BOUND = 2**62  # Such as the counter of an `enumerate`.


@dataclasses.dataclass
class Moved:
    """What `move` did.

    Attributes:
        shuffles: the shuffles in their new places.
        counts: for each `ignore_errors` that now comes before a seeded shuffle, the number of elements that it takes.
            The order is the sender's only if it drops none of them.
    """

    shuffles: set[Node] = dataclasses.field(default_factory=set)
    counts: dict[Node, int] = dataclasses.field(default_factory=dict)


def move(pipeline: Pipeline, reasons: dict[Node, str]) -> Moved:
    """Moves each reshuffle that it can behind the stages in `reasons`, whose keys it updates."""
    moved = Moved()
    if any(node.op in _SHUFFLES and randomness.draws_anew(node) for node in topological_order(reasons)):
        for obstacle in [node for node in pipeline.nodes() if node in reasons]:
            if obstacle in reasons:  # It has been replaced if it lay before an earlier obstacle's `ignore_errors`.
                _move_behind(obstacle, pipeline, reasons, moved)
    return moved


def _move_behind(obstacle: Node, pipeline: Pipeline, reasons: dict[Node, str], moved: Moved) -> None:
    """Moves the reshuffles just before one stage behind it, unless that could change the elements."""
    is_map = obstacle.op in _ONE_TO_ONE
    if not (is_map or obstacle.op in _GROUPED) or not _has_no_state(obstacle, pipeline):
        return
    before = _from_first_reshuffle(obstacle, pipeline)
    if not before or recorder.spec_of(obstacle) is None:
        return
    consumers = Consumers(pipeline)
    after = _up_to_ignore_errors(obstacle, pipeline, consumers) if is_map else []
    chain = [*before, obstacle, *after]
    shuffles, last = [stage for stage in chain if stage.op in _SHUFFLES], chain[-1]
    is_seeded = not all(map(randomness.is_unseeded, shuffles))
    # Branches over one seeded reshuffle take turns at its epochs, which a moved one could not take part in.
    if any(len(consumers.of(stage)) > 1 and _follows_epochs(stage, before) for stage in before):
        return
    if _is_wanted_in_part(obstacle, pipeline, consumers):
        return
    variant = evaluation.variant_of(obstacle, pipeline.library)
    # Recorded batches are put together again as they are read, which leaves no random access.
    if any(stage.op in stage_table.GLOBAL_SHUFFLE for stage in shuffles) and (
        after or variants.batch_size(variant) > 0
    ):
        return
    count = variants.cardinality(variant)
    has_generator = not stage_table.FROM_GENERATOR.isdisjoint(pipeline.library.op_names(topological_order([obstacle])))
    if after and is_seeded and (count < 0 or has_generator):
        return  # The order may turn out to be wrong, and by then a generator would be spent.

    stage = before[0].inputs[0]
    for original in chain:
        if original.op not in _SHUFFLES:
            if original is obstacle and not is_map:
                stage = _groups_of(obstacle, stage, pipeline.library)
            else:
                stage = _reading(stage, original)
            if original in reasons:
                reasons[stage] = reasons[original]
    if after and is_seeded:
        moved.counts[stage] = count
    for shuffle in shuffles:
        stage = _shuffling(stage, shuffle)
        moved.shuffles.add(stage)
    if is_map:
        moved.shuffles.add(last)
    for node in consumers.after([last]):
        node.built = None  # The sender's stage would not read the new ones.
    last.become(stage if is_map else _flattened(stage, obstacle, pipeline.library))
    remaining = set(pipeline.nodes()) - {last}
    for node in reasons.keys() - remaining:
        del reasons[node]


def _has_no_state(stage: Node, pipeline: Pipeline) -> bool:
    """Whether the TensorFlow ops of a stage give the same for an element, whichever elements came before it."""
    uses_iterator = any(definition.op.startswith("Iterator") for definition in pipeline.library.inside([stage]))
    return not (uses_iterator or randomness.varies(stage, pipeline.library))


def _from_first_reshuffle(obstacle: Node, pipeline: Pipeline) -> list[Node]:
    """Returns the shuffles and one-to-one stages just before a stage, from the first reshuffle among them on."""
    chain, stage = [], obstacle.inputs[0]
    while stage.op in _SHUFFLES or (stage.op in _ONE_TO_ONE and _has_no_state(stage, pipeline)):
        chain.append(stage)
        stage = stage.inputs[0]
    while chain and not randomness.draws_anew(chain[-1]):
        chain.pop()
    return chain[::-1]


def _up_to_ignore_errors(obstacle: Node, pipeline: Pipeline, consumers: Consumers) -> list[Node]:
    """Returns the one-to-one stages after a stage, up to an `ignore_errors` that has to be recorded with it."""
    chain, stage = [], obstacle
    while len(consumers.of(stage)) == 1 and (reader := consumers.of(stage)[0]).inputs[0] is stage:
        chain.append(stage := reader)
        if stage.op in stage_table.IGNORE_ERRORS:
            return chain if recorder.spec_of(stage) is not None else []
        if stage.op not in _ONE_TO_ONE or not _has_no_state(stage, pipeline):
            break
    return []


def _follows_epochs(stage: Node, chain: list[Node]) -> bool:
    """Whether a seeded reshuffle is among the stages of the chain up to `stage`."""
    return any(map(randomness.has_epochs, chain[: chain.index(stage) + 1]))


def _is_wanted_in_part(obstacle: Node, pipeline: Pipeline, consumers: Consumers) -> bool:
    """Whether a later bound, such as a `take`, may end a pass before the stage has given all its elements."""
    bounds = Bounds(pipeline)
    place = places.reaching_a_bound(obstacle, pipeline, consumers, bounds.demand)
    wanted = bounds.demand[place] if bounds.demand[place] < _NO_REAL_BOUND else math.inf
    return place.op in stage_table.TAKE_WHILE or wanted < bounds.most_elements(place)


def _reading(source: Node, stage: Node) -> Node:
    """Returns a copy of `stage` whose input is `source`."""
    copy = stage.copy()
    copy.inputs[0], copy.built = source, None
    return copy


def _shuffling(source: Node, shuffle: Node) -> Node:
    """Returns a copy of `shuffle` whose input is `source`, which has other elements."""
    copy = _reading(source, shuffle)
    copy.spec = source.spec
    copy.definition = protos.NodeDef(op=shuffle.op, attr=shuffle.definition.attr)
    for name, value in variants.structure(layouts.flat_specs(source)).items():
        copy.definition.attr[name].Clear()
        set_attr(copy.definition.attr[name], value)
    return copy


def shuffle_row_numbers(pipeline: Pipeline, moved: Moved) -> None:
    """Makes the moved shuffles work on the numbers of the recorded rows, so that their buffers hold no elements.

    The stage that this leaves after each shuffle is needed for the order too. Without it, tf.data would fuse the
    shuffle with a `repeat` that follows, which it could not do in the sender, and a fused one gives another order.
    """
    for shuffle in pipeline.nodes() if moved.shuffles else ():
        if shuffle not in moved.shuffles or shuffle.op not in _SHUFFLES:
            continue
        recording = row_sources.without_options(shuffle.inputs[0])
        rows = RowSource.read_by(recording)
        if rows is None or (rows.batches and rows.batches.short):
            # A short batch shows the batch size only where the rows are read in order.
            count = variants.cardinality(evaluation.variant_of(shuffle, pipeline.library))
            stage = build.after(shuffle.copy(), stage_table.ASSERT_CARDINALITY.op, count)
        else:
            numbers = recording.inputs[0] if recording.op in stage_table.MAP else build.numbers(0, rows.count)
            numbers.spec = NUMBER
            stage = rows.look_up(_shuffling(numbers, shuffle), pipeline.library)
            if recording is not shuffle.inputs[0]:
                stage = _reading(stage, shuffle.inputs[0])  # The recording's options.
        stage.spec = shuffle.spec
        shuffle.become(stage)


def _groups_of(stage: Node, source: Node, library: Library) -> Node:
    """Returns a map over `source` that yields what `stage` makes of each element, as a dataset."""
    captured = [stage.inputs[position] for position in ops.input_positions(stage.definition, "other_arguments")]
    types = list(map(tf.as_dtype, stage.attr("Targuments").list.type))
    function = _keeping_or_not(stage, library) if stage.op in stage_table.FILTER else stage.attr("f").func.name
    groups = row_sources.map_stage(source, function, captured, types, [_GROUP])
    groups.spec = tf.data.DatasetSpec(recorder.spec_of(stage))
    groups.label = stage_table.name_of(stage.op)
    return groups


def _keeping_or_not(stage: Node, library: Library) -> str:
    """Adds a function that returns a dataset of its element, or an empty one if the filter drops that."""
    predicate, flat = library[stage.attr("predicate").func.name].signature, layouts.flat_specs(stage)
    arguments = [(Node(ARGUMENT), argument.type) for argument in predicate.input_arg]
    values, declared = [node for node, _ in arguments], variants.structure(flat)
    is_kept = make(
        "StatefulPartitionedCall", values, Tin=[tf.as_dtype(dtype) for _, dtype in arguments], Tout=[tf.bool]
    )
    is_kept.definition.attr["f"].func.name = predicate.name
    count = make("Cast", [is_kept], SrcT=tf.bool, DstT=tf.int64)
    element = make(
        stage_table.FROM_TENSORS.op,
        values[: len(flat)],
        Toutput_types=declared["output_types"],
        output_shapes=declared["output_shapes"],
    )
    function = protos.FunctionDef()
    graph_defs.fill_function(function, "", make(stage_table.TAKE.op, [element, count], **declared), arguments, library)
    return library.add("kept_by_filter", function)


def _flattened(groups: Node, stage: Node, library: Library) -> Node:
    """Returns a stage that goes through the groups as `stage` went through those that it made."""
    if stage.op in stage_table.FILTER:
        result = make(stage_table.FLAT_MAP.op, [groups], **variants.structure(layouts.flat_specs(stage)))
    else:
        captured = ops.input_positions(stage.definition, "other_arguments")
        inputs = [groups, *stage.inputs[1 + len(captured) :]]
        result = Node(stage.op, inputs, protos.NodeDef(op=stage.op, attr=stage.definition.attr))
    function = protos.FunctionDef()
    group = Node(ARGUMENT)
    graph_defs.fill_function(function, "", make("Identity", [group], T=tf.variant), [(group, ops.VARIANT)], library)
    attrs = result.definition.attr
    for name in ("f", "Targuments"):
        attrs[name].Clear()
    attrs["f"].func.name = library.add("recorded_group", function)
    set_attr(attrs["Targuments"], [])
    result.spec = stage.spec
    return result
